"""`compare`: sets two builds or benchmark results side by side."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from buildtool.bench import benchmark_store
from buildtool.bench.bench_report import ArmResult, BenchReport
from buildtool.bench.benchmark_store import FreshSpeed
from buildtool.builder import build_labels, build_store
from buildtool.builder.build_store import StoredBuild
from buildtool.errors import UsageError
from buildtool.formats.document import Document
from buildtool.recipe.serverflags import ServerFlags
from buildtool.source.gitstore import GitFailure, GitStore

FactSection = Literal["source", "options", "flags", "machine"]
_Facts = Mapping[str, str]
_SHORTEST_KEY_PREFIX = 4


class DifferingFact(Document):
    """A fact, such as a CMake option, with its value on side A and on side B."""

    section: FactSection
    name: str
    a: str | None
    b: str | None


class ComparedSpeed(Document):
    """The speeds of both sides on the same profile, prompt, depth and number of streams."""

    a: FreshSpeed
    b: FreshSpeed
    # Each change is B's speed over A's, less 1.
    decode: float
    prefill: float | None


class BuildComparison(Document):
    """What `compare` found. These are the keys of its JSON."""

    changes: tuple[DifferingFact, ...]
    # The sections of which one side has no record.
    unknown: tuple[FactSection, ...]
    # The source files that differ, or None unless both builds are stored.
    files: tuple[str, ...] | None
    same_machine: bool | None
    speeds: tuple[ComparedSpeed, ...]


@dataclass(frozen=True)
class _ComparedSide:
    """A build with its last benchmark, or a benchmark with its build. Either may lack the other."""

    built: StoredBuild | None
    report: BenchReport | None
    # For each profile, the first arm of the benchmark that ran the build.
    arms_by_profile: Mapping[str, ArmResult]

    def gather_facts(self) -> dict[FactSection, _Facts | None]:
        """Return the facts of each section, or None for a section of which this side has no record."""
        return {
            "source": self._source_facts(),
            "options": self._option_facts(),
            "flags": self._flag_facts(),
            "machine": self._machine_facts(),
        }

    def gather_speeds(self) -> dict[tuple[str, str, int, int], FreshSpeed]:
        """Return the build's speeds by profile, prompt, depth and number of streams."""
        if not self.report:
            return {}
        speeds = {}
        for speed in benchmark_store.list_fresh_speeds(self.report):
            arm = self.arms_by_profile.get(speed.profile)
            if arm is not None and speed.arm == arm.name:
                speeds[speed.profile, speed.prompt, speed.depth, speed.streams] = speed
        return speeds

    def _source_facts(self) -> _Facts | None:
        label = build_labels.read_label(self.built) if self.built else None
        if self.built and label:
            return {"commit": self.built.record.commit} | dict.fromkeys(label.patches, "applied")
        first_arm = next(iter(self.arms_by_profile.values()), None)
        if first_arm and first_arm.commit:
            return {"commit": first_arm.commit} | dict.fromkeys(first_arm.patches, "applied")
        return None

    def _option_facts(self) -> _Facts | None:
        if not self.built:
            return None
        build_record = self.built.record
        versions = {name: version for name, version in asdict(build_record.toolchain).items() if version}
        return {"kernels": "models" if build_record.kernels else "all"} | versions | build_record.options

    def _flag_facts(self) -> _Facts | None:
        if not self.report:
            return None
        settings = self.report.settings
        facts = {
            "tokens": str(settings.tokens),
            "temperature": str(settings.temperature),
            "chat": str(settings.chat),
        }
        for profile_name, arm in self.arms_by_profile.items():
            facts[f"{profile_name}: target"] = arm.target
            facts[f"{profile_name}: draft"] = arm.draft or "none"
            for setting in ServerFlags.parse(arm.args, arm.env).settings:
                name = f"{profile_name}: {setting.option.name}"
                # A switch is shown as it is written, since a switch and its opposite are one option.
                value = " ".join(setting.values) or setting.name
                facts[name] = f"{facts[name]}, {value}" if name in facts else value
        return facts

    def _machine_facts(self) -> _Facts | None:
        if not self.report:
            return None
        machine = self.report.machine
        cards = ", ".join(card.name_with_driver for card in machine.cards)
        return {"cpu": machine.cpu, "cores": str(machine.cores), "cards": cards or "none"}


