"""Requests that overlap, on real llama.cpp with tiny models."""

from dataclasses import replace

import pytest

from buildtool.models import model_store
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import flags, hold
from buildtool.server.profile import ServerProfile
from buildtool.server.tap import TapCapture
from buildtool.targets import resolve
from buildtool.targets.project_loading import open_project
from buildtool.verify.cases import overlap_scenarios
from buildtool.verify.cases.record_replay import RecordingWorkload, ReplayWorkload
from buildtool.verify.cases.server_case import ServerCase
from buildtool.verify.compare import compare_runs
from buildtool.verify.runners.captured_rows import rows_of_exchange, why_rows_are_missing
from buildtool.verify.runners.server_run import run_case

SERVER = "tools/server/server-context.cpp"
PLANTED = """
static bool planted(const char * name) {
    return getenv("FAULT") && std::string(getenv("FAULT")) == name;
}
"""
FAULTS = {
    "constexpr int HTTP_POLLING_SECONDS = 1;": f"constexpr int HTTP_POLLING_SECONDS = 1;\n{PLANTED}",
    # The text is only cleared for a request that came to its end.
    "        generated      = {};": '        if (stop != STOP_TYPE_NONE || !planted("reset")) generated = {};',
    # A new task resets the sampler of every slot, and not only its own.
    "                    // the task is not deferred past this point": """
                    for (auto & other : slots) {
                        if (planted("samplers") && other.smpl) common_sampler_reset(other.smpl.get());
                    }
""",
}
TWO_SLOTS = "-c 1024 -np 2 -b 64 -ub 32 -t 1"


@pytest.fixture
def upstream():
    return resolve.resolve(open_project("upstream", arch=("cpu",)))


@pytest.fixture
def verify(cli, upstream):
    """Verify a bare binary on one tiny profile, which spares the analysis of a patch."""

    def run(binary, *words):
        builds = ("--binary", binary, "--reference", upstream.binary)
        options = ("--target", "fixture:tiny", "--depth", "200", *words)
        return cli("verify", *builds, *options, "--", *TWO_SLOTS.split())

    return run


def outcomes(answer):
    return {case["name"]: case["outcome"] for case in answer["cases"]}


@pytest.mark.parametrize(
    ("target", "draft", "args"),
    [
        ("tiny", None, TWO_SLOTS),
        ("tiny_hybrid", "tiny_dflash2", "-c 512 -np 1 --threads-http 1 -t 1 --spec-type draft-dflash"),
    ],
)
def test_a_second_run_computes_the_very_same_batches(upstream, tmp_path, target, draft, args):
    models = [name and model_store.obtain_named_model(f"fixture:{name}") for name in (target, draft)]
    profile = ServerProfile("tiny", *models).overridden_by(ServerFlags.parse(args.split()))
    scenarios = overlap_scenarios.make_overlap_scenarios(profile.flags, 512, None, on_cpu=True)
    overrides = flags.ACCESS_AND_LOGGING_OVERRIDES + flags.SCENARIO_OVERRIDES
    case = ServerCase(profile, RecordingWorkload(scenarios), overrides)
    first = run_case(upstream, case, TapCapture(tmp_path / "first"), 60)
    assert [scenario.not_shown for scenario in first.played_scenarios] == [None] * len(scenarios)
    assert why_rows_are_missing(first, whole_rows=False) is None

    # Every row is compared, and none twice.
    owned_rows = [row for exchange in first.exchanges for row in rows_of_exchange(first.capture, exchange)]
    all_rows = first.capture.read_rows((0, first.capture.size()))
    assert sorted(row.offset for row in owned_rows) == [row.offset for row in all_rows]

    # The cancelled request stopped, and the one that tried again found the part of its prompt that had been read.
    *_, abandoned, retry = first.only_scenario(overlap_scenarios.HANG_UPS).exchanges
    assert abandoned.reply.was_abandoned and not list(rows_of_exchange(first.capture, abandoned, "target"))
    assert 1 < retry.reply.cached < retry.reply.prompt_tokens - 1

    replay = replace(case, workload=ReplayWorkload(first.exchanges))
    second = run_case(upstream, replay, TapCapture(tmp_path / "second"), 60)
    assert compare_runs(first, second).is_equal
    assert second.capture.path.read_bytes() == first.capture.path.read_bytes()


@pytest.fixture
def faulty_server(cli, recipe, patches):
    changed = patches.read(SERVER)
    for old, new in FAULTS.items():
        assert changed.count(old) == 1
        changed = changed.replace(old, new)
    patches.write("faults", SERVER, changed)
    return f"{cli('build', recipe()).exits(0)['builds'][0]['bin_dir']}/llama-server"


@pytest.mark.slow  # the server's largest file is compiled
def test_a_reset_that_is_forgotten_after_a_cancel_changes_only_the_text(verify, faulty_server):
    answer = verify(faulty_server, "--env", "FAULT=reset", "--no-blame").exits(7)
    assert [name for name, outcome in outcomes(answer).items() if outcome == "differs"] == ["hang-ups"]
    (result,) = answer["results"]
    assert (result["rows_differing"], result["tokens_equal"], result["text_equal"]) == (0, True, False)


@pytest.mark.slow  # as above
def test_a_fault_that_only_a_joining_request_shows(verify, faulty_server):
    seen = outcomes(verify(faulty_server, "--env", "FAULT=samplers").exits(7))
    assert (seen["slots"], seen["joining"]) == ("identical", "differs")


@pytest.mark.slow  # as above
def test_the_same_patch_passes_with_no_fault(verify, faulty_server):
    seen = outcomes(verify(faulty_server).exits(0))
    assert {seen[name] for name in overlap_scenarios.NAMES} == {"identical"}


@pytest.mark.slow  # as above
def test_a_candidate_that_cannot_be_held_is_named_and_does_not_differ(verify, faulty_server, monkeypatch):
    """A stand-in makes the tap overlook the candidate's requests, as it would those of another HTTP library."""
    real_play = ReplayWorkload.play

    def play_unmarked(workload, session):
        with monkeypatch.context() as patch:
            patch.setattr(hold, "mark_request", lambda position: (1, {}))
            real_play(workload, session)

    monkeypatch.setattr(ReplayWorkload, "play", play_unmarked)
    answer = verify(faulty_server).exits(0)
    assert {outcomes(answer)[name] for name in overlap_scenarios.NAMES} == {"not applicable"}
    assert f"overlapping requests on command-line, since {hold.CANNOT_HOLD}" in answer["left_out"]
