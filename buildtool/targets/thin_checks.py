"""The checks on thin models. Their files are large, so each is generated only when its first case runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from buildtool.builder.build_store import StoredBuild
from buildtool.builder.kernels.selection import KernelSelection
from buildtool.models import fixtures, ggml_types, model_store
from buildtool.models.fixtures import thin_copy
from buildtool.models.model_loading_code import ModelLoadingCode
from buildtool.models.model_store import ModelFile
from buildtool.server import kernel_needs, launch
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.verify.plan.profile_check import ProfileCheck, ProfileOutline
from buildtool.verify.plan.size_checks import THIN_PROFILES, ThinProfile

_WHY_THIN_MODELS = "The series changes device code, in which some faults show only at a real model's sizes."
_TOKENS_IN_A_REPLY = 16
# These files have tensors for each layer, so they don't fit a thin copy.
_OPTIONS_FOR_ALL_LAYERS = (
    "--lora",
    "--lora-scaled",
    "--control-vector",
    "--control-vector-scaled",
    "--control-vector-layer-range",
)


def find_kernels_of_thin_models(variants: Sequence[Mapping[str, str]]) -> KernelSelection:
    """Return the CUDA kernels that the thin profiles call in any of these variants. No model is generated."""
    needed = KernelSelection()
    for thin_profile in THIN_PROFILES:
        needed |= kernel_needs.find_needed_kernels(_make_profile(thin_profile, _predict_model), variants)
    return needed


def why_cannot_run(
    thin_profile: ThinProfile, candidate: StoredBuild, reference: StoredBuild, loading_code: ModelLoadingCode
) -> str | None:
    """Return why it is certain that a pair can't serve a thin profile, or None. `loading_code` is the reference's."""
    known_flags = launch.read_known_flags(reference.bin_dir / SERVER_PROGRAM)
    for flag in thin_profile.flags:
        if flag not in known_flags:
            return f"the reference has no {flag}"

    profile = _make_profile(thin_profile, _predict_model)
    for model in profile.models:
        if loading_code.architectures and model.header.architecture not in loading_code.architectures:
            return f"the reference doesn't know the architecture {model.header.architecture}"
        for tensor in model.header.tensors:
            if loading_code.types and tensor.type_id not in loading_code.types:
                return f"the reference doesn't know the type {ggml_types.name_of(tensor.type_id)}"

    needed = kernel_needs.find_needed_kernels(profile)
    for build in (candidate, reference):
        if build.record.kernels and build.record.kernels.selection.describe_missing(needed):
            return "a build leaves out kernels that it would call"
    return None


def make_thin_check(thin_profile: ThinProfile, first_check: ProfileCheck) -> ProfileCheck:
    """Return the check of a thin profile, in the variants of the recipe's first check."""
    predicted = _make_profile(thin_profile, _predict_model)
    headers = [model.header for model in predicted.models]
    tensors = [tensor for header in headers for tensor in header.tensors]
    outline = ProfileOutline(
        name=predicted.name,
        flags=predicted.checked_flags,
        has_draft=predicted.draft is not None,
        contents=tuple(model.place for model in predicted.models),
        model_bytes=sum(tensor.room for tensor in tensors),
        architectures=frozenset(header.architecture for header in headers),
        tensor_types=frozenset(ggml_types.name_of(tensor.type_id) for tensor in tensors),
    )
    settings = first_check.settings.model_copy(
        update={"prompts": (), "long_prompt": None, "depth": None, "tokens": _TOKENS_IN_A_REPLY}
    )
    return ProfileCheck(
        outline,
        partial(_make_profile, thin_profile, _obtain_model),
        settings,
        _WHY_THIN_MODELS,
        is_added=True,
        switches=first_check.switches,
        extra_scenarios=thin_profile.extra_scenarios,
        is_thin=True,
    )


def make_stand_ins(checks: Sequence[ProfileCheck]) -> Iterator[ProfileCheck]:
    """Yield a check on thin copies of the models of each own profile for which buildtool turns switches on.

    A copy has the types and the heads of its original, so a cut build has all its kernels.
    """
    for check in checks:
        if check.is_added or not check.switches or check.outline.is_router:
            continue
        target = check.profile.target.header
        layers = max(thin_copy.count_thin_layers(target), _count_layers_read_by_draft(check.profile))
        # A projector fits a thin copy as it is.
        copied_models = [model for model in check.profile.models if model is not check.profile.projector]
        can_copy = all(thin_copy.has_layers(model.header) for model in copied_models)
        if not can_copy or layers >= target.trunk_layers:
            continue

        name = f"{check.outline.name}-thin"
        model_bytes = 0
        for model in copied_models:
            copied_tensors = thin_copy.plan_thin_copy(model.header, layers).tensors
            model_bytes += sum(tensor.original.room for tensor in copied_tensors)
        outline = replace(
            check.outline,
            name=name,
            flags=check.outline.flags.without(*_OPTIONS_FOR_ALL_LAYERS),
            contents=("thin copy", *check.outline.contents),
            model_bytes=model_bytes,
        )
        switch_variants = tuple(
            variant for variant in check.settings.variants if variant.env in check.switches
        )
        yield ProfileCheck(
            outline,
            partial(_copy_profile, check.profile, name, layers),
            check.settings.model_copy(update={"variants": switch_variants}),
            f"It is run if a switch does not fit the card on profile {check.outline.name}.",
            is_added=True,
            switches=check.switches,
            is_thin=True,
            stands_in_for=check,
        )


def _count_layers_read_by_draft(profile: ServerProfile) -> int:
    """Return how many of the target's layers a DFlash draft reads.

    A thin target needs as many, since a draft that reads a layer twice takes another code path.
    """
    target_layers = profile.draft.header.architecture_value("target_layers") if profile.draft else None
    return len(target_layers) if isinstance(target_layers, list) else 0


def _copy_profile(profile: ServerProfile, name: str, layers: int) -> ServerProfile:
    """Return a profile with thin copies of another's models, and generate those."""

    def copy_model(model: ModelFile) -> ModelFile:
        path = thin_copy.obtain_thin_copy(model.header, layers)
        return replace(model_store.obtain_named_model(str(path)), place=f"fixture:{path.stem}")

    flags = profile.flags.without(*_OPTIONS_FOR_ALL_LAYERS)
    draft = copy_model(profile.draft) if profile.draft else None
    return ServerProfile(
        name, copy_model(profile.target), draft, flags.args, flags.env, projector=profile.projector
    )


def _make_profile(thin_profile: ThinProfile, get_model: Callable[[str], ModelFile]) -> ServerProfile:
    target = get_model(thin_profile.target)
    draft = get_model(thin_profile.draft) if thin_profile.draft else None
    return ServerProfile(thin_profile.name, target, draft, thin_profile.args)


def _predict_model(name: str) -> ModelFile:
    """Return a fixture with the header that its file will have. The file need not exist."""
    return ModelFile(fixtures.predict_header(fixtures.parse_fixture(name)), f"fixture:{name}")


def _obtain_model(name: str) -> ModelFile:
    return model_store.obtain_named_model(f"fixture:{name}")
