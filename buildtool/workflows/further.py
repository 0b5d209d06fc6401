"""Further cases, picked by what the series changed: other models, the API, and the tree's own tests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from buildtool import events
from buildtool.builder.products import Built
from buildtool.changes.affected import AffectedParts
from buildtool.models import files, types
from buildtool.server import launch, needs
from buildtool.server.profile import Profile
from buildtool.server.target import SERVER
from buildtool.targets.changes import find_changes
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.verify import check, history, hostchecks, treetools
from buildtool.verify.budget import Budget
from buildtool.verify.check import Check, Ran
from buildtool.verify.pair import BuildPair
from buildtool.verify.treetools import Unavailable
from buildtool.workflows import treetests

_SHARE = 4  # the models get a quarter of the budget, and the tree's tests a quarter of what is left
_MOST_TYPES = 4  # an edit to a table names them all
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
_DEVICES, _SPLIT_MODES = "GGML_CUDA_DEVICES", ("layer", "tensor")
_HOST_TOKENS = 8  # in the basic case of a host check, whose scenarios do the work


def cases(
    inputs: Inputs, pair: BuildPair, so_far: Sequence[Ran], budget: Budget, *, reuse: bool, find_culprit: bool
) -> list[Ran]:
    """Run the further cases until one fails. They need both arms' sources, and a recipe that asks for the same bits."""
    settings, project, ran = inputs.recipe.verify, inputs.origin, list(so_far)
    built, reference = pair.candidate.built, pair.reference.built
    if not (isinstance(project, Project) and built and reference) or built.files == reference.files:
        return ran
    if settings.quick or settings.require != "bitwise" or not inputs.is_whole_recipe or not _all_passed(ran):
        return ran
    further = _Further(
        project, built, reference, [each.check.profile for each in ran], find_changes(project, pair)
    )
    until = budget.share(_SHARE)
    first = ran[0].check
    for added in further.checks(first, until):
        begun = check.basics(pair, [added], inputs.timeout, reuse=reuse)
        ran += check.scenarios(pair, begun, until, inputs.timeout)
        if not _all_passed(ran):
            return ran
    tests = treetests.TreeTests(project, built, reference, len(pair.fixes), find_culprit)
    suites = list(tests.suites(further.changes, inputs.timeout))
    if ran[0].is_stored:
        listed = {entry.name for entry in ran[0].evidence.results[0].cases}
        if all(suite.name in listed for suite in suites):
            return ran
        ran[:1] = check.basics(pair, [first], inputs.timeout, reuse=False)  # it was stored under --profile
    until = budget.share(_SHARE)
    for done, suite in enumerate(suites):
        if _all_passed(ran):
            ran[0] = tests.added_to(ran[0], suite, until.share(len(suites) - done))
            history.remember(pair.candidate, first.profile, ran[0].evidence, is_whole=False)
    return ran


def _all_passed(ran: Sequence[Ran]) -> bool:
    return all(each.passed for each in ran)


