"""Executing a plan on the miniature project: deadlines, kills, stored outcomes, and work that is spared."""

import itertools
import json
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import buildtool
from buildtool.verify.cases.request_session import WorkStopped
from buildtool.verify.runners.side_by_side import ParallelJob, run_jobs

FLIP = "((uint32_t *)row)[1] ^= 1;"


@pytest.fixture
def full(recipe):
    """Writes a recipe with a full plan of one profile."""

    def write(**verify):
        profiles = {"p": {"target": "m", "args": "-c 2048 -ub 128"}}
        return recipe(
            models={"m": {"fixture": "draft"}}, profiles=profiles, verify={"quick": False, **verify}
        )

    return write


@pytest.fixture
def stop_after(monkeypatch):
    """Lets the deadline of the next run pass after this many looks at the clock."""

    def arm(looks):
        counter = itertools.count()

        def check(deadline):
            if deadline._end is not None and next(counter) >= looks:
                raise WorkStopped

        monkeypatch.setattr("buildtool.verify.execute.Deadline.check", check)

    return arm


def depth_case(cases):
    (case,) = [case for case in cases if case["name"] == "depth"]
    return case


def completed(answer):
    return {case["id"] for case in answer["cases"] if case["outcome"] != "not run"}


@pytest.mark.compile
def test_plan_lists_the_cases_that_verify_runs_and_the_manifest_records(cli, full, patches):
    patches.harmless()
    before_building = cli("plan", full()).exits(0)
    published = cli("publish", full()).exits(0)
    planned = cli("plan", full()).exits(0)
    manifest = json.loads(Path(published["artifacts"][0]["manifest"]).read_text())
    assert planned["cases"] == manifest["cases"] == before_building["cases"]
    assert planned["whole_plan"] and planned["estimated_seconds"] > 0
    assert all(case["why"] and case["size"] > 0 for case in planned["cases"])
    assert manifest["planned"] == manifest["completed"] == planned["planned"] == 11
    evidence_cases = manifest["evidence"][0]["results"][0]["cases"]
    assert depth_case(planned["cases"])["size"] == depth_case(evidence_cases)["depth"] == 2024


@pytest.mark.compile
def test_a_deadline_makes_no_pass_and_the_next_run_finds_the_fault(cli, full, patches):
    patches.after_each_row("deep", f"if (pos > 1500)\n{FLIP}")
    stopped = cli("verify", full(budget=0)).exits(8)
    assert (stopped["verdict"], stopped["completed"], stopped["planned"]) == ("inconclusive", 0, 11)
    assert "0 of 11 cases" in stopped.said
    cli("publish", full(budget=0), "--allow-unverified").exits(9)
    answer = cli("verify", full(), "--no-blame").exits(7)
    assert depth_case(answer["cases"])["outcome"] == "differs"


@pytest.mark.compile
def test_a_run_carries_on_where_the_deadline_stopped_the_last(cli, full, patches, stop_after):
    patches.harmless()
    path = full(variants=[{"A": "1"}])
    stop_after(40)
    stopped = cli("verify", path, "--budget", 1000).exits(8)
    assert 0 < len(completed(stopped)) == stopped["completed"] < stopped["planned"]
    assert cli("serve", path, "--print").exits(0)["verdict"] == "inconclusive"

    carried_on = cli("verify", path).exits(0)
    assert carried_on["completed"] == carried_on["planned"] == stopped["planned"]
    assert f"stored outcomes of {stopped['completed']} of" in carried_on.said
    assert re.findall(r"Run the candidate on (.*)", carried_on.said) == ["p as deployed", "p A=1 as deployed"]
    assert cli("serve", path, "--print").exits(0)["verdict"] == "identical"
    # That plan came to its end, so it is checked anew.
    assert "stored outcomes" not in cli("verify", path).exits(0).said


