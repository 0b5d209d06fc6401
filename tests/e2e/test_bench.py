"""`bench` on the real server. No test depends on a speed, but for one with a planted pause."""

import csv
import json
from pathlib import Path

import pytest

SHORT = ("--arch", "cpu", "--tokens", "12", "--rounds", "1", "--no-verify")
DRAFTING = ("upstream", "--profile", "fixture-draft", *SHORT)


def arms(answer):
    return {arm["name"]: arm for arm in answer["groups"][0]["arms"]}


@pytest.mark.slow
def test_the_default_arms_in_every_format(cli):
    saves = [word for ending in ("json", "csv", "md", "html") for word in ("--save", f"out/b.{ending}")]
    words = (
        "--profile",
        "q2_0-draft",
        "--arch",
        "cpu",
        "--tokens",
        "12",
        "--rounds",
        "2",
        "--prompt-tokens",
        "90",
    )
    answer = cli("bench", "--quick", *words, *saves).exits(0)
    (group,) = answer["groups"]
    order = list(dict.fromkeys((sample["round"], sample["arm"]) for sample in group["samples"]))
    assert [arm for _, arm in order] == [
        "candidate",
        "reference",
        "no draft",
        "reference",
        "no draft",
        "candidate",
    ]
    for sample in group["samples"]:
        assert (sample["tokens"], sample["metrics_agree"]) == (12, True)
        assert 80 < sample["prompt_tokens"] <= 90
        assert 0 < sample["ttft_ms"] < 1000 * sample["seconds"]
        assert (
            (sample["drafted"] > 0) == (sample["arm"] != "no draft") == bool(sample["mean_accepted_length"])
        )
    assert {
        (each["verdict"], each["same_output"]) for each in group["comparisons"] if each["kind"] == "reference"
    } == {("not separated", True)}
    assert len({row["output_hashes"][0] for row in group["rows"] if row["arm"] == "candidate"}) == 2
    assert answer["parity"]["verdict"] == "identical"
    assert (
        len(list(csv.DictReader(Path("out/b.csv").read_text().splitlines()))) == len(group["samples"]) == 24
    )
    assert json.loads(Path("out/b.json").read_text())["format"] == 2
    assert "| candidate | reference | all | fresh |" in Path("out/b.md").read_text()
    page = Path("out/b.html").read_text()
    assert ("Parity: identical" in page, "<svg" in page, '="http' in page, "<script" in page) == (
        True,
        True,
        False,
        False,
    )


def test_a_sweep_with_an_arm_that_does_not_load(cli, tmp_path):
    (tmp_path / "<b>.txt").write_bytes("Count to ten.\r\n".encode("utf-16"))
    words = ("--sweep", "spec-draft-n-max=1,6,many", "--prompt", "<b>.txt", "--save", "b.html")
    answer = cli("bench", *DRAFTING, *words).exits(0)
    assert [arm["status"] for arm in arms(answer).values()] == ["measured", "measured", "measured", "failed"]
    assert "--spec-draft-n-max" in arms(answer)["spec-draft-n-max=many"]["reason"]
    assert not [word for word in arms(answer)["no draft"]["args"] if "spec" in word or word == "-ngld"]
    drafted = {sample["arm"]: sample["drafted"] for sample in answer["groups"][0]["samples"]}
    assert drafted["spec-draft-n-max=6"] > drafted["spec-draft-n-max=1"] > drafted["no draft"] == 0
    assert "<b>" not in Path("b.html").read_text()
    assert (
        "No arm could be measured"
        in cli("bench", *DRAFTING, "--sweep", "c=x", "--against", "none").exits(6).error
    )
    assert "no flag 'speed'" in cli("bench", *DRAFTING, "--sweep", "speed=1,2").exits(2).error


def test_sweeps_over_draft_models_and_a_switch(cli):
    sweeps = ("--sweep", "draft=fixture:draft-q4_0,missing.gguf", "--sweep", "kv-unified=on,off")
    found = arms(cli("bench", *DRAFTING, *sweeps, "--prompt", "predictable", "--against", "none").exits(0))
    assert [(arm["status"], arm["args"][-1]) for arm in found.values()] == [
        (status, flag) for status in ("measured", "failed") for flag in ("--kv-unified", "--no-kv-unified")
    ]
    assert next(iter(found.values()))["draft"] == "draft-q4_0.gguf"


def test_concurrent_streams_count_by_the_wall_clock(cli):
    words = ("--profile", "fixture", "--streams", "3", "--sweep", "np=1,3", "--prompt", "realistic")
    (group,) = cli("bench", "upstream", *SHORT, *words).exits(0)["groups"]
    for sample in group["samples"]:
        assert (sample["tokens"], sample["engine_tps"], sample["metrics_agree"]) == (36, None, True)
        assert sample["end_to_end_tps"] == pytest.approx(36 / sample["seconds"])
    assert [warning for warning in group["warnings"] if "slots" in warning] == [
        "np=1 has slots for 1 of 3 streams, so some wait."
    ]


@pytest.mark.slow  # a build of its own, with every other test waiting
def test_a_recipe_can_make_a_slowdown_fail(cli, recipe, patches):
    line = "        case LLAMA_PROCESS_TYPE_DECODE: return ctx->decode(*batch);"
    pause = "for (const int64_t end = ggml_time_us() + 100000; ggml_time_us() < end;) {} return"
    patches.replace("pause", "src/llama-context.cpp", line, line.replace("return", pause))
    path = recipe(bench={"max_slowdown": "5%", "tokens": 4, "rounds": 6})
    # On a busy machine, threads that wait for each other make pauses longer than the planted one.
    one_thread = ("--target", "fixture:dense", "--", "-c", "2048", "-t", "1")
    answer = cli("bench", path, "--prompt", "predictable", "--no-verify", *one_thread).exits(10)
    assert answer["gate"]["status"] == "failed"
    assert "from 2 rounds" in cli("bench", path, "--rounds", "2").exits(2).error
