"""The verdict on a build from everything that is known of it, for the commands that use it and run no check."""

from collections.abc import Sequence
from dataclasses import replace

from buildtool import events, store
from buildtool.release.record import Record
from buildtool.release.terms import Terms
from buildtool.server.target import Target
from buildtool.targets import profiles, resolve
from buildtool.targets.project import Project
from buildtool.targets.resolve import Origin
from buildtool.verify import evidence_store, judge
from buildtool.verify.evidence import Evidence
from buildtool.verify.judge import Policy, Results, Verdict


def standing(origin: Origin, record: Record | None = None) -> Verdict:
    """Judge a build's known differences together with its published evidence, or else with this machine's.

    `record` stands in for the one that the origin has.
    """
    target = resolve.resolve(origin)
    record = record or resolve.record_of(origin)
    if record and _is_as_published(target, record):
        results, policy = record.results, record.settings.policy
    else:
        results, policy = _results_on_this_machine(origin, target)
    known = evidence_store.known_differences(target, results.cases, policy.require)
    return judge.judge(results + Results(known=tuple(difference.as_known() for difference in known)), policy)


def _results_on_this_machine(origin: Origin, target: Target) -> tuple[Results, Policy]:
    """Return the stored evidence as results, with the rules to judge it by.

    Plans that a deadline stopped count only while the finished ones leave a profile unchecked.
    """
    evidence = _counted(target, evidence_store.finished_evidence(target))
    unchecked = _unchecked_profiles(origin, evidence)
    if unchecked or not evidence:
        evidence += _counted(target, evidence_store.unfinished_evidence(target))
    policy = _policy_of(evidence)
    if isinstance(origin, Project):
        asked = origin.recipe.verify
        policy = replace(policy, require=asked.require, reach=asked.reach or policy.reach)
    return Results.of(evidence, unchecked), policy


def _unchecked_profiles(origin: Origin, evidence: Sequence[Evidence]) -> list[str]:
    """Return the profiles of a recipe that lack evidence. A quick plan counts, and the verdict names it."""
    if not isinstance(origin, Project):
        return []
    lightest = origin.recipe.verify.model_copy(update={"quick": True, "prompts": ()})
    terms = Terms.of(*profiles.declared(origin.recipe), lightest)
    return terms.unchecked_profiles([entry.public() for entry in evidence], {})


def _policy_of(evidence: Sequence[Evidence]) -> Policy:
    """Return the rules of the fullest check, so that a build keeps the verdict which that check gave it."""
    if not evidence:
        return Policy()

    def fullness(entry: Evidence) -> tuple[bool, int, bool]:
        is_whole = entry.plan is None or entry.plan.whole_recipe
        return is_whole, len(entry.plan.planned) if entry.plan else 0, entry.settings.reach == "any"

    settings = max(evidence, key=fullness).settings
    return Policy(settings.require, settings.reach)


def _counted(target: Target, evidence: Sequence[Evidence]) -> list[Evidence]:
    """Leave out the equalling of some binary, for a build that differs from its own reference."""
    known = [difference.evidence for difference in evidence_store.differences(target) if difference.evidence]
    if any(entry.reference.kind != "binary" for entry in known):
        return [entry for entry in evidence if entry.reference.kind != "binary"]
    return list(evidence)


def announce(verdict: Verdict) -> Verdict:
    """Warn of a build that is not known to give its reference's bits. Returns the verdict."""
    if verdict.error:
        events.warn(
            f"This build's verdict is: {verdict.status}. {verdict.error.message} {verdict.error.hint}"
        )
    elif verdict.status == "differs":
        events.warn("This build's verdict is: differs. It gives other bits, which its verify.require allows.")
    elif verdict.scope.quick or verdict.scope.cut_by_budget or verdict.scope.left_out:
        events.note(f"This build is verified only in part: {verdict}.")
    return verdict


def _is_as_published(target: Target, record: Record) -> bool:
    for name, sha256 in record.files.items():
        path = target.binary.with_name(name)
        if not path.is_file() or store.sha256(path) != sha256:
            events.warn(f"{path} is not the file that was published, so the evidence doesn't count.")
            return False
    return True
