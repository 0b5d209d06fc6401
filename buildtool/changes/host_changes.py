"""Finds the host code that each patch changes in one unit."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, pairwise

from buildtool.changes import attribution, preprocessed
from buildtool.changes.change_set import ChangedToken, CounterRequirement, LineProbe
from buildtool.changes.compile_commands import CompileUnit
from buildtool.changes.stages import SeriesStages, UnitFinding, UnitTexts

_ALL_LINES = (1, 10**9)


def find_host_changes(stages: SeriesStages, unit: CompileUnit, texts: UnitTexts) -> list[UnitFinding]:
    """Return a finding for each patch that changes a unit's host code, given the texts of its host pass."""
    old_unit = stages.old_units.get(unit.output)
    first_text = texts[0]
    final_text = texts[-1]
    may_have_only_moved = False
    if old_unit is None:
        # The unpatched build did not compile the unit, even if its file was there.
        texts = [None, *texts[1:]]
    elif (
        first_text
        and final_text
        and old_unit.options == unit.options
        and old_unit.generated == unit.generated
    ):
        if first_text.digest == final_text.digest:
            return []
        if old_unit.size == unit.size and not unit.is_cuda:
            first_lines = preprocessed.lines_that_use_their_number(first_text)
            may_have_only_moved = first_lines != preprocessed.lines_that_use_their_number(final_text)

    sites_by_patch = defaultdict(set, stages.sites_by_patch(unit, texts))
    # Settling whether code has only moved takes two compilations. A changed statement almost always gives other
    # machine code, so in that case the question is left for later, and the cases of a plan don't wait for it.
    if may_have_only_moved and not _has_probes(sites_by_patch):
        if stages.has_same_object_code(unit, 0, stages.last_stage):
            return []
        may_have_only_moved = False

    for patch, (before, after) in zip(stages.patches_touching(unit), pairwise(texts), strict=True):
        if not sites_by_patch[patch] and attribution.is_change_unexplained(before, after):
            sites_by_patch[patch].add(ChangedToken(unit.source, 1))
    for patch in stages.configuring_patches:
        sites_by_patch[patch] |= _sites_of_configuration(
            unit, old_unit, has_probes=_has_probes(sites_by_patch)
        )
    return [
        UnitFinding(patch, unit, frozenset(sites), may_have_only_moved=may_have_only_moved)
        for patch, sites in sites_by_patch.items()
        if sites
    ]


def _has_probes(sites_by_patch: Mapping[int, set[ChangedToken]]) -> bool:
    return any(site.probes for site in chain.from_iterable(sites_by_patch.values()))


def _sites_of_configuration(
    unit: CompileUnit, old_unit: CompileUnit | None, *, has_probes: bool
) -> set[ChangedToken]:
    """Return the sites that stand for what a change to the build's configuration did to a whole unit.

    `has_probes` says whether a changed statement of the unit has been found already.
    """
    any_line = LineProbe(unit.source, None, _ALL_LINES, CounterRequirement.LINE)
    covered_by_any_line = ChangedToken(unit.source, 1, probes=frozenset([any_line]))
    if old_unit is None:
        # With no statement of its own changed, the unit was only added to the list of files to compile.
        return set() if has_probes else {covered_by_any_line}
    sites = set()
    if old_unit.options != unit.options:
        sites.add(covered_by_any_line)
    if old_unit.generated != unit.generated:
        sites.add(ChangedToken(unit.source, 1))
    return sites
