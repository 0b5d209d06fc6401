"""`bisect`: the first upstream commit at which a profile fails a case, changes its bits or slows down."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from buildtool import events
from buildtool.bench.report import Settings
from buildtool.document import Document
from buildtool.errors import BuildError, InconclusiveError, PatchError, SmokeError
from buildtool.recipe.arch import Arch
from buildtool.server.target import Target
from buildtool.source import bisection, fetch, upstream
from buildtool.source.bisection import Mark
from buildtool.source.merge import MergeError
from buildtool.targets import moved, planning, resolve
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.verify import smoke
from buildtool.verify.classify import classify
from buildtool.verify.execute import execute
from buildtool.verify.pair import BuildPair
from buildtool.verify.plan.verify_plan import VerifyPlan
from buildtool.verify.regressions import first_regression
from buildtool.verify.runners.protocol import RunSetup
from buildtool.workflows import slowdown
from buildtool.workflows.slowdown import Slowdown, Yardstick

_UNTESTABLE = (BuildError, MergeError, PatchError, SmokeError)


@dataclass(frozen=True)
class Question:
    good: str | None  # None for the recipe's pin
    bad: str
    load_only: bool = False
    slower: Settings | None = None  # how to measure, if speed is asked about
    with_patches: bool = False


@dataclass(frozen=True)
class Tested:
    commit: str
    mark: Mark
    reason: str


class Bisection(Document):
    first_bad: str | None
    candidates: tuple[str, ...]
    tested: tuple[Tested, ...]
    subject: str | None = None
    reason: str | None = None
    slowdown: Slowdown | None = None


def bisect(project: Project, inputs: Inputs, question: Question) -> Bisection:
    resolve.require_server(project)
    target_of = cache(partial(_target, project, resolve.only_arch(project), question.with_patches))
    good, bad = _ends(project, question)
    _require_smoke(target_of(good), inputs)
    if question.slower:
        found = slowdown.find(target_of(good), target_of(bad), inputs.profiles, question.slower)
        if isinstance(found, str):
            raise _not_bad(Tested(bad, "skip", found), "Raise --rounds or --tokens, or choose another --bad.")
        end = Tested(bad, "bad", slowdown.describe(found.figure, found.profile, found.total))
        result = _search(project, good, end, partial(_test, target_of, found.mark))
        parent = project.git.text("rev-parse", f"{result.first_bad}^")
        return _confirmed(result, found, target_of, parent)
    examine: Callable[[Target], tuple[Mark, str]] = partial(_loads, inputs=inputs)
    if not question.load_only:
        plan = planning.plan_between_commits(inputs, target_of(good))
        examine = _Comparison(plan, target_of(good), inputs.timeout).examine
    test = partial(_test, target_of, examine)
    end = test(bad)
    if end.mark != "bad":
        raise _not_bad(end, "Choose another --bad, or use --load-only.")
    return _search(project, good, end, test)


def _test(
    target_of: Callable[[str], Target], examine: Callable[[Target], tuple[Mark, str]], commit: str
) -> Tested:
    try:
        mark, reason = examine(target_of(commit))
    except _UNTESTABLE as error:
        mark, reason = "skip", error.message
    events.note(f"{commit[:9]}: {mark}; {reason}")
    return Tested(commit, mark, reason)


def _search(project: Project, good: str, bad: Tested, test: Callable[[str], Tested]) -> Bisection:
    """Return the first bad commit, or raise if skipped ones hide it."""
    tested = {bad.commit: bad}

    def mark(commit: str) -> Mark:
        tested[commit] = test(commit)
        return tested[commit].mark

    candidates = bisection.first_bad(project.git, good, bad.commit, mark)
    result = Bisection(first_bad=None, candidates=tuple(candidates), tested=tuple(tested.values()))
    if len(candidates) > 1:
        raise InconclusiveError(
            f"The first bad commit is one of {', '.join(each[:9] for each in candidates)}; all but one were skipped.",
            "Read those commits: they don't build, or can't be compared. With --slower, try more --rounds.",
            data=result.to_json(),
        )
    (first,) = candidates
    subject = project.git.text("log", "-1", "--format=%s", first)
    return result.replace(first_bad=first, subject=subject, reason=tested[first].reason)


def _ends(project: Project, question: Question) -> tuple[str, str]:
    """Return the good commit and the bad one, with the history between them fetched."""
    git, source = project.git, project.recipe.source
    if question.with_patches:
        upstream.require_repo(source)

    def commit_of(name: str) -> str:
        return fetch.resolve(git, fetch.pin_named(git, source.repo, name), None, source.mirrors, fresh=True)

    good = commit_of(question.good) if question.good else project.base.commit
    bad = commit_of(question.bad)
    if question.with_patches and source.pr and not question.good:  # start where the pull request forked
        good = next(iter(upstream.main_line(git, source, good, bad)), good)
    bisection.prepare(git, good, bad, upstream.repos(source))
    return good, bad


def _target(project: Project, arch: Arch, with_patches: bool, commit: str) -> Target:
    if not with_patches:
        return resolve.resolve(project.build_commit(commit, arch))
    source = upstream.at(upstream.exact(project.recipe.source, project.base), commit)
    try:
        return resolve.resolve(moved.move(project, source).project.build(arch))
    except PatchError as error:
        hint = "Choose a commit that the series moves to; `buildtool follow` finds the newest."
        raise PatchError(f"On {commit[:9]}, {error.message}", hint) from error


def _not_bad(bad: Tested, hint: str) -> InconclusiveError:
    data = Bisection(first_bad=None, candidates=(), tested=(bad,)).to_json()
    return InconclusiveError(f"{bad.commit[:9]} is not known to be bad: {bad.reason}", hint, data=data)


def _confirmed(
    result: Bisection, yardstick: Yardstick, target_of: Callable[[str], Target], parent: str
) -> Bisection:
    """Name a commit only if it is surely slower than its parent: one wrong mark would mislead the search."""
    commit = str(result.first_bad)
    try:
        step = yardstick.step(target_of(parent), target_of(commit))
    except _UNTESTABLE as error:
        events.warn(error.message)
        step = None
    measured = Slowdown(
        profile=yardstick.profile.name, figure=yardstick.figure, total=yardstick.total, step=step
    )
    said = f"Against the commit before it, {slowdown.describe(yardstick.figure, yardstick.profile, step)}"
    result = result.replace(
        slowdown=measured, reason=f"{said}; the whole range has {yardstick.total.delta:+.1%}."
    )
    if not slowdown.is_slower(step):
        raise InconclusiveError(
            f"Can't tell which commit made it slower. The search ended at {commit[:9]}. {said}.",
            "The loss may be spread over many commits, or the machine is noisy. Raise --rounds or --tokens.",
            data=result.replace(first_bad=None, subject=None).to_json(),
        )
    return result


def _require_smoke(target: Target, inputs: Inputs) -> None:
    if target.obstacle:
        raise target.obstacle
    for profile in inputs.profiles:
        result = smoke.smoke(target, profile, inputs.timeout)
        if result.status != "passed":
            raise result.error()


def _loads(target: Target, inputs: Inputs) -> tuple[Mark, str]:
    """Return a commit's mark by the smoke test alone, and the reason for it."""
    try:
        _require_smoke(target, inputs)
    except SmokeError as error:
        return "bad", error.message
    return "good", "it loads"


@dataclass
class _Comparison:
    """Compares commits with the good one. After the first that is bad, the plan is only the case that failed."""

    plan: VerifyPlan
    good: Target
    timeout: float

    def examine(self, target: Target) -> tuple[Mark, str]:
        """Return a commit's mark, and the reason for it."""
        if target.obstacle:
            return "bad", target.obstacle.message
        execution = execute(self.plan, RunSetup(BuildPair(target, self.good, "binary"), self.timeout))
        for group in execution.failed_groups[:1]:
            outcome = execution.outcome_of(group)
            mark, reason = classify(outcome, "bitwise")
            if mark == "bad":
                self.plan = self.plan.cut_down_to(group)
            return mark, reason if mark == "skip" or outcome.has_crashed else f"its bits differ: {reason}"
        if regression := first_regression(self.plan, lambda: self.good, target, self.timeout):
            self.plan = self.plan.cut_down_to(regression.group)
            return "bad", str(regression)
        return "good", "its bits are equal"
