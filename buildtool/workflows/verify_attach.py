"""`verify --attach`: verifies an archive that was built elsewhere, and adds the evidence to its manifest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import get_args

from buildtool import events
from buildtool.errors import PublishError, UsageError
from buildtool.recipe.schema import ReachRule, Requirement, Verify
from buildtool.release.archives import release_manifests
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.release.destinations import Destination
from buildtool.release.publishing import build_index, publisher
from buildtool.release.publishing.fetching import UnpackedArchive
from buildtool.release.publishing.publisher import PreparedRelease, PublishedArtifact
from buildtool.state import store
from buildtool.targets import archives
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify.cases import user_prompts
from buildtool.verify.storage import evidence_store
from buildtool.verify.storage.evidence import Evidence, RecordedSettings
from buildtool.workflows.steps.verification import Verification
from buildtool.workflows.verify import verify


@dataclass(frozen=True)
class _WritableArchive:
    """An archive whose published manifest lies in a place that can be written to."""

    unpacked: UnpackedArchive
    release_record: ReleaseManifest
    destination: Destination


def verify_and_attach(
    request: VerifyRequest, show_verification: Callable[[Verification], None], *, find_culprit: bool
) -> tuple[Verification, PublishedArtifact | None]:
    """Verify an archive, and publish its manifest again with the new evidence.

    `show_verification` is called before anything is written. Return the verification, and the updated artifact
    or None if there was nothing to attach.
    """
    # Evidence that could not be written, or that would not count, is refused before anything runs.
    writable = _require_writable_archive(request)
    _require_published_reference(request, writable.release_record)
    _require_published_strictness(request.recipe.verify, writable.release_record)

    published_settings = _restore_published_settings(writable.release_record, request.recipe.verify)
    verification = verify(replace(request, published_settings=published_settings), find_culprit=find_culprit)
    show_verification(verification)
    return verification, _attach_evidence(writable, verification)


def _require_writable_archive(request: VerifyRequest) -> _WritableArchive:
    """Return the request's archive, or raise if it names none or its manifest can't be written."""
    origin = request.origin
    if not (
        isinstance(origin, UnpackedArchive)
        and origin.archive.release_manifest
        and isinstance(origin.archive.source, Destination)
    ):
        raise UsageError(
            "--attach needs an archive with its published manifest beside it, in a place that can be written to.",
            f"Put the archive and its {release_manifests.SUFFIX} file into one folder.",
            id="attach-needs-archive",
        )
    origin.archive.source.require_writable()
    return _WritableArchive(origin, origin.archive.release_manifest, origin.archive.source)


def _require_published_reference(request: VerifyRequest, release_record: ReleaseManifest) -> None:
    """Raise `UsageError` if a reference was published with the archive, and the request uses another."""
    chosen_reference = request.require_reference()
    if release_record.reference and chosen_reference.kind != "published":
        raise UsageError(
            "--attach takes only the reference that was published with the archive.",
            f"Leave out --reference, and keep {release_record.reference.name} beside it.",
            id="attach-other-reference",
        )


def _require_published_strictness(settings: Verify, release_record: ReleaseManifest) -> None:
    """Raise `UsageError` if `settings` would check less than the archive's recipe asks for."""
    published_checks = release_record.settings

    strictest_first = get_args(Requirement)
    published_requirement = published_checks.verify.require
    if strictest_first.index(settings.require) > strictest_first.index(published_requirement):
        raise UsageError(
            f"The archive's recipe requires {published_requirement}, so --attach can't take {settings.require}.",
            "Leave out --require.",
            id="attach-weaker-requirement",
        )

    if not RecordedSettings.from_recipe_section(settings).has_scenarios_of(published_checks.verify):
        raise UsageError(
            "--attach has to run every scenario that the archive was published with.",
            "Leave out --quick and --depth, and give each of its recipe's prompts with --prompt.",
            id="attach-fewer-scenarios",
        )

    weakest_first = get_args(ReachRule)
    published_reach = published_checks.policy.reach
    if weakest_first.index(settings.reach_rule) < weakest_first.index(published_reach):
        raise UsageError(
            f"The archive's recipe asks for reach {published_reach}, so --attach can't take less.",
            "Leave out --reach.",
            id="attach-weaker-reach",
        )


def _restore_published_settings(release_record: ReleaseManifest, settings: Verify) -> Verify:
    """Return the settings that an archive was published with.

    A manifest holds only the digests of its prompts, so their files are found among those of `settings`.
    """
    paths_by_digest = {store.digest_json(user_prompts.read_prompt(path)): path for path in settings.prompts}
    prompt_paths = tuple(paths_by_digest[digest] for digest in release_record.settings.verify.prompt_digests)
    published_settings = release_record.settings.to_recipe(with_profiles=False).verify
    return published_settings.model_copy(update={"prompts": prompt_paths, "require": settings.require})


def _attach_evidence(writable: _WritableArchive, verification: Verification) -> PublishedArtifact | None:
    """Add a pass, and every known difference, to the manifest. Return None if the run showed neither."""
    evidence = verification.evidence
    if archives.needs_reference(writable.unpacked) and any(map(_is_against_itself, evidence)):
        raise PublishError(
            "Nothing is attached: the build was compared with itself.",
            "Give the unpatched build as --reference.",
            id="attach-compared-with-itself",
        )
    if not verification.verdict.passed:
        # Whatever differed in this run is among the known differences.
        evidence = []
    differences = [difference for checked in verification.builds for difference in checked.differences]
    new_evidence = evidence_store.merge_evidence(evidence, differences)
    if not new_evidence:
        return None

    updated_record = writable.release_record.with_evidence(entry.to_publishable() for entry in new_evidence)
    unchecked_profiles = updated_record.results.unchecked
    if unchecked_profiles:
        events.warn(
            f"The archive is not verified until these profiles of its recipe are: {', '.join(unchecked_profiles)}. "
            "Each counts only with the models and flags that it was published with."
        )
    destination = writable.destination
    is_in_index = destination.has(build_index.INDEX_NAME) and destination.has(
        writable.release_record.archive.name
    )
    return publisher.publish_release(destination, PreparedRelease(updated_record, {}), listed=is_in_index)


def _is_against_itself(entry: Evidence) -> bool:
    """Return whether a comparison was skipped because the user's reference has the candidate's own files."""
    was_skipped = any(result.verdict == "skipped" for result in entry.results)
    return entry.reference.kind != "published" and was_skipped
