"""A flag or variable on the command line replaces the profile's, in every command that runs a server."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.compile

WORDS = ("--env", "LLAMA_ARG_UBATCH=32", "--", "--spec-type", "draft-simple")


@pytest.fixture
def path(recipe):
    profile = {"target": "m", "draft": "m", "args": "-c 1024 -ub 64 --spec-type ngram-simple"}
    return recipe(models={"m": {"fixture": "draft"}}, profiles={"p": profile}, verify={"tokens": 8})


@pytest.mark.parametrize(
    "command", [["smoke"], ["bench", "--rounds", 1, "--tokens", 2, "--raw", "--no-verify"]]
)
def test_a_check_starts_the_server_with_them(cli, path, home, command):
    earlier = set(home.glob("logs/*"))
    cli(command[0], path, *command[1:], *WORDS).exits(0)
    logs = "".join(log.read_text(errors="replace") for log in set(home.glob("logs/*")) - earlier)
    assert "-c 1024 --spec-type draft-simple" in logs
    assert "ngram-simple" not in logs


def test_verify_checks_what_serve_runs(cli, path):
    served = cli("serve", path, "--print", *WORDS).exits(0)
    assert served["command"][5:-4] == ["-c", "1024", "--spec-type", "draft-simple"]
    cli("verify", path, "--save", "report.json", *WORDS).exits(0)
    (checked,) = json.loads(Path("report.json").read_text())["profiles"]
    assert (checked["args"], checked["env"]) == (served["command"][5:-4], served["env"])