@dataclass(frozen=True)
class _Further:
    project: Project
    built: Built
    reference: Built
    served: Sequence[Profile]
    changes: AffectedParts

    def checks(self, first: Check, until: Budget) -> Iterator[Check]:
        """The basic case of each further profile, and then the host checks, all in the first check's variants."""
        settings = first.settings.model_copy(update={"prompts": (), "long_prompt": None})
        basic_only = settings.model_copy(update={"quick": True})
        for profile in self._profiles(until):
            yield replace(first, profile=profile, settings=basic_only, optional=True)
        if not self.changes.shared_host_code:
            return
        brief = settings.model_copy(update={"tokens": _HOST_TOKENS})
        for profile, host in self._host_profiles(until):
            yield replace(first, profile=profile, settings=brief, optional=True, own_scenarios=host.scenarios)

    def _host_profiles(self, until: Budget) -> Iterator[tuple[Profile, hostchecks.HostCheck]]:
        """Each host check whose flags the reference knows."""
        known = launch.known_flags(self.reference.bin_dir / SERVER)
        served = hostchecks.chat_template(self.project.git, self.reference.record.tree, self.served)
        for host in hostchecks.CHECKS:
            if unknown := [flag for flag in host.flags if flag not in known]:
                events.note(f"Profile {host.name} is not run, since the reference has no {unknown[0]}.")
                continue
            if not until.left():
                events.note(f"Profile {host.name} is not run, since the budget ran out.")
                continue
            args = tuple(host.args.split())
            template = hostchecks.template_file(host.template.encode()) if host.template else served
            if template:
                args += ("--chat-template-file", str(template))
            draft = _fixture(host.draft) if host.draft else None
            yield _on_cpu(Profile(host.name, _fixture(host.target), draft, args)), host

    def _profiles(self, until: Budget) -> Iterator[Profile]:
        """A profile for each changed architecture, tensor type and split that the recipe's own don't have."""
        headers = [model.header for profile in self.served for model in profile.models]
        architectures = {header.architecture for header in headers}
        if self.changes.multi_token_prediction:
            architectures -= {"qwen35", "qwen35moe"}  # a profile that has the block may not draft with it
        used = {types.name_of(tensor.type_id) for header in headers for tensor in header.tensors}
        on_gpu = {name: cuda for name, cuda in self.changes.tensor_types.items() if name not in used}
        changed = self.changes.architectures
        for name in [*(name for name in changed if name not in architectures), *list(on_gpu)[:_MOST_TYPES]]:
            try:
                if not until.left():
                    raise Unavailable("the budget ran out")
                yield from (
                    self._of_type(name, on_gpu[name]) if name in on_gpu else self._of_architecture(name)
                )
            except Unavailable as reason:
                events.note(f"No model of {name} is run, since {reason}.")
        if self.built.arch.sms and self.changes.several_gpus:
            yield from self._on_virtual_devices(until)

    def _on_virtual_devices(self, until: Budget) -> Iterator[Profile]:
        """The first profile, split in each way over two devices that share one card."""
        if not self.project.git.grep(self.reference.record.tree, _DEVICES, "ggml/src/ggml-cuda"):
            events.note(f"No split over several GPUs is run, since the tree has no {_DEVICES}.")
            return
        first = self.served[0]
        for mode in _SPLIT_MODES:
            if not until.left():
                events.note(f"No split by {mode} is run, since the budget ran out.")
                continue
            args, env = (*first.args, "--split-mode", mode), first.env | {_DEVICES: "2"}
            yield replace(first, name=f"changed-split-{mode}", args=args, env=env)

    def _of_architecture(self, name: str) -> Iterator[Profile]:
        """These run on the CPU, since their code is host code, and a cut build lacks their kernels."""
        if name in _FIXTURES:
            target, draft, speculation = _FIXTURES[name]
            args = (*_ARGS, *_DRAFTING, speculation) if speculation else _ARGS
            yield _on_cpu(
                Profile(f"changed-{name}", _fixture(target), _fixture(draft) if draft else None, args)
            )
            return
        models = treetools.tiny_models(self.project.git, self.reference, name)
        if not models:
            raise Unavailable("test-llama-archs writes none")
        for path in models:
            yield _on_cpu(Profile(f"changed-{path.stem}", files.named(str(path)), None, _ARGS))

    def _of_type(self, name: str, on_gpu: bool) -> Iterator[Profile]:
        profile = Profile(f"changed-{name.lower()}", _fixture(f"draft-{name}"), None, _ARGS)
        if not on_gpu:
            yield _on_cpu(profile)
            return
        profile = replace(profile, args=(*_ARGS, "-ngl", "99", "-fa", "on"))
        if (cut := self.built.record.kernels) and cut.selection.lacks(needs.of(profile)):
            raise Unavailable("this build leaves out kernels that it would call")
        yield profile


def _fixture(name: str) -> files.ModelFile:
    return files.named(f"fixture:{name}")


def _on_cpu(profile: Profile) -> Profile:
    return replace(profile, args=(*profile.args, "--device", "none"), cpu_only=True)
