"""Reach on the road: the rule, what is shown and stored, and which runs count."""

import json
import re
import shlex
from dataclasses import replace

import pytest

from buildtool.coverage import coverage_planning
from buildtool.system import process
from buildtool.verify.execute import Deadline
from buildtool.verify.measure_coverage import measure_coverage

pytestmark = pytest.mark.compile

FLIP = "((uint32_t *)row)[1] ^= 1;"
COUNTING = "Count the lines that run"


@pytest.fixture
def one(recipe):
    """Writes a recipe with one profile."""

    def write(args="-ub 128", **keys):
        keys.setdefault("profiles", {"plain": {"target": "m", "args": args}})
        return recipe(models={"m": {"fixture": "draft"}}, **keys)

    return write


def unused(patches):
    return patches.insert(
        "unused", "src/llama.c", "static uint32_t mix(", "int spare(int x) { return x + 1; }"
    )


def guarded(patches, title, condition, code="context->n_vocab = n_vocab + (rand() < 0);"):
    return patches.after_each_row(title, f"if ({condition}) {{\n{code}\n}}")


def declare(patches, name, *trailers):
    path = patches.folder / name
    path.write_text("\n".join([*trailers, path.read_text()]))


def test_a_patch_whose_code_never_ran_is_inconclusive_and_is_not_published(cli, one, patches):
    patches.harmless()
    name = unused(patches)
    answer = cli("verify", one()).exits(8)
    assert (answer["verdict"], answer["passed"]) == ("inconclusive", False)
    assert name in answer.error and "in spare" in answer.error and "Add a profile" in answer.error
    ran, idle = answer["reach"]
    assert ran["functions"] == {"changed": 1, "run": 1}
    assert (idle["arch"], idle["patch"], idle["lines"]) == ("cpu", name, {"changed": 1, "run": 0})
    assert [(each["file"], each["function"]) for each in idle["missed"]] == [("src/llama.c", "spare")]
    assert name in cli("publish", one()).exits(9).error


def test_a_fault_behind_a_condition_that_never_holds_is_named_and_fails_lines(cli, one, patches):
    guarded(patches, "deep", "pos > 100000", FLIP)
    answer = cli("verify", one(), "--reach", "functions").exits(0)
    assert answer["reach"][0]["lines"] == {"changed": 2, "run": 1}
    line = answer["reach"][0]["missed"][0]["line"]
    assert f"not reached: src/llama.c:{line} in llama_decode" in answer.said
    assert "1 of 2 changed lines" in answer.said.splitlines()[-1]
    assert f"src/llama.c:{line}" in cli("verify", one(verify={"reach": "lines"})).exits(8).error


def test_a_comment_needs_no_run(cli, one, patches):
    patches.after_each_row("comment", "/* a remark */")
    answer = cli("verify", one(), "--reach", "lines").exits(0)
    assert "no machine code changed" in answer.said and COUNTING not in answer.said


def test_what_any_profile_or_scenario_reaches_counts(cli, one, patches):
    guarded(patches, "draft", "context->is_draft")
    guarded(patches, "deep", "pos > 1500")
    drafting = {"target": "m", "draft": "m", "args": "-ub 128 --spec-type draft-simple"}
    path = one(profiles={"plain": {"target": "m", "args": "-ub 128"}, "drafting": drafting})
    quick = cli("verify", path, "--reach", "lines").exits(8)
    assert [reach["lines"]["run"] for reach in quick["reach"]] == [2, 1]
    assert "run the command without --quick." in quick.error
    assert "--target MODEL.gguf" in quick.error
    one_profile = cli("verify", path, "--reach", "lines", "--profile", "plain").exits(8)
    assert "without --quick, and without --profile or --target." in one_profile.error
    assert "--target MODEL.gguf" not in one_profile.error
    whole = cli("verify", path, "--reach", "lines", "--depth", 1600).exits(0)
    assert [reach["lines"]["run"] for reach in whole["reach"]] == [2, 2]
    assert "at least" not in whole["reached"]