@pytest.mark.compile
def test_a_run_carries_on_after_a_kill(cli, full, patches, tmp_path):
    mark = tmp_path / "kill"
    code = f'if (length > 1500 && !unlink("{mark}"))\nsystem("kill -9 $(cat {tmp_path}/pid)");'
    patches.insert("kill", "server/main.c", "/* before each request */", code)
    mark.touch()
    script = f'echo $$ >pid; exec "{sys.executable}" -m buildtool verify "{full()}"'
    assert subprocess.run(["sh", "-c", script], capture_output=True).returncode == -9
    answer = cli("verify", full()).exits(0)
    assert re.findall(r"Run the candidate on (.*)", answer.said) == ["p as deployed"]


@pytest.mark.compile
def test_a_variant_runs_only_where_the_server_asks_for_its_switch(cli, full, patches):
    patches.replace("cuda", "cuda/kernel.cu", "*= 2", '*= getenv("ON_THE_CARD") ? 2 : 2')
    patches.after_each_row("deep", f'if (pos > 1500)\nif (getenv("DEEP"))\n{FLIP}')
    variants = [{"ON_THE_CARD": "1"}, {"NO_PATCH_READS_IT": "1"}, {"DEEP": "1"}]
    answer = cli("verify", full(variants=variants), "--no-blame").exits(7)
    depth = {
        " ".join(case["variant"]): case["outcome"] for case in answer["cases"] if case["name"] == "depth"
    }
    assert depth == {
        "": "identical",
        "ON_THE_CARD": "not applicable",
        "NO_PATCH_READS_IT": "identical",
        "DEEP": "differs",
    }


@pytest.mark.compile
def test_the_verdict_is_said_before_the_culprit_is_looked_for(cli, recipe, patches):
    patches.harmless()
    patches.after_each_row("bit", FLIP)
    before, _, after = cli("verify", recipe()).exits(7).said.partition("differs: The build differs")
    assert "forced tokens" not in before and "Run the candidate on fixture\n" in after


@pytest.mark.compile
def test_only_an_edit_to_code_that_decides_results_drops_what_is_stored(tmp_path):
    package = shutil.copytree(Path(buildtool.__file__).parent, tmp_path / "buildtool")
    show = (
        "from buildtool.verify.storage import code_version as v; "
        "print(v.recording_code_digest(), v.comparing_code_digest())"
    )

    def versions_after_editing(name):
        with (package / name).open("a") as file:
            file.write("# edited\n")
        return subprocess.check_output([sys.executable, "-c", show], cwd=tmp_path, text=True).split()

    first = versions_after_editing("cli/verify.py")
    assert versions_after_editing("verify/reporting/verify_report.py") == first
    recording, comparing = versions_after_editing("verify/compare.py")
    assert (recording == first[0], comparing == first[1]) == (True, False)
    assert versions_after_editing("verify/cases/basic_requests.py")[0] != first[0]


def test_jobs_run_side_by_side_as_far_as_their_shares_allow():
    both_begun = threading.Barrier(2, timeout=60)

    def half():
        both_begun.wait()
        yield "half"

    def whole():
        yield "whole"

    jobs = [ParallelJob(0.5, half), ParallelJob(0.5, half), ParallelJob(1, whole)]
    assert list(run_jobs(jobs, threading.Event())) == ["half", "half", "whole"]


def test_an_error_in_one_job_stops_the_others():
    cancel = threading.Event()

    def waiting():
        yield cancel.wait(60)

    def failing():
        yield 1 / 0

    with pytest.raises(ZeroDivisionError):
        list(run_jobs([ParallelJob(0.5, waiting), ParallelJob(0.5, failing)], cancel))
    assert cancel.is_set()


@pytest.mark.compile
def test_a_full_plan_of_other_profiles_does_not_hide_that_the_served_one_had_a_quick_plan(cli, full, patches):
    patches.harmless()
    cli("verify", full()).exits(0)
    assert "quick plan" not in cli("serve", full(), "--print").exits(0).said

    path = full()
    path.write_text(path.read_text().replace("-ub 128", "-ub 64"))
    cli("verify", path, "--quick").exits(0)
    served = cli("serve", path, "--print").exits(0)
    assert served["verdict"] == "identical"
    assert "the scenarios of p, which had only a quick plan" in served.said

    cli("verify", path).exits(0)
    assert "quick plan" not in cli("serve", path, "--print").exits(0).said
