"""Profiles that reach the sizes at which people serve models, whatever models a recipe names.

Some faults need a loop's second pass, more than 16 heads, a large offset or a deep context. Thin models have the
real widths, heads, experts and vocabulary, and are run on a card. A narrow model goes deep on a CPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from buildtool.verify.cases import api_scenarios, scenarios
from buildtool.verify.cases.scenarios import Scenario
from buildtool.verify.plan.host_checks import HostCheck

# A group of four layers ends in attention. A fifth layer carries on what attention made of each prompt token.
_THIN_27B = "27b+layers=5"
_THIN_35B = "35b_a3b+layers=5"
_THIN_Q2_0 = "27b-q2_0+layers=5"
_DRAFT_FOR_27B = "27b_dflash2+layers=2"
_DRAFT_FOR_35B = "35b_a3b_dflash2+layers=2"
_DRAFT_FOR_Q2_0 = "27b_dflash2-q4_k+layers=2"

_SHARED_ARGS = "-ngl 99 -ngld 99 -fa on -t 2"


@dataclass(frozen=True)
class ThinProfile:
    """A profile on thin models. It gets the basic case and the standard scenarios."""

    name: str
    # The target and the draft are names of fixtures.
    target: str
    draft: str | None
    own_args: str
    # These are played after the standard scenarios.
    extra_scenarios: tuple[Scenario, ...] = ()

    @property
    def args(self) -> tuple[str, ...]:
        """Return the server's flags with their values."""
        return (*_SHARED_ARGS.split(), *self.own_args.split())

    @property
    def flags(self) -> Iterator[str]:
        """Return the names of the flags, without their values."""
        return (word for word in self.args if word.startswith("-"))


# The first three follow deployments, with one type of KV cache each, and go past 160,000 tokens.
# The others have several slots.
THIN_PROFILES = (
    ThinProfile(
        "thin-27b",
        _THIN_27B,
        _DRAFT_FOR_27B,
        "-c 163840 -np 1 -ctk q4_0 -ctv q4_0 --temp 0.7 --top-p 0.8 --top-k 20 --min-p 0 --presence-penalty 1.5 "
        "--spec-type draft-dflash --spec-draft-n-max 4",
        extra_scenarios=(api_scenarios.VOCABULARY,),
    ),
    ThinProfile(
        "thin-35b",
        _THIN_35B,
        _DRAFT_FOR_35B,
        "-c 163840 -np 1 -ctk q8_0 -ctv q8_0 -b 1024 -ub 128 --spec-type draft-dflash --spec-draft-n-max 7",
    ),
    ThinProfile(
        "thin-q2_0",
        _THIN_Q2_0,
        _DRAFT_FOR_Q2_0,
        "-c 163840 -np 1 --spec-type draft-dflash,ngram-mod --spec-draft-n-max 5 --spec-ngram-mod-n-max 96",
    ),
    ThinProfile(
        "thin-27b-slots",
        _THIN_27B,
        _DRAFT_FOR_27B,
        "-c 36864 -np 4 -ctk q8_0 -ctv q8_0 --spec-type draft-dflash --spec-draft-n-max 7",
    ),
    ThinProfile(
        "thin-35b-slots",
        _THIN_35B,
        _DRAFT_FOR_35B,
        "-c 9216 -np 2 --kv-unified --n-cpu-moe 1 -ub 256 -ctk q4_0 -ctv q4_0 -ctkd q8_0 -ctvd q8_0 "
        "--spec-type draft-dflash --spec-draft-n-max 4",
    ),
    ThinProfile(
        "thin-q2_0-mtp",
        _THIN_Q2_0,
        None,
        "-c 18432 -np 3 --kv-unified -b 4096 -ub 2048 --spec-type draft-mtp --spec-draft-n-max 3",
    ),
)

# This leaves a thousand tokens past cell 65,536.
_DEEP_CONTEXT = 66560
DEEP_HOST_CHECK = HostCheck(
    "host-deep",
    "narrow_hybrid",
    "narrow_dflash2",
    f"-c {_DEEP_CONTEXT} -np 1 -ub 128 -t 1 -fa on --spec-type draft-dflash --spec-draft-n-max 4",
    (scenarios.depth_scenario(_DEEP_CONTEXT, None),),
)
