"""What a check does when VRAM runs out. The miniature server fails as llama-server does on a full card."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from buildtool.errors import SmokeError
from buildtool.recipe.schema import Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.system import gpu
from buildtool.targets import planning, thin_checks
from buildtool.verify.plan.profile_check import ProfileCheck, ProfileOutline
from buildtool.verify.runners import operator_tests, server_baseline, vram_shortage
from buildtool.verify.runners.operator_tests import OperatorBaseline, OperatorSuite
from buildtool.verify.runners.server_steps import make_basic_case

RUN_OUT = 'return fputs("cudaMalloc failed: out of memory\\n", stderr), 1;'
ALWAYS_RUNS = "fflush(stderr);"
BEFORE_LOADING = ("server/main.c", "/* before loading */")
IS_THIN_COPY = 'strstr(argv[2], "like-")'
FLIP = "((uint32_t *)row)[1] ^= 1;"


@pytest.fixture
def free_vram(monkeypatch):
    def set_free(mib):
        card = gpu.CardMemoryUse("card", mib, 24576, ())
        monkeypatch.setattr(gpu, "read_memory_of_visible_cards", lambda env: (card,))

    return set_free


@pytest.fixture
def add_checks(monkeypatch):
    """Adds checks to every plan, as a build for a card gets them."""

    def add(make_checks):
        gather = planning.gather_plan_request

        def gather_more(*arguments):
            request = gather(*arguments)
            return replace(request, checks=[*request.checks, *make_checks(request.checks)])

        monkeypatch.setattr(planning, "gather_plan_request", gather_more)

    return add


@pytest.fixture
def with_switch(recipe, patches, add_checks):
    """Writes a recipe whose patch declares the switch BIG, which runs out of VRAM under a condition."""

    def write(runs_out, in_each_row="", **verify):
        code = (
            f'if (getenv("BIG") && ({runs_out})) {RUN_OUT}\nif (getenv("BIG")) fputs("big is on\\n", stderr);'
        )
        path = patches.folder / patches.insert("big", *BEFORE_LOADING, code)
        path.write_text(f"Subject: big\n\nProof-Log: big is on\nProof-When: BIG=1\n---\n{path.read_text()}")
        if in_each_row:
            patches.after_each_row("fault", in_each_row)
        add_checks(thin_checks.make_stand_ins)
        return recipe(models={"m": {"fixture": "dense"}}, profiles={"p": {"target": "m"}}, verify=verify)

    return write


def outcomes(answer):
    return {(case["profile"], *case["variant"]): case["outcome"] for case in answer["cases"]}


@pytest.mark.compile
def test_a_switch_that_does_not_fit_is_checked_on_a_thin_copy(cli, with_switch):
    answer = cli("verify", with_switch(f"!{IS_THIN_COPY}")).exits(0)
    assert outcomes(answer) == {
        ("p",): "identical",
        ("p", "BIG"): "not applicable",
        ("p-thin",): "identical",
        ("p-thin", "BIG"): "identical",
    }
    assert "BIG=1 on profile p, for lack of VRAM (a thin copy of the profile was checked" in answer["reached"]


@pytest.mark.compile
def test_the_thin_copy_finds_a_fault_of_the_switch(cli, with_switch):
    answer = cli("verify", with_switch(f"!{IS_THIN_COPY}", f'if (getenv("BIG")) {FLIP}'), "--no-blame").exits(
        7
    )
    assert outcomes(answer)["p-thin", "BIG"] == "differs"


@pytest.mark.compile
def test_a_switch_that_fits_nowhere_is_named_as_not_checked(cli, with_switch):
    # Its code then ran nowhere.
    answer = cli("verify", with_switch("argc")).exits(8)
    assert "BIG=1 on profile p, for lack of VRAM;" in answer["reached"]
    assert "was checked" not in answer["reached"]


@pytest.mark.parametrize(
    ("names", "words"), [("ABC", "A=1 B=1 C=1"), ("ABCD", "A=1 B=1 with 2 more variables")]
)
def test_the_verdict_names_only_the_first_of_many_switches(names, words):
    assert vram_shortage.describe_variant(dict.fromkeys(names, "1")) == words


@pytest.mark.compile
def test_a_variant_that_the_recipe_lists_has_to_fit(cli, with_switch):
    assert cli("verify", with_switch("argc", variants=[{"BIG": "1"}])).exits(6).error_id == "server-failed"


@pytest.mark.compile
def test_no_outcome_that_depends_on_free_vram_is_used_again(cli, with_switch, home, tmp_path):
    full = tmp_path / "full"
    path = with_switch(f'!access("{full}", F_OK) && !{IS_THIN_COPY}')
    full.touch()
    assert "for lack of VRAM" in cli("publish", path).exits(0).said
    full.unlink()
    said = cli("publish", path).exits(0).said
    assert "Run the candidate on p BIG=1" in said
    assert "Run the candidate on p-thin" not in said


@pytest.mark.compile
def test_no_thin_copy_is_made_if_the_switch_fits(cli, with_switch, home):
    answer = cli("verify", with_switch("!argc")).exits(0)
    assert outcomes(answer)["p-thin", "BIG"] == "not applicable"
    assert "VRAM" not in answer["reached"]
    assert "Generate the fixture like-" not in answer.said


@pytest.mark.compile
def test_a_profile_that_is_crowded_out_runs_again_alone(cli, recipe, patches, tmp_path, monkeypatch):
    monkeypatch.setattr("buildtool.verify.execute.share_of_machine", lambda group, has_cuda: 0.5)
    crowd = tmp_path / "crowd"
    patches.insert("crowded", *BEFORE_LOADING, f'{ALWAYS_RUNS}\nif (!unlink("{crowd}")) {RUN_OUT}')
    crowd.touch()
    assert set(outcomes(cli("verify", recipe()).exits(0)).values()) == {"identical"}
    assert not crowd.exists()


@pytest.mark.compile
@pytest.mark.parametrize(("free_mib", "exit_code"), [(1000, 0), (20000, 6)])
def test_an_added_profile_has_to_fit_only_a_card_with_room(
    cli, recipe, patches, add_checks, free_vram, free_mib, exit_code
):
    def make_checks(checks):
        profile = replace(checks[0].profile, name="added", env={"ADDED": "1"})
        return [ProfileCheck.from_profile(profile, checks[0].settings, "why", is_added=True)]

    add_checks(make_checks)
    free_vram(free_mib)
    patches.insert("greedy", *BEFORE_LOADING, f'{ALWAYS_RUNS}\nif (getenv("ADDED")) {RUN_OUT}')
    answer = cli("verify", recipe()).exits(exit_code)
    assert ("profile added, for lack of VRAM" in answer["reached"]) == (exit_code == 0)


@pytest.mark.compile
def test_an_added_profile_that_the_reference_cannot_serve_is_named(cli, recipe, patches, add_checks):
    def make_checks(checks):
        profile = replace(checks[0].profile, name="added", args=(*checks[0].profile.args, "--no-such-flag"))
        return [ProfileCheck.from_profile(profile, checks[0].settings, "why", is_added=True)]

    add_checks(make_checks)
    patches.harmless()
    assert "profile added, which the reference can't serve" in cli("verify", recipe()).exits(0)["left_out"]


@pytest.mark.parametrize(
    ("cause", "attempts"), [("the GPU ran out of memory", [True, False]), ("abort", [True])]
)
def test_a_candidate_that_fits_only_without_the_tracer_runs_without(cause, attempts, monkeypatch, tmp_path):
    seen = []

    def run_case(build, case, capture, timeout, *, list_kernels, **more):
        seen.append(list_kernels)
        raise SmokeError(f"llama-server did not load: {cause}", "", id="server-failed")

    monkeypatch.setattr(server_baseline, "run_case", run_case)
    case = server_baseline.ServerCase(SimpleNamespace(name="p"), None)
    baseline = server_baseline.ServerBaseline(SimpleNamespace(files=None), case, tmp_path, 1, lambda: None)
    monkeypatch.setattr(baseline, "reference_run", lambda: SimpleNamespace(exchanges=["one"]))
    with pytest.raises(SmokeError):
        baseline.run_candidate(SimpleNamespace(cuda=True, patches=["patch"]), case)
    assert seen == attempts


@pytest.mark.parametrize(
    ("free_mib", "first_digest", "difference"),
    [
        (900, "aa", None),
        (900, "cc", "the operator test ADD(a) gives other bits"),
        (9000, "aa", "the operator test ADD(b) aborts"),
    ],
)
def test_operator_tests_that_run_out_of_a_full_card_are_no_difference(
    free_mib, first_digest, difference, free_vram, monkeypatch, tmp_path
):
    reference, candidate = (SimpleNamespace(record=SimpleNamespace(kernels=None), arm=arm) for arm in "rc")
    logs = {
        "r": "ADD(a): <buildtool 1 1 aa>\nADD(b): <buildtool 2 2 bb>\n<buildtool end>",
        "c": f"ADD(a): <buildtool 1 1 {first_digest}>\nCUDA error: out of memory\nADD(b): <buildtool 2 2 aborted>",
    }

    def run(suite, build, env):
        (tmp_path / "output-0").write_text(logs[build.arm])
        return suite._read_outputs(tmp_path, 1)

    free_vram(free_mib)
    monkeypatch.setattr(OperatorSuite, "run", run)
    monkeypatch.setattr(operator_tests.launches, "read_launched_kernels", lambda listing: frozenset())
    baseline = OperatorBaseline(OperatorSuite(None, reference, "CUDA0", ["ADD"], 1))
    assert baseline.check_candidate(candidate, {}).difference == difference
    assert ("ran out of memory" in baseline.describe()) == (free_mib == 900)


@pytest.mark.parametrize(
    ("args", "context"),
    [("-c 8192 -np 2", ("-c", "4096")), ("-c 8192 -np 2 --kv-unified", None), ("-c 8192", None)],
)
def test_the_basic_cases_slot_is_no_larger_than_the_profiles_slots(args, context):
    outline = ProfileOutline("p", ServerFlags.parse(args.split()), False, ())
    group = SimpleNamespace(check=ProfileCheck(outline, lambda: None, Verify(), "why"), variant={})
    setup = SimpleNamespace(
        pair=SimpleNamespace(candidate=SimpleNamespace(proofs=())), patch_switches=frozenset()
    )
    added = {override.what: override.add for override in make_basic_case(setup, group).overrides}
    assert added.get("context") == context


@pytest.mark.parametrize(("add_digest", "difference"), [("a1", None), ("a2", "ADD(a) gives other bits")])
def test_the_reference_repeats_only_the_operators_that_differ(monkeypatch, tmp_path, add_digest, difference):
    reference, candidate = (SimpleNamespace(record=SimpleNamespace(kernels=None), arm=arm) for arm in "rc")
    cases_run = []

    def run(suite, build, env):
        digests = {"ADD": add_digest if build is candidate else "a1", "MUL": "b", "TOP_K": len(cases_run)}
        lines = [
            f"{name}(a): <buildtool {number} {number} {digest}>"
            for number, (name, digest) in enumerate(digests.items(), 1)
            if number not in suite.skipped_cases
        ]
        cases_run.append(lines)
        (tmp_path / "output-0").write_text("\n".join([*lines, "<buildtool end>"]))
        return suite._read_outputs(tmp_path, 1)

    monkeypatch.setattr(OperatorSuite, "run", run)
    baseline = OperatorBaseline(OperatorSuite(None, reference, "CPU", ["ADD", "MUL", "TOP_K"], 1))
    finding = baseline.check_candidate(candidate, {})
    assert finding.difference == (difference and f"the operator test {difference}")
    assert baseline.unsteady_operators == {"TOP_K"}
    assert not any(line.startswith("MUL") for lines in cases_run[2:] for line in lines)