def test_quick_stops_counting_once_the_rule_is_met(cli, one, patches):
    guarded(patches, "switch", 'getenv("SWITCH")')
    answer = cli("verify", one(), "--variant", "SWITCH=1").exits(0)
    assert answer["reached"].startswith("at least 1 of 2 changed lines")
    assert (
        cli("verify", one(), "--variant", "SWITCH=1", "--reach", "lines").exits(0)["reach"][0]["missed"] == []
    )


def test_a_declared_switch_is_turned_on(cli, one, patches):
    name = guarded(patches, "switch", 'getenv("SWITCH")', FLIP)
    declare(patches, name, "Proof-Log: switched on", "Proof-When: SWITCH=1")
    answer = cli("verify", one(), "--no-blame").exits(7)
    assert [(each["variant"], each["verdict"]) for each in answer["results"]] == [
        ({}, "identical"),
        ({"SWITCH": "1"}, "differs"),
    ]


def test_a_patch_for_cuda_is_held_only_to_any_on_a_cpu(cli, one, patches):
    name = guarded(patches, "gpu", "pos > 100000")
    declare(patches, name, "Proof-Log: on the GPU", "Proof-Backend: cuda")
    cli("verify", one(), "--reach", "lines").exits(0)
    declare(patches, unused(patches), "Proof-Log: on the GPU", "Proof-Backend: cuda")
    cli("verify", one()).exits(8)


def test_reach_is_stored_and_published_with_the_build_that_has_no_counters(cli, one, patches, tmp_path):
    guarded(patches, "published", "pos > 200000")
    verified = cli("verify", one()).exits(0)
    published = cli("publish", one()).exits(0)
    assert COUNTING in verified.said and COUNTING not in published.said
    [artifact] = published["artifacts"]
    manifest = json.loads((tmp_path / artifact["manifest"]).read_text())
    [entry] = json.loads((tmp_path / "artifacts/index.json").read_text())["builds"]
    assert manifest["reach"] == entry["reach"] == verified["reach"]
    assert verified["reached"] in (tmp_path / "artifacts/index.html").read_text()
    assert (
        verified["reached"] in cli("install", artifact["path"], "--prefix", tmp_path / "prefix").exits(0).said
    )
    libraries = list((tmp_path / "prefix").rglob("libllama.so.1.2.3"))
    assert libraries and not any(b".gcda" in path.read_bytes() for path in libraries)

    unpatched = cli("build", one(patches=[])).exits(0)["builds"][0]["bin_dir"]
    elsewhere = cli("verify", "--binary", artifact["path"], "--reference", f"{unpatched}/llama-server").exits(
        0
    )
    assert elsewhere["reach"][0]["unknown"] == "it was built elsewhere"
    assert "can't tell which host code ran" in elsewhere.said.splitlines()[-1]


def test_a_run_that_dies_before_it_has_counted_leaves_no_pass(cli, one, patches, monkeypatch):
    def interrupted(*arguments):
        raise RuntimeError("died")

    name = patches.insert("idle", "src/llama.c", "static uint32_t mix(", "int idle(int x) { return x + 2; }")
    with monkeypatch.context() as dying:
        dying.setattr("buildtool.workflows.verify.measure_coverage", interrupted)
        cli("verify", one()).exits(1)
    assert name in cli("publish", one()).exits(9).error


def test_a_deadline_stops_the_counting_and_the_next_run_carries_on(cli, one, patches, monkeypatch):
    def pass_the_deadline(changes, execution, *arguments):
        execution.setup = replace(execution.setup, checkpoint=Deadline(0).check)
        return measure_coverage(changes, execution, *arguments)

    patches.harmless()
    with monkeypatch.context() as late:
        late.setattr("buildtool.workflows.verify.measure_coverage", pass_the_deadline)
        answer = cli("verify", one()).exits(8)
    assert (answer["reach"][0]["at_least"], "--budget" in answer.error) == (True, True)
    carried_on = cli("verify", one()).exits(0)
    assert COUNTING in carried_on.said and "Run the candidate" not in carried_on.said


