"""Finding what is certain to go wrong with a profile, before anything is built or loaded."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from buildtool import events
from buildtool.models import draft_compatibility, gguf_header, roles, tree_support
from buildtool.models.findings import ModelFinding
from buildtool.models.gguf_header import GgufHeader
from buildtool.models.model_loading_code import ADAPTERS_FILE, ModelLoadingCode
from buildtool.recipe import serverflags
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import environment, settings_check, tree_flags
from buildtool.server.profile import ServerProfile
from buildtool.source.gitstore import GitStore
from buildtool.verify.result_types import SmokeResult


def find_unusable_profiles(
    profiles: Sequence[ServerProfile], source: tuple[GitStore, str] | None
) -> tuple[SmokeResult, ...]:
    """Return a failed smoke result for each profile that can't work, and warn of lesser problems.

    The `source` is a git store and the tree in it that must support the models.
    """
    ignored_variables = environment.list_ignored_variables()
    if ignored_variables:
        names = ", ".join(ignored_variables)
        events.warn(f"Servers don't see {names} from the shell; a profile's env sets them.")

    loading_code = ModelLoadingCode(*source) if source else None
    known_flags = tree_flags.read_tree_flags(*source) if source else None
    failed_results = []
    for profile in profiles:
        profile_findings = inspect_profile(profile, loading_code)
        profile_findings += tree_flags.check_flags(profile.name, profile.flags, known_flags)
        for finding in profile_findings:
            if finding.level == "warning":
                events.warn(finding.message)
        errors = [finding for finding in profile_findings if finding.level == "error"]
        if errors:
            failed_results.append(SmokeResult.from_error(None, profile.name, errors[0].as_error()))
    return tuple(failed_results)


def inspect_profile(profile: ServerProfile, loading_code: ModelLoadingCode | None) -> list[ModelFinding]:
    """Return the findings about a profile that its flags and its models' headers give.

    With `loading_code`, the findings also say whether that source tree can load the models.
    """
    flags = profile.flags
    metadata_overrides: list[str] = []
    for value in flags.values("--override-kv"):
        metadata_overrides += serverflags.split_csv(value)
    target = profile.target.header.with_overrides(metadata_overrides)
    draft = profile.draft.header.with_overrides(metadata_overrides) if profile.draft else None

    all_findings = draft_compatibility.check_speculation(
        target, draft, flags.speculation_types, loading_code
    ) + tree_support.check_loadable(target, loading_code)
    if draft:
        all_findings += tree_support.check_loadable(draft, loading_code)
        all_findings += _check_draft_length(flags, draft)

    if profile.projector:
        all_findings += roles.check_as_projector(profile.projector.header)
    if roles.is_encoder(target) and profile.generates and not profile.is_router:
        message = f"{target.path.name} is an encoder: llama-server can't generate with it."
        hint = "Add --embeddings to the profile's args, or --rerank for a reranker."
        all_findings.append(ModelFinding("error", message, hint, id="encoder-without-embeddings"))

    flag_findings = list(settings_check.check_settings(profile.checked_flags))
    all_findings += flag_findings
    are_flags_usable = all(finding.level != "error" for finding in flag_findings)
    if loading_code and ADAPTERS_FILE in loading_code.files and are_flags_usable:
        all_findings += _check_adapters_and_projector(flags, target)
    return all_findings


def _check_draft_length(flags: ServerFlags, draft: GgufHeader) -> Iterator[ModelFinding]:
    """Yield a warning if the flags ask for longer drafts than the draft model can make."""
    length = flags.value("--spec-draft-n-max") or ""
    longest_draft = draft_compatibility.max_draft_length(draft)
    if longest_draft is not None and length.isdecimal() and int(length) > longest_draft:
        reason = f"since the block size is {draft.architecture_number('block_size')}"
        yield ModelFinding("warning", f"The draft length {length} is clamped to {longest_draft}, {reason}.")


def _check_adapters_and_projector(flags: ServerFlags, target: GgufHeader) -> Iterator[ModelFinding]:
    """Yield the findings about the LoRA adapters and the multimodal projector that the flags name."""
    adapter_flags = ServerFlags(tuple(flags.settings_of("--lora", "--lora-scaled")))
    for adapter in adapter_flags.named_paths:
        yield from roles.check_as_adapter(gguf_header.read_header(adapter.path), target)
    projector = flags.value("--mmproj")
    if projector and not flags.settings_of("--no-mmproj", "--mmproj-url"):
        yield from roles.check_as_projector(gguf_header.read_header(Path(projector)))
