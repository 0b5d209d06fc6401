"""Planning which servers a benchmark measures, and which are compared with which."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product

from buildtool.bench import sweep_parsing, sweep_settings
from buildtool.bench.bench_report import ArmPair, PairKind
from buildtool.errors import UsageError
from buildtool.server import launch
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild

MAX_POINTS = 200


@dataclass(frozen=True)
class Arm:
    """A server to measure: a build under a profile, with the name that labels its results."""

    name: str
    build: ServerBuild
    profile: ServerProfile
    broken: str | None = None  # why it can't even be started


@dataclass
class BenchPlan:
    """The arms of one arch and profile, and the pairs of them that are compared."""

    arms: list[Arm] = field(default_factory=list)
    pairs: list[ArmPair] = field(default_factory=list)

    def add_arm(self, arm: Arm) -> str:
        """Add an arm under a unique name, and return that name.

        If an earlier arm runs the very same server, nothing is added, and the earlier arm's name is returned.
        """
        for earlier in self.arms:
            if replace(earlier, name=arm.name) == arm:
                return earlier.name
        taken_names = {earlier.name for earlier in self.arms}
        name = arm.name
        number = 1
        while name in taken_names:
            number += 1
            name = f"{arm.name} ({number})"
        self.arms.append(replace(arm, name=name))
        return name

    def add_pair(self, arm: str, against: str, kind: PairKind) -> None:
        """Have two arms compared, unless they are the same arm or are compared already."""
        is_paired = any(pair.arm == arm and pair.against == against for pair in self.pairs)
        if arm != against and not is_paired:
            self.pairs.append(ArmPair(arm=arm, against=against, kind=kind))


def plan_arms(
    build: ServerBuild,
    reference: ServerBuild | None,
    profile: ServerProfile,
    axes: Sequence[sweep_parsing.SweepAxis],
    variants: Sequence[Mapping[str, str]],
    *,
    no_draft: bool,
    baseline_profile: ServerProfile | None = None,
) -> BenchPlan:
    """Return the arms and pairs for the candidate `build` and its variants, at every point of the sweeps.

    Each point also gets its controls: the reference build if there is one, and with `no_draft` the candidate
    without speculation. The first point is also compared with the candidate under `baseline_profile`.
    """
    point_count = math.prod(len(axis[0].values) for axis in axes)
    if point_count > MAX_POINTS:
        raise UsageError(
            f"The sweeps make {point_count} points; the limit is {MAX_POINTS}.",
            "Split the run.",
            id="sweep-too-large",
        )
    binary_flags = launch.read_known_flags(build.binary)
    sweep_settings.refuse_overruled_settings(list(chain(*axes)), variants, binary_flags)

    bench_plan = BenchPlan()
    for point_on_each_axis in product(*map(sweep_parsing.list_points, axes)):
        point = list(chain(*point_on_each_axis))
        swept_profile, why_broken = sweep_settings.apply_values(profile, point, binary_flags)
        label = sweep_settings.describe_point(point)
        candidate_name = bench_plan.add_arm(Arm(label or "candidate", build, swept_profile, why_broken))
        bench_plan.add_pair(candidate_name, bench_plan.arms[0].name, "sweep")

        variant_names = []
        for env in variants:
            variant_profile = sweep_settings.with_variables(swept_profile, env, binary_flags)
            variant_name = bench_plan.add_arm(
                Arm(_name_variant(label, env), build, variant_profile, why_broken)
            )
            bench_plan.add_pair(variant_name, candidate_name, "variant")
            variant_names.append(variant_name)

        if why_broken:
            continue
        if reference:
            reference_name = bench_plan.add_arm(Arm(f"reference {label}".strip(), reference, swept_profile))
            for name in (candidate_name, *variant_names):
                bench_plan.add_pair(name, reference_name, "reference")
        if no_draft and (swept_profile.draft or swept_profile.speculation):
            control_name = bench_plan.add_arm(_make_no_draft_arm(build, swept_profile, point, binary_flags))
            bench_plan.add_pair(candidate_name, control_name, "no-draft")
    if baseline_profile:
        baseline_name = bench_plan.add_arm(Arm(f"profile {baseline_profile.name}", build, baseline_profile))
        bench_plan.add_pair(bench_plan.arms[0].name, baseline_name, "profile")
    return bench_plan


def _name_variant(point_label: str, env: Mapping[str, str]) -> str:
    settings = [sweep_settings.describe_setting(variable, value) for variable, value in env.items()]
    return " ".join([point_label, *settings]).strip()


def _make_no_draft_arm(
    candidate: ServerBuild,
    profile: ServerProfile,
    point: Sequence[sweep_parsing.SweepValue],
    binary_flags: sweep_settings.BinaryFlags,
) -> Arm:
    """Return the arm without speculation. Its name has only the swept values that still have an effect."""
    effective_values = [
        (sweep, value)
        for sweep, value in point
        if not sweep_settings.is_drafting_option(sweep.name, binary_flags)
    ]
    name = f"no draft {sweep_settings.describe_point(effective_values)}".strip()
    return Arm(name, candidate, sweep_settings.without_draft(profile, binary_flags))
