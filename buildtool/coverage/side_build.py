"""The side build that can show a series' changes running, and the counters to look at for each change."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from buildtool import events, seals, store
from buildtool.changes import cubins, series, uncompiled
from buildtool.changes.change_set import (
    Change,
    ChangeSet,
    CoveragePlan,
    Need,
    PatchChanges,
    Place,
    Probe,
    Site,
    Witness,
)
from buildtool.changes.series import SeriesBuilds
from buildtool.changes.survey import Survey
from buildtool.changes.units import CompileFailure, Compiler
from buildtool.coverage import counters
from buildtool.coverage.counters import Lines

WHOLE = "all changes"  # stands for the patches of a binary from elsewhere


def for_series(builds: SeriesBuilds) -> CoveragePlan:
    """Return the coverage plan of a series. It is made once, and kept in the folder of the patched build."""
    folder = builds.folder / store.digest([series.code_version(Path(__file__).parent), builds.key()])[:16]
    with store.lock(f"reach-{builds.patched.key}", "the side build"):
        stored = series.load(CoveragePlan, folder / "plan.json")
        if stored and seals.is_intact(folder) and _is_usable(stored):
            return stored
        with store.scratch("side-build") as work:
            entry = work / "entry"
            entry.mkdir()
            plan = _make_plan(builds, entry, folder)
            if not any(change.unknown for change in plan.changes):  # else the next run tries again
                (entry / "plan.json").write_bytes(TypeAdapter(CoveragePlan).dump_json(plan))
                seals.move_in(entry, folder)
    return plan


def for_binaries(reference: Sequence[Path], candidate: Sequence[Path]) -> CoveragePlan:
    """Return the plan of a binary from elsewhere, given the program and the libraries of each side."""
    if set(map(store.sha256, reference)) == set(map(store.sha256, candidate)):
        return CoveragePlan((Change(WHOLE),))
    with store.scratch("cubins") as work:
        old, new = cubins.extract(reference, work / "old"), cubins.extract(candidate, work / "new")
        by_arch = cubins.changed_by_arch(cubins.read(old), cubins.read(new, unless_in=old))
    kernels = cubins.with_arches(cubins.named(set[str]().union(*by_arch.values())), by_arch)
    sms = tuple({cubins.arch_of(path) for path in new.values()})
    return CoveragePlan((Change(WHOLE, kernels=kernels, unknown="it was built elsewhere"),), sms=sms)


def _is_usable(plan: CoveragePlan) -> bool:
    if plan.side_build is None or plan.gcov is None:
        return True
    return (
        plan.gcov.exists() and plan.side_build.is_dir() and all(map(Path.exists, plan.side_build.iterdir()))
    )


def _make_plan(builds: SeriesBuilds, entry: Path, folder: Path) -> CoveragePlan:
    """Make the side build in `entry`, and return the plan that holds once that is moved to `folder`."""
    change_set = builds.change_set()
    branches = uncompiled.changed_branches(builds.git, builds.patched.inputs(), builds.stages)
    if not branches and not any(patch.units for patch in change_set.patches):
        changes = [Change(patch.patch, uncompiled=patch.uncompiled) for patch in change_set.patches]
        return CoveragePlan(tuple(changes))
    gcov = counters.find_gcov(builds.stages[-1].toolchain.host.cxx.path)
    with builds.survey() as survey:
        change_set = _without_moved_units(survey, change_set)
        lines, unknown = _side_build(survey, change_set, gcov, entry)
        left_out = uncompiled.left_out(survey, branches)
        changes = []
        for index, patch in enumerate(change_set.patches):
            files = {*patch.uncompiled, *(branch.file for branch in left_out if branch.patch == index)}
            change = _change(survey, index, patch, lines, unknown)
            changes.append(replace(change, uncompiled=tuple(sorted(files))))
    plan = CoveragePlan(tuple(changes), sms=builds.patched.record.sms)
    return replace(plan, side_build=folder / "bin", gcov=gcov) if lines else plan


def _without_moved_units(survey: Survey, change_set: ChangeSet) -> ChangeSet:
    """Leave out the units whose statements were rewritten and still compile to the same instructions."""
    doubtful = {
        unit.output for patch in change_set.patches for unit in patch.units if unit.may_have_only_moved
    }
    moved = {output for output in doubtful if survey.has_only_moved(survey.unit(output))}
    patches = [
        replace(patch, units=tuple(unit for unit in patch.units if unit.output not in moved))
        for patch in change_set.patches
    ]
    return ChangeSet(tuple(patches))


def _side_build(
    survey: Survey, change_set: ChangeSet, gcov: Path | None, folder: Path
) -> tuple[Lines, str | None]:
    """Make the side build in `folder`. Return the lines that have counters, or none and the reason."""
    changed = [unit for patch in change_set.patches for unit in patch.units]
    counted = {survey.unit(unit.output) for unit in changed if any(site.probes for site in unit.sites)}
    if not counted:
        return {}, None
    if gcov is None:
        return {}, "the compiler has no gcov (gcc 9 or newer has)"
    compiler = Compiler(survey.workspace, survey.workspace.root)
    try:
        counters.build(compiler, survey.new.built, counted, survey.new.commands.links, folder, survey.jobs)
        with store.scratch("counts") as empty:
            return counters.read(gcov, folder, empty), None
    except CompileFailure as failure:
        events.warn(failure.message)
        return {}, "the side build that counts lines failed"


def _change(survey: Survey, index: int, patch: PatchChanges, lines: Lines, unknown: str | None) -> Change:
    """Give the changes of the patch at `index` their counters."""
    sites = patch.sites
    if not any(site.probes for site in sites):
        unknown = None
    places = _places(sites, lines, keep_probed=bool(unknown))
    if not unknown and not patch.kernels and not any(place.witnesses for place in places):
        places = _uncountable(survey, index, patch)
    return Change(patch.patch, tuple(places), patch.kernels, unknown)


def _places(sites: Iterable[Site], lines: Lines, *, keep_probed: bool) -> list[Place]:
    """Turn sites into places, leaving out those that the compiler made no code for."""
    numbers = defaultdict(list)
    for file, number in sorted(lines):
        numbers[file].append(number)
    # What a declaration is used for differs from unit to unit, and any of those uses counts.
    uses: dict[tuple[str, int], set[Witness]] = defaultdict(set)
    places = set()
    for site in sites:
        witnesses = {witness for probe in site.probes for witness in _witnesses(probe, numbers)}
        if not (witnesses or site.required or (keep_probed and site.probes)):
            continue
        if site.function is None:
            uses[site.file, site.line] |= witnesses
        else:
            places.add(Place(site.file, site.line, site.function, frozenset(witnesses)))
    places |= {Place(file, line, None, frozenset(found)) for (file, line), found in uses.items()}
    return sorted(places, key=lambda place: (place.file, place.line))


def _witnesses(probe: Probe, numbers: Mapping[str, list[int]]) -> list[Witness]:
    counted = numbers.get(probe.file, [])
    if probe.line and probe.line in counted and probe.need is not Need.BRANCHES:
        return [Witness(probe.file, (probe.line,), probe.need)]
    first, last = probe.statement
    others = tuple(number for number in counted if first <= number <= last)
    if probe.need is Need.LINE:
        return [Witness(probe.file, (number,), probe.need) for number in others]
    return [Witness(probe.file, others, probe.need)] if others else []


def _uncountable(survey: Survey, index: int, patch: PatchChanges) -> list[Place]:
    """The places of a patch that no run can show; none if the compiler confirms that it changes nothing."""
    for unit in patch.units:
        sites = sorted((site.file, site.line, site.function or "") for site in unit.sites if not site.device)
        if sites and not survey.leaves_code_alone(index, survey.unit(unit.output)):
            return [Place(file, line, function or None) for file, line, function in dict.fromkeys(sites)]
    return []
