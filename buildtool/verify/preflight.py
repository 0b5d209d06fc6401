"""Finding what is certain to go wrong with a profile, before anything is built or loaded."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from buildtool import events
from buildtool.models import fit, header, roles, support
from buildtool.models.findings import Finding
from buildtool.models.header import Header
from buildtool.models.tree import ADAPTERS, Tree
from buildtool.recipe import serverflags
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import environment, usable
from buildtool.server.profile import Profile
from buildtool.source.gitstore import GitStore
from buildtool.verify.results import SmokeResult


def failures(profiles: Sequence[Profile], source: tuple[GitStore, str] | None) -> tuple[SmokeResult, ...]:
    """Return a failed smoke result for each profile that can't work, and warn of lesser problems.

    The `source` is a git store and the tree in it that must support the models.
    """
    ignored_variables = environment.ignored()
    if ignored_variables:
        names = ", ".join(ignored_variables)
        events.warn(f"Servers don't see {names} from the shell; a profile's env sets them.")

    tree = Tree(*source) if source else None
    failed_results = []
    for profile in profiles:
        profile_findings = findings(profile, tree)
        for finding in profile_findings:
            if finding.level == "warning":
                events.warn(finding.message)
        errors = [finding for finding in profile_findings if finding.level == "error"]
        if errors:
            failed_results.append(SmokeResult.of_error(None, profile.name, errors[0].as_error()))
    return tuple(failed_results)


def findings(profile: Profile, tree: Tree | None) -> list[Finding]:
    """Return what can be said about a profile from its files' headers and, if there is one, the source tree."""
    flags = profile.flags
    metadata_overrides: list[str] = []
    for value in flags.values("--override-kv"):
        metadata_overrides += serverflags.fields(value)
    target = profile.target.header.overridden(metadata_overrides)
    draft = profile.draft.header.overridden(metadata_overrides) if profile.draft else None

    all_findings = fit.check(target, draft, flags.speculation, tree) + support.check(target, tree)
    if draft:
        all_findings += support.check(draft, tree)
        all_findings += _check_draft_length(flags, draft)

    flag_findings = list(usable.findings(profile.checked_flags))
    all_findings += flag_findings
    are_flags_usable = all(finding.level != "error" for finding in flag_findings)
    if tree and ADAPTERS in tree.files and are_flags_usable:
        all_findings += _check_adapters_and_projector(flags, target)
    return all_findings


def _check_draft_length(flags: ServerFlags, draft: Header) -> Iterator[Finding]:
    """Yield a warning if the flags ask for longer drafts than the draft model can make."""
    length = flags.value("--spec-draft-n-max") or ""
    longest_draft = fit.longest_draft(draft)
    if longest_draft is not None and length.isdecimal() and int(length) > longest_draft:
        reason = f"since the block size is {draft.number('block_size')}"
        yield Finding("warning", f"The draft length {length} is clamped to {longest_draft}, {reason}.")


def _check_adapters_and_projector(flags: ServerFlags, target: Header) -> Iterator[Finding]:
    """Yield the findings about the LoRA adapters and the multimodal projector that the flags name."""
    adapter_flags = ServerFlags(tuple(flags.of("--lora", "--lora-scaled")))
    for adapter in adapter_flags.paths:
        yield from roles.as_adapter(header.read(adapter.path), target)
    projector = flags.value("--mmproj")
    if projector and not flags.of("--no-mmproj", "--mmproj-url"):
        yield from roles.as_projector(header.read(Path(projector)))