def test_a_full_plan_needs_every_changed_function_and_a_quick_one_any_line(cli, one, patches):
    changed = patches.read("src/llama.c").replace(
        "/* after each row */", 'getenv("SPARE") ? spare(1) : 0;\nrand();'
    )
    patches.write(
        "two",
        "src/llama.c",
        changed.replace("static uint32_t mix(", "int spare(int x) { return x + 1; }\nstatic uint32_t mix("),
    )
    path = one(verify={"quick": False, "depth": 64})
    cli("verify", path, "--quick").exits(0)
    error = cli("verify", path).exits(8).error
    assert "in spare did not run" in error
    (hinted,) = re.findall(r"`(--variant .*?)`", error)
    cli("verify", path, *shlex.split(hinted)).exits(0)


def test_a_line_may_run_half_in_a_variant_and_half_without(cli, one, patches):
    reading = 'const char *mode = getenv("MODE");\nsrand(mode ? atoi(mode) : DEFAULT_MODE);'
    changed = patches.read("src/llama.c").replace("/* after each row */", reading)
    constant = "enum { DEFAULT_MODE = 1 };\nstatic uint32_t mix("
    patches.write("mode", "src/llama.c", changed.replace("static uint32_t mix(", constant))
    cli("verify", one(), "--reach", "functions").exits(8)
    cli("verify", one(), "--reach", "functions", "--variant", "MODE=2").exits(0)


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr("buildtool.verify.runners.spare_cores.has_cores_to_spare", lambda: True)
    monkeypatch.setattr("buildtool.verify.measure_coverage.share_of_machine", lambda group, has_cuda: 0.25)


def test_with_many_cores_the_side_build_is_made_ahead_and_the_same_lines_count(cli, one, patches, many_cores):
    changed = patches.read("src/llama.c").replace(
        "/* after each row */", 'if (getenv("B"))\nspare(1);\nrand();'
    )
    spare = "int spare(int x) { return x + 1; }\nstatic uint32_t mix("
    patches.write("two", "src/llama.c", changed.replace("static uint32_t mix(", spare))
    variants = [{name: "1"} for name in "ABCD"]
    answer = cli("verify", one(verify={"quick": False, "depth": 64, "variants": variants})).exits(0)
    assert answer["reach"][0]["functions"] == {"changed": 2, "run": 2}
    assert COUNTING in answer.said and "Compile the changed units" not in answer.said
    assert "counters failed" not in answer.said


def test_a_side_build_that_is_given_up_is_not_kept(cli, one, patches, many_cores, monkeypatch, home):
    def make_plan_once_killed(*arguments):
        plan = make_plan(*arguments)
        process.run_captured(["tail", "-f", "/dev/null"])
        return plan

    make_plan = coverage_planning._make_plan
    monkeypatch.setattr(coverage_planning, "_make_plan", make_plan_once_killed)
    patches.after_each_row("given-up", FLIP)
    plans_before = set(home.glob("builds/*/reach/*/plan.json"))
    cli("verify", one(verify={"quick": False, "depth": 64}), "--no-blame").exits(7)
    assert set(home.glob("builds/*/reach/*/plan.json")) == plans_before


@pytest.mark.parametrize(("remark", "exit_code"), [("trains", 0), ("llama_opt_init", 8)])
def test_code_for_training_need_not_run_unless_a_patch_names_it(
    cli, one, patches, monkeypatch, remark, exit_code
):
    monkeypatch.setattr(coverage_planning, "_TRAINING_FUNCTIONS", {"spare"})
    call = f"rand(); /* {remark} */"
    changed = patches.read("src/llama.c").replace("/* after each row */", call)
    spare = "int spare(int x) { return x + 1; }\nstatic uint32_t mix("
    patches.write("train", "src/llama.c", changed.replace("static uint32_t mix(", spare))
    cli("verify", one(), "--reach", "functions").exits(exit_code)


def test_a_deep_profile_is_not_replayed_for_lines_that_a_shallow_one_runs(cli, one, patches):
    guarded(patches, "late", "pos > 900")
    profiles = {
        "deep": {"target": "m", "args": "-c 66560 -np 1 -ub 128"},
        "shallow": {"target": "m", "args": "-c 1024 -np 1 -ub 128"},
    }
    answer = cli("verify", one(profiles=profiles, verify={"quick": False, "reach": "lines"})).exits(0)
    assert "Run the candidate on deep as deployed" in answer.said
    assert re.findall(r"with counters on (.*) as deployed", answer.said) == ["shallow"]
