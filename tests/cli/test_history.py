import json
from pathlib import Path

import pytest
from support import CHECKOUT

pytestmark = pytest.mark.compile

BRIEF = ("--rounds", "1", "--tokens", "4", "--prompt", "realistic", "--raw")


def test_list_and_compare(cli, recipe, patches, fresh_home):
    assert cli("list").exits(0)["builds"] == []
    name = patches.harmless()
    path = recipe(models={"m": {"fixture": "draft"}}, profiles={"p": {"target": "m", "args": "-ub 64"}})
    cli("bench", path, *BRIEF, "--save", "a.json").exits(0)
    patched, plain = sorted(cli("list").exits(0)["builds"], key=lambda build: not build["patches"])
    assert (patched["recipe"], patched["patches"], patched["verdict"]) == ("demo", [name], "identical")
    assert (plain["patches"], plain["verdict"]) == ([], "unverified")
    assert (patched["speeds"][0]["arm"], plain["speeds"][0]["arm"]) == ("candidate", "reference")

    builds = cli("compare", plain["key"][:8], patched["key"]).exits(0)
    assert builds["changes"] == [{"section": "source", "name": name, "a": None, "b": "applied"}]
    assert (builds["files"], builds["same_machine"]) == (["src/llama.c"], True)
    ratio = patched["speeds"][0]["decode_tps"] / plain["speeds"][0]["decode_tps"]
    assert [each["decode"] for each in builds["speeds"]] == [ratio - 1]
    assert cli("compare", "demo", patched["key"]).exits(0)["changes"] == []

    other = json.loads(Path("a.json").read_text())
    other["machine"]["cpu"] = "another"
    other["groups"][0]["arms"][0]["args"] = ["--ubatch-size", "128"]
    Path("b.json").write_text(json.dumps(other))
    results = cli("compare", patched["bench"], "b.json").exits(0)
    assert [(each["name"], each["b"]) for each in results["changes"]] == [
        ("p: --ubatch-size", "128"),
        ("cpu", "another"),
    ]
    assert "The machines differ" in results.said

    released = next((CHECKOUT / "tests/interface/released/51f2d25").glob("bench*.json"))
    assert cli("compare", released, "a.json").exits(0)["unknown"] == ["source", "options"]
    assert cli("compare", "none", "a.json").exits(2).error_id == "build-or-benchmark-not-found"