def compare(name_a: str, name_b: str) -> BuildComparison:
    """Return what differs between two sides, each of which is a stored build or a benchmark's result."""
    side_a = _find_side(name_a)
    side_b = _find_side(name_b)

    differing_facts: list[DifferingFact] = []
    unknown_sections: list[FactSection] = []
    sections_a = side_a.gather_facts()
    sections_b = side_b.gather_facts()
    for section, facts_a in sections_a.items():
        facts_b = sections_b[section]
        if facts_a is None or facts_b is None:
            unknown_sections.append(section)
        else:
            differing_facts += _find_differing_facts(section, facts_a, facts_b)

    same_machine = None
    if "machine" not in unknown_sections:
        same_machine = all(fact.section != "machine" for fact in differing_facts)

    speeds_a = side_a.gather_speeds()
    speeds_b = side_b.gather_speeds()
    return BuildComparison(
        changes=tuple(differing_facts),
        unknown=tuple(unknown_sections),
        files=_find_differing_files(side_a.built, side_b.built),
        same_machine=same_machine,
        speeds=tuple(_compare_speeds(speeds_a[key], speeds_b[key]) for key in speeds_a if key in speeds_b),
    )


def _find_side(name: str) -> _ComparedSide:
    """Return the side that a benchmark's id or file, a recipe's name, or the start of a build's key names."""
    newest_first = sorted(build_store.list_builds(), key=lambda built: -built.stored_time)
    report = _find_report(name)
    if report:
        first_arms = {group.profile: group.arms[0] for group in report.groups}
        build_keys = {arm.key for arm in first_arms.values()}
        measured_build = next((built for built in newest_first if built.key in build_keys), None)
        return _ComparedSide(measured_build, report, first_arms)

    built = _find_build(name, newest_first)
    benchmark = benchmark_store.find_last_benchmark(key=built.key)
    if not benchmark:
        return _ComparedSide(built, None, {})
    # Going backwards lets the first arm of a profile overwrite its later arms.
    arms_by_profile = {}
    for group in reversed(benchmark.report.groups):
        for arm in reversed(group.arms):
            if arm.key == built.key:
                arms_by_profile[group.profile] = arm
    return _ComparedSide(built, benchmark.report, arms_by_profile)


def _find_report(name: str) -> BenchReport | None:
    """Return the stored benchmark with this id, or else the result in the file of this name, if either exists."""
    for benchmark in benchmark_store.list_benchmarks():
        if benchmark.id == name:
            return benchmark.report
    if os.path.isfile(name):
        return benchmark_store.read_report(Path(name))
    return None


def _find_build(name: str, newest_first: list[StoredBuild]) -> StoredBuild:
    """Return the build whose key starts with `name`, or else the newest whole build of the recipe `name`."""
    if len(name) >= _SHORTEST_KEY_PREFIX:
        matches = [built for built in newest_first if built.key.startswith(name)]
        if len(matches) > 1:
            raise UsageError(
                f"The keys of {len(matches)} builds start with {name}.",
                "Give more of the key.",
                id="build-key-ambiguous",
            )
        if matches:
            return matches[0]
    for built in newest_first:
        label = build_labels.read_label(built)
        if label and label.is_whole and label.recipe == name:
            return built
    raise UsageError(
        f"'{name}' is no stored build and no benchmark.",
        "Give a key or a recipe from `buildtool list`, or a .json file from `buildtool bench --save`.",
        id="build-or-benchmark-not-found",
    )


def _find_differing_facts(section: FactSection, facts_a: _Facts, facts_b: _Facts) -> Iterator[DifferingFact]:
    for name in {**facts_a, **facts_b}:
        if facts_a.get(name) != facts_b.get(name):
            yield DifferingFact(section=section, name=name, a=facts_a.get(name), b=facts_b.get(name))


def _find_differing_files(built_a: StoredBuild | None, built_b: StoredBuild | None) -> tuple[str, ...] | None:
    """Return the source files that differ, or None unless both builds and their trees are stored."""
    if built_a and built_b:
        with suppress(GitFailure):
            return tuple(GitStore().changed_paths(built_a.record.tree, built_b.record.tree))
    return None


def _compare_speeds(speed_a: FreshSpeed, speed_b: FreshSpeed) -> ComparedSpeed:
    decode_change = speed_b.decode_tps / speed_a.decode_tps - 1
    prefill_change = None
    if speed_a.prefill_tps and speed_b.prefill_tps:
        prefill_change = speed_b.prefill_tps / speed_a.prefill_tps - 1
    return ComparedSpeed(a=speed_a, b=speed_b, decode=decode_change, prefill=prefill_change)
