"""The profiles that a series' changes add to its plan: models that use the changed code, and the host checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from buildtool import events
from buildtool.builder.products import Built
from buildtool.changes.affected import AffectedParts
from buildtool.models import files
from buildtool.server import launch, needs
from buildtool.server.profile import Profile
from buildtool.server.target import SERVER
from buildtool.source.gitstore import GitStore
from buildtool.verify import hostchecks, treetools
from buildtool.verify.plan.profile_check import ProfileCheck
from buildtool.verify.treetools import Unavailable

_ARGS = ("-c", "1024", "-ub", "32")
_DRAFTING = ("--spec-draft-n-max", "4", "--spec-draft-p-min", "0", "--spec-type")
# The architectures that we have fixtures of: the target, its draft, and the kind of speculation.
_FIXTURES = {
    "llama": ("biased-q8_0", None, None),
    "qwen3": ("dense", None, None),
    "qwen3moe": ("moe", None, None),
    "qwen35": ("hybrid", None, "draft-mtp"),
    "qwen35moe": ("hybrid_moe", None, "draft-mtp"),
    "dflash": ("dense", "dflash2", "draft-dflash"),
}
_WITH_MTP_BLOCK = {"qwen35", "qwen35moe"}
_DEVICES = "GGML_CUDA_DEVICES"
_SPLIT_MODES = ("layer", "tensor")
_HOST_TOKENS = 8  # in the basic case of a host check, whose scenarios do the work


@dataclass
class AddedChecks:
    """Makes the added profiles of one build, with their models. All take the first own check's variants."""

    git: GitStore
    candidate: Built
    reference: Built
    changes: AffectedParts
    own_checks: Sequence[ProfileCheck]
    left_out: list[str] = field(default_factory=list)  # what could not be added, each in a few words

    def make(self) -> list[ProfileCheck]:
        checks = [*self._of_architectures(), *self._of_tensor_types()]
        if self.own_checks[0].settings.quick:
            return checks
        if self.candidate.arch.sms and self.changes.several_gpus:
            checks += self._on_virtual_devices()
        if self.changes.shared_host_code:
            checks += self._host_checks()
        return checks

    def _leave_out(self, what: str, reason: object) -> None:
        events.note(f"{what[0].upper()}{what[1:]} is not run, since {reason}.")
        self.left_out.append(what)

    def _basic_case_of(self, profile: Profile, why: str) -> ProfileCheck:
        first = self.own_checks[0]
        settings = first.settings.model_copy(update={"prompts": (), "long_prompt": None, "quick": True})
        return ProfileCheck.of_profile(profile, settings, why, is_added=True, switches=first.switches)

    def _of_architectures(self) -> Iterator[ProfileCheck]:
        """Yield a check of each changed architecture that the recipe's own profiles lack."""
        served = {name for check in self.own_checks for name in check.outline.architectures}
        if self.changes.multi_token_prediction:
            served -= _WITH_MTP_BLOCK  # a profile that has the block may not draft with it
        for name in self.changes.architectures:
            if name in served:
                continue
            try:
                profiles = self._profiles_of_architecture(name)
            except Unavailable as reason:
                self._leave_out(f"a model of {name}", reason)
                continue
            for profile in profiles:
                # Its code is host code, and a cut build lacks its kernels.
                yield self._basic_case_of(_on_cpu(profile), f"The series changes the architecture {name}.")

    def _profiles_of_architecture(self, name: str) -> list[Profile]:
        if name in _FIXTURES:
            target, draft, speculation = _FIXTURES[name]
            args = (*_ARGS, *_DRAFTING, speculation) if speculation else _ARGS
            return [Profile(f"changed-{name}", _fixture(target), _fixture(draft) if draft else None, args)]
        models = treetools.tiny_models(self.git, self.reference, name)
        if not models:
            raise Unavailable("test-llama-archs writes none")
        # Each machine writes these models anew, so they go by their names, as fixtures do.
        return [
            Profile(
                f"changed-{path.stem}",
                replace(files.named(str(path)), place=f"fixture:{path.stem}"),
                None,
                _ARGS,
            )
            for path in models
        ]

    def _of_tensor_types(self) -> Iterator[ProfileCheck]:
        """Yield a check of each changed tensor type that the recipe's own profiles lack."""
        served = {name for check in self.own_checks for name in check.outline.tensor_types}
        for name, on_gpu in self.changes.tensor_types.items():
            if name in served:
                continue
            profile = Profile(f"changed-{name.lower()}", _fixture(f"draft-{name}"), None, _ARGS)
            why = f"The series changes the kernels of {name}."
            if not on_gpu:
                yield self._basic_case_of(_on_cpu(profile), why)
                continue
            profile = replace(profile, args=(*_ARGS, "-ngl", "99", "-fa", "on"))
            cut = self.candidate.record.kernels
            if cut and cut.selection.lacks(needs.of(profile)):
                self._leave_out(f"a model of {name}", "this build leaves out kernels that it would call")
            else:
                yield self._basic_case_of(profile, why)

    def _on_virtual_devices(self) -> Iterator[ProfileCheck]:
        """Yield the first profile, split in each way over two devices that share one card."""
        if not self.git.grep(self.reference.record.tree, _DEVICES, "ggml/src/ggml-cuda"):
            self._leave_out("a split over several GPUs", f"the tree has no {_DEVICES}")
            return
        first = self.own_checks[0].profile
        for mode in _SPLIT_MODES:
            args = (*first.args, "--split-mode", mode)
            profile = replace(first, name=f"changed-split-{mode}", args=args, env=first.env | {_DEVICES: "2"})
            yield self._basic_case_of(profile, "The series changes code for several GPUs.")

    def _host_checks(self) -> Iterator[ProfileCheck]:
        """Yield each host check whose flags the reference knows."""
        first = self.own_checks[0]
        settings = first.settings.model_copy(
            update={"prompts": (), "long_prompt": None, "tokens": _HOST_TOKENS}
        )
        known_flags = launch.known_flags(self.reference.bin_dir / SERVER)
        served = [check.profile for check in self.own_checks]
        served_template = hostchecks.chat_template(self.git, self.reference.record.tree, served)
        for host in hostchecks.CHECKS:
            if unknown := [flag for flag in host.flags if flag not in known_flags]:
                events.note(f"Profile {host.name} is not run, since the reference has no {unknown[0]}.")
                self.left_out.append("host profiles whose flags the reference lacks")
                continue
            args = tuple(host.args.split())
            template = hostchecks.template_file(host.template.encode()) if host.template else served_template
            if template:
                args += ("--chat-template-file", str(template))
            draft = _fixture(host.draft) if host.draft else None
            yield ProfileCheck.of_profile(
                _on_cpu(Profile(host.name, _fixture(host.target), draft, args)),
                settings,
                "The series changes host code that every model shares.",
                is_added=True,
                switches=first.switches,
                own_scenarios=host.scenarios,
            )


def _fixture(name: str) -> files.ModelFile:
    return files.named(f"fixture:{name}")


def _on_cpu(profile: Profile) -> Profile:
    return replace(profile, args=(*profile.args, "--device", "none"), cpu_only=True)
