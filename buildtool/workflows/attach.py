"""`verify --attach`: verifying an archive that was built elsewhere, and adding the evidence to its record."""

from dataclasses import dataclass, replace
from typing import get_args

from buildtool import events, store
from buildtool.errors import PublishError, UsageError
from buildtool.recipe.schema import ReachRule, Requirement, Verify
from buildtool.release import catalog, record
from buildtool.release.catalog import Artifact, Release
from buildtool.release.places import Destination
from buildtool.release.published import Unpacked
from buildtool.release.record import Record
from buildtool.targets import archives
from buildtool.targets.inputs import Inputs
from buildtool.verify import evidence_store, prompts
from buildtool.verify.evidence import Evidence, Settings
from buildtool.workflows.verify import Verification


@dataclass(frozen=True)
class Attachable:
    """An archive whose record can be written to."""

    archive: Unpacked
    record: Record
    place: Destination
    inputs: Inputs  # whose plan has the archive's own cases


def prepare(inputs: Inputs) -> Attachable:
    """Refuse, before anything runs, evidence that could not be written or would not count."""
    archive = inputs.origin
    if not (
        isinstance(archive, Unpacked)
        and archive.found.record
        and isinstance(archive.found.place, Destination)
    ):
        raise UsageError(
            "--attach needs an archive with its published manifest beside it, in a place that can be written to.",
            f"Put the archive and its {record.SUFFIX} file into one folder.",
        )
    archive.found.place.require_writable()
    published, (_, kind) = archive.found.record, inputs.require_reference()
    if published.reference and kind != "published":
        raise UsageError(
            "--attach takes only the reference that was published with the archive.",
            f"Leave out --reference, and keep {published.reference.name} beside it.",
        )
    asked, given = published.settings.verify.require, inputs.recipe.verify.require
    if get_args(Requirement).index(given) > get_args(Requirement).index(asked):  # strictest first
        raise UsageError(
            f"The archive's recipe requires {asked}, so --attach can't take {given}.", "Leave it out."
        )
    if not Settings.of(inputs.recipe.verify).has_scenarios_of(published.settings.verify):
        raise UsageError(
            "--attach takes no lighter scenarios than the archive was published with.",
            "Leave out --quick and --depth, and give each of its recipe's prompts with --prompt.",
        )
    rules = get_args(ReachRule)
    if rules.index(inputs.recipe.verify.reach_rule) < rules.index(published.settings.policy.reach):
        raise UsageError(
            f"The archive's recipe asks for reach {published.settings.policy.reach}, so --attach can't take less.",
            "Leave out --reach.",
        )
    own_settings = _published_settings(published, inputs.recipe.verify)
    return Attachable(
        archive, published, archive.found.place, replace(inputs, published_settings=own_settings)
    )


def _published_settings(published: Record, given: Verify) -> Verify:
    """Return the settings that an archive was published with. Its prompts are among the given ones."""
    terms = published.settings.verify
    files = {store.digest(prompts.read(path)): path for path in given.prompts}
    own_prompts = tuple(files[digest] for digest in terms.prompt_digests)
    settings = published.settings.recipe(with_profiles=False).verify
    return settings.model_copy(update={"prompts": own_prompts, "require": given.require})


def attach(to: Attachable, verification: Verification) -> Artifact | None:
    """Add a pass, and every known difference. A run that showed neither adds nothing."""
    entries = [entry for checked in verification.targets for entry in checked.evidence]
    if archives.needs_reference(to.archive) and any(map(_is_against_itself, entries)):
        raise PublishError(
            "Nothing is attached: the build was compared with itself.",
            "Give the unpatched build as --reference.",
        )
    if not verification.verdict.passed:
        entries = []  # what differed in this run is among the known differences
    known = [difference for checked in verification.targets for difference in checked.known]
    added = evidence_store.merge_evidence(entries, known)
    if not added:
        return None
    updated = to.record.with_evidence(entry.public() for entry in added)
    if lacking := updated.results.unchecked:
        events.warn(
            f"The archive is not verified until these profiles of its recipe are: {', '.join(lacking)}. "
            "Each counts only with the models and flags that it was published with."
        )
    listed = to.place.has(catalog.INDEX) and to.place.has(to.record.archive.name)
    return catalog.publish(to.place, Release(updated, {}), listed=listed)


def _is_against_itself(entry: Evidence) -> bool:
    return entry.reference.kind != "published" and any(
        result.verdict == "skipped" for result in entry.results
    )
