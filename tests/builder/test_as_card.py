"""--as-card: which arch it chooses, what it refuses, and how its verdict reads. Nothing is compiled here."""

import pytest
from support import write_recipe

from buildtool.builder import card_imitation
from buildtool.errors import BuildError
from buildtool.recipe import cuda_arch
from buildtool.recipe.cuda_arch import Arch
from buildtool.system.gpu import Card
from buildtool.targets.project_loading import open_project
from buildtool.verify import judge
from buildtool.verify.judge import CheckResults, VerdictPolicy
from buildtool.verify.result_types import PlanSummary

H100 = Card("NVIDIA H100", 90, "580.1", 13)
RTX_3090 = Card("NVIDIA GeForce RTX 3090", 86, "580.1", 13)
A100 = Card("NVIDIA A100", 80, "580.1", 13)


@pytest.fixture
def install_cards(monkeypatch):
    return lambda *cards: monkeypatch.setattr("buildtool.system.gpu.list_cards", lambda: cards)


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(
        tmp_path / "served.yaml", source={"repo": tmp_path, "commit": "0" * 40}, build={"arch": 86}
    )


def test_the_card_at_hand_replaces_the_arch_of_the_recipe(recipe, install_cards):
    install_cards(H100)
    (arch,) = open_project(str(recipe), as_card="rtx4090").arches
    assert (str(arch), arch.sms, arch.code_sms) == ("rtx4090-on-90", (90,), (89,))
    assert arch.runs_on(90) and not arch.runs_on(89)
    assert Arch.from_imitation_name(str(arch)) == arch


@pytest.mark.parametrize("command", ["verify", "bench"])
@pytest.mark.parametrize(
    ("cards", "words", "error_id"),
    [
        ([], [], "as-card-without-gpu"),
        ([A100], [], "card-too-old-to-imitate"),
        ([RTX_3090], [], "card-too-old-to-imitate"),
        ([H100], ["--arch", "86"], "card-too-old-to-imitate"),
        ([H100], ["--arch", "cpu"], "as-card-needs-one-arch"),
        ([H100, RTX_3090], [], "as-card-needs-one-arch"),
        ([H100], ["--binary", "/bin/true"], "build-option-with-finished-build"),
        ([H100], ["--reference", "/bin/true"], "as-card-with-finished-reference"),
    ],
)
def test_what_cannot_work_is_refused_before_any_fetch(
    cli, recipe, install_cards, command, cards, words, error_id
):
    install_cards(*cards)
    assert cli(command, recipe, "--as-card", "rtx4090", *words).exits(2).error_id == error_id


def test_no_other_command_can_ask_for_an_imitation(cli, recipe):
    assert "--as-card" in cli("publish", recipe, "--as-card", "rtx3090").exits(2).error
    with pytest.raises(ValueError, match="not a CUDA arch"):
        cuda_arch.parse_arch("rtx3090-on-90")


@pytest.mark.parametrize(
    "flags",
    [
        "--generate-code=arch=compute_86,code=sm_90",
        "--generate-code=arch=compute_90,code=sm_90 -include as_card.h",
        "--generate-code=arch=compute_86,code=sm_90 -include as_card.h --generate-code=arch=compute_90,code=[sm_90]",
    ],
)
def test_a_tree_that_changes_the_flags_is_refused(flags, tmp_path):
    arch = Arch((90,), as_card="rtx3090")
    good_flags = card_imitation.prepare_nvcc_flags(arch, tmp_path)
    card_imitation.check_cuda_commands(arch, [good_flags], tmp_path / "log")
    with pytest.raises(BuildError) as raised:
        card_imitation.check_cuda_commands(arch, [good_flags, flags], tmp_path / "log")
    assert raised.value.id == "tree-cannot-imitate-card"


@pytest.mark.parametrize(("arch", "is_said"), [("rtx3090-on-90", True), ("86", False), (None, False)])
def test_the_verdict_says_that_it_is_no_run_on_that_card(arch, is_said):
    plan = PlanSummary(arch=arch, planned=("a",), quick=False, whole_recipe=True)
    verdict = judge.judge(CheckResults(plans=(plan,)), VerdictPolicy())
    assert ("on a card of arch 90, not a run on an RTX 3090" in str(verdict)) == is_said
