"""Making the plan of a build, once: what each patch changes, and the side build that can show it running."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from buildtool import events, seals, store
from buildtool.builder import builder, ninja
from buildtool.builder.builder import Job
from buildtool.builder.products import Built
from buildtool.changes import attribution, cubins, uncompiled, units
from buildtool.changes.change_set import Change, CoveragePlan, Need, Place, Witness
from buildtool.changes.probes import Probe, Site
from buildtool.changes.survey import Finding, Side, Survey
from buildtool.changes.units import Commands, CompileFailure, Compiler
from buildtool.coverage import counters
from buildtool.coverage.counters import Lines
from buildtool.source.gitstore import GitStore

WHOLE = "all changes"  # stands for the patches of a binary from elsewhere

_T = TypeVar("_T")


def for_series(
    git: GitStore, patches: Sequence[str], stages: Sequence[Job], jobs: int | None
) -> CoveragePlan:
    """Return the plan of a series, given the job before the first patch and the one after each.

    It is made once, and kept in the folder of the last job's build.
    """
    new = builder.build(git, stages[-1], jobs, "Compile")
    trees = [stage.compiled_tree for stage in stages]
    folder = new.folder / "reach" / store.digest([_version(), stages[0].key(), patches, trees])[:16]
    with store.lock(f"reach-{new.key}", "the side build"):
        stored = _load(TypeAdapter(CoveragePlan), folder / "plan.json")
        if stored and seals.is_intact(folder) and _is_usable(stored):
            return stored
        old = builder.build(git, stages[0], jobs, "Compile the unpatched source")
        inputs = new.inputs()
        unread = [
            tuple(uncompiled.unread_files(git, earlier.tree, later.tree, inputs))
            for earlier, later in pairwise(stages)
        ]
        if old.files == new.files:
            return CoveragePlan(
                tuple(Change(patch, uncompiled=unread[at]) for at, patch in enumerate(patches))
            )
        before = Side(old, _commands_of(git, stages[0], old, jobs))
        with builder.compiled(git, stages[-1], jobs) as workspace, store.scratch("reach") as work:
            after = Side(new, units.read(workspace, stages[-1].programs))
            survey = Survey(git, trees, before, after, workspace, work, jobs or ninja.default_jobs())
            with events.step("Find the code that each patch changes"):
                findings = survey.findings()
            entry = work / "entry"
            entry.mkdir()
            gcov = counters.find_gcov(stages[-1].toolchain.host.cxx.path)
            lines, unknown = _side_build(survey, findings, gcov, entry)
            changes = []
            for at, patch in enumerate(patches):
                change = _change(
                    survey, patch, [each for each in findings if each.patch == at], lines, unknown
                )
                places = _in_patched_tree(git, stages[-1], change.places)
                changes.append(replace(change, places=places, uncompiled=unread[at]))
            plan = CoveragePlan(tuple(changes), sms=new.record.sms)
            if lines:
                plan = replace(plan, side_build=folder / "bin", gcov=gcov)
            if not unknown:  # else the next run tries again, in case the cause is gone
                _save(plan, entry, folder)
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


@cache
def _version() -> str:
    """The version of what is stored: the hash of the code that makes it."""
    packages = (Path(units.__file__).parent, Path(__file__).parent)
    sources = sorted(path for package in packages for path in package.glob("*.*"))
    return store.digest([store.sha256(path) for path in sources])[:16]


def _load(adapter: TypeAdapter[_T], path: Path) -> _T | None:
    try:
        return adapter.validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


def _save(plan: CoveragePlan, entry: Path, folder: Path) -> None:
    (entry / "plan.json").write_bytes(TypeAdapter(CoveragePlan).dump_json(plan))
    seals.move_in(entry, folder)


def _is_usable(plan: CoveragePlan) -> bool:
    if plan.side_build is None or plan.gcov is None:
        return True
    return (
        plan.gcov.exists() and plan.side_build.is_dir() and all(map(Path.exists, plan.side_build.iterdir()))
    )


def _commands_of(git: GitStore, job: Job, built: Built, jobs: int | None) -> Commands:
    path = built.folder / "reach" / f"commands-{_version()}.json"
    if commands := _load(TypeAdapter(Commands), path):
        return commands
    with builder.compiled(git, job, jobs) as workspace:
        commands = units.read(workspace, job.programs)
    path.parent.mkdir(exist_ok=True)
    with store.replacing(path) as partial:
        partial.write_bytes(TypeAdapter(Commands).dump_json(commands))
    return commands


def _side_build(
    survey: Survey, findings: Sequence[Finding], gcov: Path | None, folder: Path
) -> tuple[Lines, str | None]:
    """Make the side build in `folder`. Return the lines that have counters, or none and the reason."""
    counted = {finding.unit for finding in findings if any(site.probes for site in finding.sites)}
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


def _change(
    survey: Survey, patch: str, findings: Sequence[Finding], lines: Lines, unknown: str | None
) -> Change:
    """Put together one patch's findings."""
    sites = {site for finding in findings for site in finding.sites}
    kernels = {kernel.symbol: kernel for finding in findings for kernel in finding.kernels}
    if not any(site.probes for site in sites):
        unknown = None
    places = _places(sites, lines, keep_probed=bool(unknown))
    if not unknown and not kernels and not any(place.witnesses for place in places):
        places = _uncountable(survey, findings)
    return Change(patch, tuple(places), tuple(kernels.values()), unknown)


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
    others = tuple(number for number in counted if number in probe.statement)
    if probe.need is Need.LINE:
        return [Witness(probe.file, (number,), probe.need) for number in others]
    return [Witness(probe.file, others, probe.need)] if others else []


def _uncountable(survey: Survey, findings: Sequence[Finding]) -> list[Place]:
    """The places of a patch that no run can show; none if the compiler confirms that it changes nothing."""
    for finding in findings:
        sites = sorted((s.file, s.line, s.function or "") for s in finding.sites if not s.device)
        if sites and not survey.leaves_code_alone(finding.patch, finding.unit):
            return [Place(file, line, function or None) for file, line, function in dict.fromkeys(sites)]
    return []


def _in_patched_tree(git: GitStore, job: Job, places: Sequence[Place]) -> tuple[Place, ...]:
    """Number the lines as in the patched tree, where leaving out kernels has moved them."""
    cut = git.changes(job.tree, job.compiled_tree)
    files = {place.file for place in places if cut.get(place.file) == "M"}
    maps = {file: attribution.line_map(git, file, job.tree, job.compiled_tree) for file in files}
    return tuple(
        replace(place, line=maps.get(place.file, {}).get(place.line, place.line)) for place in places
    )
