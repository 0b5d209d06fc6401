"""The checks of real sizes and full depth, as a plan has them. No server is started, and no thin model is made."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import oddfiles
import pytest
from support import write_recipe

from buildtool.builder.kernels.selection import KernelSelection
from buildtool.changes.affected import AffectedParts
from buildtool.models import model_store
from buildtool.recipe import loading
from buildtool.recipe.schema import Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import kernel_needs, launch
from buildtool.server.profile import ServerProfile
from buildtool.system import gpu
from buildtool.targets import added_checks, thin_checks
from buildtool.targets.project import Project
from buildtool.verify.cases import scenarios
from buildtool.verify.plan import feature_checks
from buildtool.verify.plan.make import PlanRequest, make_plan
from buildtool.verify.plan.profile_check import ProfileCheck, ProfileOutline
from buildtool.verify.plan.size_checks import THIN_PROFILES
from buildtool.verify.runners.side_by_side import share_of_machine

OWN_CHECK = ProfileCheck(
    ProfileOutline("p", ServerFlags.parse(["-c", "512"]), False, ("model",)),
    None,
    Verify.model_validate({"depth": 100, "variants": [{"A": "1"}]}),
    "why",
)
ALL_FLAGS = {flag for profile in THIN_PROFILES for flag in profile.flags}


@pytest.fixture
def add_to_plan(monkeypatch):
    """Returns the plan for a change to device code, and what it leaves out."""

    def add(*, sms=(86,), kernels=None, flags=ALL_FLAGS, device_code=True, operators=(), own_check=OWN_CHECK):
        monkeypatch.setattr(launch, "read_known_flags", lambda binary: flags)
        monkeypatch.setattr(added_checks.AddedChecks, "_feature_checks", lambda self: [])
        git = SimpleNamespace(list_files=lambda *paths: [], read_files=lambda tree, paths: {})
        record = SimpleNamespace(tree="tree", kernels=kernels and SimpleNamespace(selection=kernels))
        build = SimpleNamespace(arch=SimpleNamespace(sms=sms), record=record, bin_dir=Path())
        changes = AffectedParts(device_code=device_code, operators=dict(operators))
        added = added_checks.AddedChecks(git, build, build, changes, [own_check])
        checks = [own_check, *added.make_checks()]
        return make_plan(PlanRequest("86", checks, whole_recipe=True, left_out=added.left_out))

    return add


def thin_checks_of(plan):
    return [check for check in plan.checks if check.is_thin]


def test_a_patch_to_device_code_gets_thin_models_with_all_that_people_use(add_to_plan, fresh_home):
    plan = add_to_plan()
    outlines = [check.outline for check in thin_checks_of(plan)]
    deep_names = {case.profile for case in plan.cases if case.name == "depth" and case.size >= 160_000}
    deep = [outline for outline in outlines if outline.name in deep_names]
    assert {outline.contents[0] for outline in deep} == {
        "fixture:27b+layers=5",
        "fixture:35b_a3b+layers=5",
        "fixture:27b-q2_0+layers=5",
    }
    assert {outline.flags.value("--cache-type-k") for outline in deep} == {"q4_0", "q8_0", None}
    assert all(outline.uses_speculation for outline in outlines)
    assert any(outline.flags.number("--n-cpu-moe") for outline in outlines)
    assert len({case.profile for case in plan.cases if case.name == "long slots"}) == 3
    assert {case.profile for case in plan.cases if case.name == "vocabulary"} == {"thin-27b"}
    assert all(check.variants == [{}, {"A": "1"}] for check in thin_checks_of(plan))
    assert not list(fresh_home.glob("fixtures/*/*.gguf"))


def test_other_plans_get_none(add_to_plan):
    assert thin_checks_of(add_to_plan(sms=())) == thin_checks_of(add_to_plan(device_code=False)) == []


@pytest.mark.parametrize(
    ("operator", "has_experts", "added_names"),
    [("MUL_MAT_ID", False, ["changed-experts"]), ("MUL_MAT_ID", True, []), ("MUL_MAT", False, [])],
)
def test_a_quick_plan_gets_experts_if_their_product_is_changed(
    add_to_plan, operator, has_experts, added_names
):
    own_check = replace(
        OWN_CHECK, outline=replace(OWN_CHECK.outline, has_experts=has_experts), settings=Verify(quick=True)
    )
    # Every cut build of a recipe with patches has these kernels.
    kernels = thin_checks.find_kernels_of_thin_models([])
    plan = add_to_plan(kernels=kernels, operators={"CUDA0": (operator,)}, own_check=own_check)
    added = [check.outline for check in plan.checks if check.is_added]
    assert [outline.name for outline in added] == added_names
    assert all(outline.has_experts and outline.flags.number("--gpu-layers") for outline in added)


def test_a_thin_profile_that_cannot_run_is_named(add_to_plan):
    plan = add_to_plan(flags=ALL_FLAGS - {"--n-cpu-moe"})
    assert "the profile thin-35b-slots" in plan.left_out
    assert len(thin_checks_of(plan)) == len(THIN_PROFILES) - 1
    assert thin_checks_of(add_to_plan(kernels=KernelSelection())) == []


def test_a_cut_build_has_the_kernels_of_the_thin_models_if_its_recipe_has_patches(
    add_to_plan, patches, tmp_path
):
    def kernels_of(**keys):
        path = write_recipe(
            tmp_path / "cut.yaml",
            extends="upstream",
            build={"kernels": "models"},
            models={"m": {"fixture": "draft"}},
            profiles={"p": {"target": "m", "args": "-fa on"}},
            **keys,
        )
        return Project(loading.load_recipe(path)).find_needed_kernels()

    patches.harmless()
    assert len(thin_checks_of(add_to_plan(kernels=kernels_of(patches=[patches.folder])))) == len(
        THIN_PROFILES
    )
    assert kernels_of().describe_missing(thin_checks.find_kernels_of_thin_models([])) == [
        *("Q4_K matrices", "Q5_K matrices", "Q6_K matrices", "Q2_0 matrices"),
        *("head size 256 with GQA ratio 6", "head size 256 with GQA ratio 8"),
        *("Q4_0/Q4_0 KV cache", "Q8_0/Q8_0 KV cache"),
    ]


@pytest.mark.parametrize(("free_mib", "at_once"), [(81000, 7), (24000, 2), (15000, 1)])
def test_thin_models_share_a_card_as_far_as_its_memory_allows(add_to_plan, monkeypatch, free_mib, at_once):
    monkeypatch.setattr(gpu, "read_least_free_mib", lambda env: free_mib)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16))
    plan = add_to_plan()
    group = plan.basic_group(thin_checks_of(plan)[0])
    unloadable = replace(group, check=replace(group.check, load_profile=None))
    assert int(1 / share_of_machine(unloadable, has_cuda=True)) == at_once


def test_a_stand_in_keeps_the_flags_and_the_projector_but_no_adapter(tmp_path):
    def obtain(file, name):
        return model_store.obtain_named_model(str(file.write(tmp_path / name)))

    adapter = oddfiles.adapter().write(tmp_path / "lora.gguf")
    profile = ServerProfile(
        "p",
        obtain(oddfiles.model(layers=8), "model.gguf"),
        args=("-c", "512", "--lora", str(adapter)),
        projector=obtain(oddfiles.projector(), "mmproj.gguf"),
    )
    settings = Verify.model_validate({"variants": [{"MINE": "1"}, {"SWITCH": "1"}]})
    check = ProfileCheck.from_profile(profile, settings, "why", switches=({"SWITCH": "1"},))
    (stand_in,) = thin_checks.make_stand_ins([check, replace(check, switches=())])
    assert stand_in.variants == [{}, {"SWITCH": "1"}]
    copy = stand_in.profile
    assert (copy.args, copy.projector, copy.target.header.trunk_layers) == (
        ("-c", "512"),
        profile.projector,
        5,
    )


def test_the_draft_of_a_stand_in_reads_no_layer_twice(tmp_path):
    draft_file = oddfiles.model("dflash").set(arch__target_layers=[1, 6, 11, 16, 22, 27, 32, 37])
    target = model_store.obtain_named_model(str(oddfiles.model(layers=40).write(tmp_path / "model.gguf")))
    draft = model_store.obtain_named_model(str(draft_file.write(tmp_path / "draft.gguf")))
    check = ProfileCheck.from_profile(
        ServerProfile("p", target, draft), Verify(), "why", switches=({"A": "1"},)
    )
    (stand_in,) = thin_checks.make_stand_ins([check])
    assert stand_in.profile.draft.header.architecture_value("target_layers") == list(range(8))
    assert stand_in.profile.target.header.trunk_layers == 8


class RecordingDriver:
    """Answers the requests of a scenario with zeros, and keeps them."""

    turn_length = 64

    def __init__(self, context_size, slot_count):
        self.context_size = context_size
        self.slot_count = slot_count
        self.session = SimpleNamespace(advance=lambda done, total: None)
        self.sent = []

    def more_tokens(self, length):
        return (1,) * length

    new_prompt = more_tokens

    def send(self, prompt, reply_length, *, cache, parallel_prompts=()):
        self.sent.append((prompt, reply_length, len(parallel_prompts)))
        return [SimpleNamespace(reply=SimpleNamespace(tokens=(0,) * reply_length))]


@pytest.mark.parametrize(("context", "slots"), [(2048, 4), (66560, 1), (163840, 2)])
def test_depth_fills_the_context_and_crosses_each_power_of_two_in_a_reply_and_a_prompt(context, slots):
    driver = RecordingDriver(context, slots)
    scenarios.depth_scenario(context, None).play(driver)
    assert len(driver.sent[-1][0]) == context - 24
    assert max(others for _, _, others in driver.sent) == slots - 1

    crossed = []
    for (prompt, reply_length, _), (next_prompt, _, _) in pairwise(driver.sent):
        power = 2 ** len(prompt).bit_length()
        # The last token of a reply is never decoded.
        if len(prompt) + reply_length - 2 >= power:
            assert next_prompt[len(prompt)] != 0
            crossed.append(power)
    assert crossed == [2**exponent for exponent in range(8, (context - 24).bit_length())]


@pytest.mark.parametrize(
    ("kind", "device", "cores", "free_mib", "share"),
    [
        ("operators", "CUDA0", 16, 81920, 0.4),
        ("operators", "CUDA0", 16, 24000, 1),
        ("operators", "CUDA0", 2, 81920, 1),
        ("operators", "CPU", 16, 81920, 1),
        ("unit tests", None, 16, 0, 1 / 16),
        ("unit tests", None, 2, 0, 1),
    ],
)
def test_the_trees_tests_share_only_a_large_machine(monkeypatch, kind, device, cores, free_mib, share):
    monkeypatch.setattr(gpu, "read_least_free_mib", lambda env: free_mib)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(cores))
    group = SimpleNamespace(kind=kind, device=device, tests=("ADD",))
    assert share_of_machine(group, has_cuda=True) == share


def test_a_cut_build_with_patches_has_the_kernels_for_adapters_on_the_card():
    (check,) = [check for check in feature_checks.FOR_DEVICE_CODE if check.has_f32_adapters]
    profile = check.make_profile("card")
    profile = replace(profile, args=(*profile.args, "-fa", "on"))
    assert len(profile.other_files) == 5
    needed = kernel_needs.find_needed_kernels(profile)
    assert thin_checks.find_kernels_of_thin_models([]).describe_missing(needed) == []
