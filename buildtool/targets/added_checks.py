"""The profiles that a series' changes add to its plan: models that use the changed code, and the host checks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from buildtool import events
from buildtool.builder.build_store import StoredBuild
from buildtool.changes.affected import AffectedParts
from buildtool.models import model_store
from buildtool.models.model_loading_code import ModelLoadingCode
from buildtool.server import kernel_needs, launch
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.source.gitstore import GitStore
from buildtool.targets import thin_checks
from buildtool.verify.plan import feature_checks, host_checks, size_checks
from buildtool.verify.plan.feature_checks import FeatureCheck
from buildtool.verify.plan.host_checks import HostCheck
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.runners import tree_programs
from buildtool.verify.runners.tree_programs import TreeProgramUnavailable


@dataclass(frozen=True)
class _ArchitectureFixtures:
    """The generated models that exercise one architecture, and the `--spec-type` that they run with."""

    target: str
    draft: str | None = None
    spec_type: str | None = None
    more_args: tuple[str, ...] = ()


_FIXTURES_BY_ARCHITECTURE = {
    "llama": _ArchitectureFixtures("biased-q8_0"),
    "qwen3": _ArchitectureFixtures("dense"),
    "qwen3moe": _ArchitectureFixtures("moe"),
    "qwen35": _ArchitectureFixtures("hybrid", spec_type="draft-mtp"),
    "qwen35moe": _ArchitectureFixtures("hybrid_moe", spec_type="draft-mtp"),
    "bert": _ArchitectureFixtures("encoder", more_args=("--embeddings",)),
    "dflash": _ArchitectureFixtures("dense", draft="dflash2", spec_type="draft-dflash"),
}
_ARCHITECTURES_WITH_MTP_BLOCK = {"qwen35", "qwen35moe"}
_SERVER_ARGS = ("-c", "1024", "-ub", "32")
_DRAFT_ARGS = ("--spec-draft-n-max", "4", "--spec-draft-p-min", "0")
_VIRTUAL_DEVICES_VARIABLE = "GGML_CUDA_DEVICES"
_PRODUCT_OF_EXPERTS = "MUL_MAT_ID"
_LACKS_KERNELS = "this build leaves out kernels that it would call"
_SPLIT_MODES = ("layer", "tensor")
# The basic case of a host check is short, since its scenarios do the work.
_HOST_CHECK_TOKENS = 8


@dataclass
class AddedChecks:
    """Makes the added profiles of one build, with their models.

    Each takes its variants from the first of `own_checks`, the checks of the recipe's own profiles.
    `left_out` collects a few words on each profile that could not be added.
    """

    git: GitStore
    candidate: StoredBuild
    reference: StoredBuild
    changes: AffectedParts
    own_checks: Sequence[ProfileCheck]
    left_out: list[str] = field(default_factory=list)

    def make_checks(self) -> list[ProfileCheck]:
        """Return the added checks. A quick plan gets only those of changed architectures, types and experts."""
        checks = [*self._architecture_checks(), *self._tensor_type_checks()]
        checks += self._expert_checks([*self.own_checks, *checks])
        if self.own_checks[0].settings.quick:
            return checks
        if self.candidate.arch.sms and self.changes.several_gpus:
            checks += self._multi_gpu_checks()
        # These two kinds take the longest, so they begin first and the others run beside them.
        if self.candidate.arch.sms and self.changes.device_code:
            checks += self._thin_checks()
        if self.changes.cache_or_positions:
            why = "The series changes code for the cache, its mask or positions."
            checks += self._host_checks([size_checks.DEEP_HOST_CHECK], why)
        if self.changes.shared_host_code:
            why = "The series changes host code that every model shares."
            checks += self._host_checks(host_checks.HOST_CHECKS, why)
        checks += self._feature_checks()
        return checks

    def _leave_out(self, description: str, reason: object) -> None:
        """Record in `left_out`, which the verdict shows, that a profile is not run."""
        events.detail(f"{description[0].upper()}{description[1:]} is not run, since {reason}.")
        self.left_out.append(description)

    def _basic_check(self, profile: ServerProfile, why: str) -> ProfileCheck:
        """Return a check that runs only the basic case of a profile."""
        first_check = self.own_checks[0]
        settings = first_check.settings.model_copy(update={"prompts": (), "long_prompt": None, "quick": True})
        return ProfileCheck.from_profile(profile, settings, why, is_added=True, switches=first_check.switches)

    def _architecture_checks(self) -> Iterator[ProfileCheck]:
        """Yield a check of each changed architecture that the recipe's own profiles lack."""
        covered = {name for check in self.own_checks for name in check.outline.architectures}
        if self.changes.multi_token_prediction:
            # A profile whose model has the MTP block may not draft with it.
            covered -= _ARCHITECTURES_WITH_MTP_BLOCK
        for architecture in self.changes.architectures:
            if architecture in covered:
                continue
            try:
                profiles = self._profiles_of_architecture(architecture)
            except TreeProgramUnavailable as reason:
                self._leave_out(f"a model of {architecture}", reason)
                continue
            why = f"The series changes the architecture {architecture}."
            for profile in profiles:
                # An architecture's code is host code, and a build with pruned kernels lacks those that it calls.
                yield self._basic_check(_on_cpu(profile), why)

    def _profiles_of_architecture(self, architecture: str) -> list[ServerProfile]:
        """Return a profile of our fixtures, or else one for each tiny model that the tree's own tool writes."""
        if architecture in _FIXTURES_BY_ARCHITECTURE:
            chosen = _FIXTURES_BY_ARCHITECTURE[architecture]
            args = _SERVER_ARGS + chosen.more_args
            if chosen.spec_type:
                args += (*_DRAFT_ARGS, "--spec-type", chosen.spec_type)
            target = _obtain_fixture(chosen.target)
            draft = _obtain_fixture(chosen.draft) if chosen.draft else None
            return [ServerProfile(f"changed-{architecture}", target, draft, args)]

        model_paths = tree_programs.obtain_tiny_models(self.git, self.reference, architecture)
        if not model_paths:
            raise TreeProgramUnavailable("test-llama-archs writes none")
        profiles = []
        for path in model_paths:
            # Each machine writes these models anew, so they are identified by name, as fixtures are.
            model = replace(model_store.obtain_named_model(str(path)), place=f"fixture:{path.stem}")
            profiles.append(ServerProfile(f"changed-{path.stem}", model, None, _SERVER_ARGS))
        return profiles

    def _tensor_type_checks(self) -> Iterator[ProfileCheck]:
        """Yield a check of each changed tensor type that the recipe's own profiles lack."""
        covered = {name for check in self.own_checks for name in check.outline.tensor_types}
        for type_name, is_on_gpu in self.changes.tensor_types.items():
            if type_name in covered:
                continue
            model = _obtain_fixture(f"draft-{type_name}")
            profile = ServerProfile(f"changed-{type_name.lower()}", model, None, _SERVER_ARGS)
            why = f"The series changes the kernels of {type_name}."
            yield from self._kernel_checks(profile, f"a model of {type_name}", why, is_on_gpu=is_on_gpu)

    def _expert_checks(self, other_checks: Sequence[ProfileCheck]) -> Iterator[ProfileCheck]:
        """Yield a check of a model with experts, if their product is changed and no other profile has any."""
        devices = [device for device, names in self.changes.operators.items() if _PRODUCT_OF_EXPERTS in names]
        if not devices or any(check.outline.has_experts for check in other_checks):
            return
        profile = ServerProfile("changed-experts", _obtain_fixture("moe"), None, _SERVER_ARGS)
        why = "The series changes the product of experts."
        yield from self._kernel_checks(profile, "a model with experts", why, is_on_gpu=devices != ["CPU"])

    def _kernel_checks(
        self, profile: ServerProfile, description: str, why: str, *, is_on_gpu: bool
    ) -> Iterator[ProfileCheck]:
        """Yield the basic check of a profile on the device whose kernels are changed, if the build can serve it."""
        if not is_on_gpu:
            yield self._basic_check(_on_cpu(profile), why)
            return
        profile = replace(profile, args=(*profile.args, "-ngl", "99", "-fa", "on"))
        if self._lacks_kernels_of(profile):
            self._leave_out(description, _LACKS_KERNELS)
        else:
            yield self._basic_check(profile, why)

    def _lacks_kernels_of(self, profile: ServerProfile) -> bool:
        """Return whether the candidate is a cut build that leaves out kernels which a profile would call."""
        built_kernels = self.candidate.record.kernels
        if not built_kernels:
            return False
        return bool(built_kernels.selection.describe_missing(kernel_needs.find_needed_kernels(profile)))

    def _multi_gpu_checks(self) -> Iterator[ProfileCheck]:
        """Yield the first profile, split in each way over two virtual devices that share one card."""
        if not self.git.grep(self.reference.record.tree, _VIRTUAL_DEVICES_VARIABLE, "ggml/src/ggml-cuda"):
            self._leave_out("a split over several GPUs", f"the tree has no {_VIRTUAL_DEVICES_VARIABLE}")
            return
        first_profile = self.own_checks[0].profile
        for mode in _SPLIT_MODES:
            profile = replace(
                first_profile,
                name=f"changed-split-{mode}",
                args=(*first_profile.args, "--split-mode", mode),
                env=first_profile.env | {_VIRTUAL_DEVICES_VARIABLE: "2"},
            )
            yield self._basic_check(profile, "The series changes code for several GPUs.")

    def _feature_checks(self) -> Iterator[ProfileCheck]:
        """Yield the profiles with images, adapters, vectors and a router that run the changed host or CUDA code."""
        on_cpu = list(feature_checks.FOR_HOST_CODE) if self.changes.shared_host_code else []
        for architecture in self.changes.architectures:
            on_cpu += [
                check for check in feature_checks.checks_of_architecture(architecture) if check not in on_cpu
            ]
        for feature_check in self._known_to_reference(on_cpu):
            profile = _on_cpu(feature_check.make_profile("host"))
            yield self._check_of_features(feature_check, profile, "host")

        if not (self.candidate.arch.sms and self.changes.device_code):
            return
        for feature_check in self._known_to_reference(feature_checks.FOR_DEVICE_CODE):
            profile = feature_check.make_profile("card")
            profile = replace(profile, args=(*profile.args, "-ngl", "99", "-ngld", "99", "-fa", "on"))
            if self._lacks_kernels_of(profile):
                self._leave_out(f"the profile {profile.name}", _LACKS_KERNELS)
            else:
                yield self._check_of_features(feature_check, profile, "CUDA")

    def _known_to_reference(self, checks: Sequence[FeatureCheck]) -> Iterator[FeatureCheck]:
        """Yield those checks of features whose flags the reference knows, and leave the others out."""
        for check in checks:
            if self._reference_has_flags(f"host-{check.name}", check.flags):
                yield check

    def _reference_has_flags(self, profile_name: str, flags: Iterable[str]) -> bool:
        """Return whether the reference knows all the flags of a host profile. If not, leave the profile out."""
        known_flags = launch.read_known_flags(self.reference.bin_dir / SERVER_PROGRAM)
        unknown_flags = [flag for flag in flags if flag not in known_flags]
        if unknown_flags:
            events.note(f"Profile {profile_name} is not run, since the reference has no {unknown_flags[0]}.")
            self.left_out.append("host profiles whose flags the reference lacks")
        return not unknown_flags

    def _check_of_features(self, check: FeatureCheck, profile: ServerProfile, code: str) -> ProfileCheck:
        """Return the check of a profile that turns features on. `code` names the kind of code that is changed."""
        first_check = self.own_checks[0]
        settings = first_check.settings.model_copy(
            update={"prompts": (), "long_prompt": None, "tokens": _HOST_CHECK_TOKENS}
        )
        why = f"The series changes {code} code, which this feature may use."
        return ProfileCheck.from_profile(
            profile,
            settings,
            why,
            is_added=True,
            switches=first_check.switches,
            own_scenarios=check.scenarios,
        )

    def _thin_checks(self) -> Iterator[ProfileCheck]:
        """Yield a check of each thin profile, unless it is certain that the builds can't serve it."""
        loading_code = ModelLoadingCode(self.git, self.reference.record.tree)
        for thin_profile in size_checks.THIN_PROFILES:
            reason = thin_checks.why_cannot_run(thin_profile, self.candidate, self.reference, loading_code)
            if reason:
                self._leave_out(f"the profile {thin_profile.name}", reason)
            else:
                yield thin_checks.make_thin_check(thin_profile, self.own_checks[0])

    def _host_checks(self, wanted_checks: Iterable[HostCheck], why: str) -> Iterator[ProfileCheck]:
        """Yield each of these host checks whose flags the reference knows."""
        first_check = self.own_checks[0]
        settings = first_check.settings.model_copy(
            update={"prompts": (), "long_prompt": None, "tokens": _HOST_CHECK_TOKENS}
        )
        own_profiles = [check.profile for check in self.own_checks]
        default_template = host_checks.choose_chat_template(
            self.git, self.reference.record.tree, own_profiles
        )
        for host_check in wanted_checks:
            if not self._reference_has_flags(host_check.name, host_check.flags):
                continue

            args = tuple(host_check.args.split())
            template = default_template
            if host_check.template:
                template = host_checks.store_chat_template(host_check.template.encode())
            if template:
                args += ("--chat-template-file", str(template))
            draft = _obtain_fixture(host_check.draft) if host_check.draft else None
            profile = ServerProfile(host_check.name, _obtain_fixture(host_check.target), draft, args)
            yield ProfileCheck.from_profile(
                _on_cpu(profile),
                settings,
                why,
                is_added=True,
                switches=first_check.switches,
                own_scenarios=host_check.scenarios,
            )


def _obtain_fixture(name: str) -> model_store.ModelFile:
    return model_store.obtain_named_model(f"fixture:{name}")


def _on_cpu(profile: ServerProfile) -> ServerProfile:
    return replace(profile, args=(*profile.args, "--device", "none"), cpu_only=True)
