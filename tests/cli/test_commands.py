import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import BUILDTOOL, run

from buildtool.cli.output import Output
from buildtool.net import download
from buildtool.recipe import loading


def test_init_writes_a_recipe_that_loads_and_overwrites_nothing(cli, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/.gitignore").write_text("mine\n")
    recipe = loading.load_recipe(cli("init", "project").exits(0)["recipe"]).recipe
    assert recipe.source == loading.load_recipe("upstream").recipe.source
    assert recipe.patches == (tmp_path / "project/patches",)
    assert (tmp_path / "project/.gitignore").read_text() == "mine\n"
    assert cli("init", "project").exits(2).error_id == "init-file-exists"


@pytest.mark.compile
def test_plan_compiles_nothing_and_foretells_the_key(cli, recipe, patches, fresh_home):
    patches.harmless()
    plan = cli("plan", recipe()).exits(0)
    assert not (fresh_home / "workspaces").exists()
    assert (list(plan["profiles"]), plan["builds"][0]["cached"]) == (["fixture", "fixture-draft"], False)
    built = cli("build", recipe())["builds"][0]
    assert (plan["builds"][0]["key"], plan["tree"]) == (built["key"], built["tree"])
    assert cli("plan", recipe())["builds"][0]["cached"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["frobnicate"], "No such command"),
        (["build", "--arhc", "86"], "--arch"),
        (["build", "missing.yaml"], "fastfork"),
        (["build", "--arch", "130"], "not a CUDA arch"),
        (["smoke", "--binary", "x"], "needs --target"),
        (["smoke", "--binary", "x", "--arch", "86", "--target", "y"], "no build option"),
        (["smoke", "--profile", "nope"], "It has: q2_0"),
        (["verify", "--binary", "x", "--target", "fixture:dense"], "needs --reference"),
        (["install", "http://[x"], "not an address"),
        (["verify", "--attach"], "needs an archive"),
        (["publish", "--to", "s3://bucket"], "github:OWNER/REPO"),
        (["bench", "--sweep", "ub"], "NAME=VALUE,VALUE"),
        (["bench", "--save", "out.pdf"], ".html"),
        (["bench", "--prompt", "missing.txt"], "realistic"),
        (["verify", "--variant", "X"], "NAME=VALUE"),
    ],
)
def test_usage_errors_are_json_too(cli, words, said):
    assert said in cli(*words).exits(2).error


def test_a_bug_shows_no_traceback_below_debug(cli, monkeypatch):
    monkeypatch.setattr(loading, "load_recipe", lambda name: 1 / 0)
    assert cli("plan").exits(1).error_id == "internal-error"
    assert "Traceback" in cli("plan", "--debug").said


@pytest.mark.compile
def test_results_for_people_are_plain_text(recipe, patches):
    patches.harmless()
    (patches.folder / "0001-harmless.patch").rename(patches.folder / "[bold]x.patch")
    assert "[bold]x.patch" in run(*BUILDTOOL, "patch", "check", recipe())
    assert run(*BUILDTOOL, "verify", recipe()).splitlines()[-1].startswith("identical: ")


@pytest.mark.compile
def test_a_terminal_gets_a_progress_bar(recipe, fresh_home):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*BUILDTOOL, "build", recipe()], stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        drawn = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                drawn += chunk
    os.close(ours)
    assert process.returncode == 0
    assert b"100%" in drawn


@pytest.mark.compile
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_server_outlives_us(cli, recipe, patches, number):
    patches.insert("slow", "server/main.c", "/* before loading */", "sleep(100);")
    cli("build", recipe()).exits(0)
    default_signals = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with psutil.Popen([*BUILDTOOL, "smoke", recipe()], preexec_fn=default_signals) as process:
        servers = []
        while not servers:
            assert process.poll() is None
            time.sleep(0.05)
            with suppress(psutil.Error):
                servers = [child for child in process.children() if "--port" in child.cmdline()]
        process.send_signal(number)
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    with suppress(psutil.NoSuchProcess):
        for _ in range(200):
            if servers[0].status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.05)
        pytest.fail("the server is still running")


