"""`tune`: build, search a profile's settings, and add the winner to the recipe."""

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from buildtool import events, gpu
from buildtool.bench import arms, progress
from buildtool.bench.arms import Arm, Axis
from buildtool.bench.prompts import Prompt
from buildtool.bench.report import Settings
from buildtool.bench.tuning import space, tuner
from buildtool.bench.tuning.budget import Budget
from buildtool.bench.tuning.report import Report
from buildtool.bench.tuning.trials import Goal, Trials
from buildtool.errors import BuildtoolError, InconclusiveError, SmokeError, UsageError
from buildtool.models import fit, presence
from buildtool.models.files import ModelFile
from buildtool.recipe import newprofile, schema
from buildtool.server import launch
from buildtool.server.profile import Profile
from buildtool.server.target import Target
from buildtool.targets import profiles, resolve
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project


@dataclass(frozen=True)
class Request:
    settings: Settings
    prompt: Prompt
    depth: int | None  # by default, most of a stream's context
    limit_mib: float | None
    budget: float
    sweeps: Sequence[Axis]


def tune(
    inputs: Inputs, request: Request, *, write: bool, fresh: bool
) -> tuple[Report, BuildtoolError | None]:
    """Return the report, and the failure that sets the exit code."""
    inputs = _of_one_profile(inputs)
    if write:
        if inputs.project is None:
            raise UsageError("--write needs a recipe to write to.", "Name a RECIPE.")
        newprofile.require_writable(inputs.project.file)
    if refused := inputs.preflight():
        raise refused[0].error()
    target = resolve.resolve(inputs.origin)
    if target.obstacle:
        raise target.obstacle
    _check_limit(target, request.limit_mib)
    streams = request.settings.streams
    origin = Arm("the profile", target, space.for_streams(inputs.profiles[0], target, streams))
    goal = Goal(request.settings, request.prompt, _depth(origin, request), request.limit_mib)
    searched = space.of(origin, request.sweeps, _drafts(inputs.project, origin.profile), goal.depth * streams)
    # Sweeps and rounds are no part of this, so a wider search takes up the trials of one that was cut short.
    settings = goal.settings.replace(timeout=0, rounds=0).to_json()
    command = "tune", progress.identity(origin), settings, astuple(goal.prompt), goal.depth, goal.limit_mib
    with progress.resuming(command, fresh=fresh) as stored:
        report, winner = tuner.tune(searched, Trials(goal, stored, Budget.of(request.budget)))
        if write and inputs.project and winner and winner.profile != inputs.profiles[0]:
            report = report.replace(written=_write(inputs.project, inputs.profiles[0], winner.profile))
        if report.finished:
            stored.discard()
    return report, _failure(report)


def _of_one_profile(inputs: Inputs) -> Inputs:
    if len(set(inputs.names)) > 1:
        raise UsageError("`tune` takes one profile.", "Give --profile once.")
    if inputs.given or inputs.names:
        return inputs
    return replace(inputs, names=[profiles.default_name(inputs.recipe)])


def _check_limit(target: Target, limit_mib: float | None) -> None:
    if limit_mib is not None and not target.cuda:
        events.warn("This build uses no NVIDIA card, so --vram limits nothing.")
    elif limit_mib is not None and not gpu.usage():
        raise UsageError("No card reports its memory, so --vram can't be held.", "See `buildtool doctor`.")


def _depth(origin: Arm, request: Request) -> int:
    tokens, knows = request.settings.tokens, launch.known_flags(origin.target.binary)
    room = space.room(origin.profile, request.settings.streams)
    if request.depth is None and room is None:
        raise UsageError("Nothing says how large the context is.", "Give --depth.")
    depth = request.depth or max(1, min(int(0.9 * (room or 0)), (room or 0) - tokens))
    sizing = ("-c", "-np", "--kv-unified", "--kv-unified-per-slot")
    is_swept = any(
        arms.sets(each, flag, knows) for axis in request.sweeps for each in axis for flag in sizing
    )
    if room and depth + tokens > room and not is_swept:
        raise UsageError(
            f"A stream has {room:,} tokens of context, and needs {depth:,} and {tokens:,} more.",
            "Lower --depth, or ask for more context with `-- -c N`.",
        )
    return depth


def _drafts(project: Project | None, profile: Profile) -> dict[str, ModelFile]:
    """Return the recipe's models that are on this machine, are no profile's target, and fit this one as drafts."""
    if project is None:
        return {}
    declared = profiles.declared(project.recipe)[0].values()
    targets = {each.target for each in declared} - {each.draft for each in declared}
    found = {}
    for name, model in project.models.items():
        if name in targets or name in ("none", "mtp"):
            continue
        if work := presence.work_left(model):
            events.note(f"{name} has yet to be {work}, so only --sweep draft={name} tries it as a draft.")
            continue
        try:
            draft = project.model(name)
        except SmokeError as error:
            events.note(f"{name} is not tried as a draft: {error.message}")
            continue
        findings = fit.as_made_for(profile.target.header, draft.header, None)
        if draft != profile.target and all(each.level != "error" for each in findings):
            found[name] = draft
    return found


def _write(project: Project, origin: Profile, winner: Profile) -> str:
    added: dict[str, schema.Model] = {}

    def name_of(file: ModelFile) -> str:
        """Return a model's name in the recipe, to which it is added if need be."""
        for name, model in project.recipe.models.items():
            if (
                model.place == file.place
                and not (model.hf and presence.work_left(model))
                and project.model(name) == file
            ):
                return name
        name = re.sub(r"^\W|[^\w.+-]", "_", file.header.path.stem)
        while name in project.recipe.models or name in added:
            name += "+"
        added[name] = schema.Model(path=file.header.path)
        if file.place.startswith("fixture:"):
            added[name] = schema.Model(fixture=file.place.removeprefix("fixture:"))
        return name

    profile = schema.Profile(
        target=name_of(winner.target),
        draft=winner.draft and name_of(winner.draft),
        expect=origin.expect if winner.models == origin.models else schema.Expect(),
    )
    profile = profile.model_copy(update={"args": winner.args, "env": winner.env})
    return newprofile.add(project.file, origin.name, profile, added)


def _failure(report: Report) -> BuildtoolError | None:
    if report.best:
        return None
    if not report.finished:
        return InconclusiveError(
            "The budget ran out before any settings served the request.", "Run the command again to carry on."
        )
    return SmokeError(
        f"No settings serve the request. The last that were tried: {report.trials[-1].reason}",
        "Raise --vram, lower --depth, or let it give up some quality, as with --sweep ctk+ctv=q8_0,q4_0.",
    )