@pytest.mark.compile
def test_a_signal_that_a_library_turns_into_its_own_error_is_no_bug():
    program = """
import signal
from buildtool.cli import main

def invoke(*arguments):
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        raise ValueError("as pydantic does while it builds a validator") from None

main._invoke_with_repair = invoke
main.main()
"""
    stopped = subprocess.run([sys.executable, "-c", program, "--json", "list"], capture_output=True)
    assert (stopped.returncode, json.loads(stopped.stdout)["error"]["id"]) == (143, "stopped-by-signal")


@pytest.mark.compile
@pytest.mark.parametrize(
    ("moment", "exit_code"),
    [("main.store.end_command = stop", 143), ("atexit.register(stop)", -signal.SIGTERM)],
    ids=["while-cleaning-up", "while-python-exits"],
)
def test_a_signal_after_the_command_prints_no_traceback(moment, exit_code):
    program = f"""
import atexit, signal
from buildtool.cli import main

def stop():
    signal.raise_signal(signal.SIGTERM)

{moment}
main.main()
"""
    stopped = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True)
    assert (stopped.returncode, stopped.stderr) == (exit_code, "")


@pytest.mark.compile
def test_a_failure_keeps_its_exit_code_when_the_reader_of_its_json_is_gone():
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [*BUILDTOOL, "--json", "no-such-command"]
    failed = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True)
    os.close(write_end)
    assert failed.returncode == 2
    assert "no-such-command" in failed.stderr
    assert "BrokenPipeError" not in failed.stderr


def test_a_narrow_terminal_cuts_nothing_from_a_table(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    figures = [f"{n}23,456-{n}34,567" for n in range(1, 6)]
    Output(as_json=False).print_table(["arm", *"abcde"], [["candidate", *figures]], keys=1)
    drawn = capsys.readouterr().out
    assert all(figure in drawn for figure in figures)
    assert drawn.count("candidate") == 5


@pytest.mark.compile
def test_plan_and_doctor_get_no_model_and_say_what_is_missing(cli, recipe, web, fresh_home, no_gpu):
    web.files["/m.gguf"] = Path(cli("fixture", "draft")["path"]).read_bytes()
    models = {
        "far": {"url": f"{web.url}/m.gguf"},
        "raw": {"hf": "owner/name", "quant": "Q4_K_M"},
        "hub": {"hf": "owner/name/m.gguf"},
        "big": {"fixture": "27b"},
    }
    build = {"arch": 86, "kernels": "models", "cuda_toolkit": "managed"}
    path = recipe(models=models, profiles={name: {"target": name} for name in models}, build=build)
    answer = cli("plan", path).exits(0)
    assert set(answer["builds"][0]["awaited_models"]) == set(models)
    assert "not known until the model far is downloaded" in answer.said
    checks = cli("doctor", recipe(models=models | {"near": {"path": "absent.gguf"}})).exits(0)["checks"]
    warned = [each["detail"] for each in checks if (each["name"], each["status"]) == ("model", "warning")]
    assert sorted(detail.partition(":")[0] for detail in warned) == ["big", "far", "hub", "near"]
    assert not web.requests and not (fresh_home / "workspaces").exists()

    fetched = download.fetch_file(models["far"]["url"], None)
    path = recipe(models=models, profiles={"far": {"target": "far"}}, build=build)
    assert cli("plan", path).exits(0)["builds"][0]["awaited_models"] == {}
    os.truncate(fetched, 100)
    assert download.fetch_file(models["far"]["url"], None).read_bytes() == web.files["/m.gguf"]


def test_a_folder_with_no_recipe(cli):
    assert "has no recipe.yaml" in cli("plan", ".").exits(2).error
