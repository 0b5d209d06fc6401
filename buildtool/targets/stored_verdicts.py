"""Gives the verdict on a build from its stored evidence, for the commands that use a build and run no check."""

from collections.abc import Sequence
from dataclasses import replace

from buildtool import events
from buildtool.release.archives.published_checks import PublishedChecks
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.server import machine_options
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.state import store
from buildtool.targets import profiles, resolve
from buildtool.targets.project import Project
from buildtool.targets.resolve import BuildOrigin
from buildtool.verify import judge
from buildtool.verify.judge import CheckResults, Verdict, VerdictPolicy
from buildtool.verify.storage import evidence_store
from buildtool.verify.storage.evidence import Evidence, ProfileFacts


def stored_verdict(
    origin: BuildOrigin, release_record: ReleaseManifest | None = None, *, served: ServerProfile | None = None
) -> Verdict:
    """Judge a build's known differences together with its published evidence, or else with this machine's.

    If `release_record` is given, it is used instead of the one that was published with the build. With `served`,
    the verdict is a pass only if the build was checked with that profile's models, flags and variables.
    """
    build = resolve.resolve(origin)
    if release_record is None:
        release_record = resolve.published_record(origin)
    if release_record and _has_published_files(build, release_record):
        results = release_record.results
        policy = release_record.settings.policy
    else:
        release_record = None
        results, policy = _results_on_this_machine(origin, build)
    if served:
        results += _results_of_served_profile(build, served, results, release_record)
    differences = evidence_store.known_differences(build, results.cases, policy.require)
    results = results + CheckResults(
        known=tuple(difference.as_known_difference() for difference in differences)
    )
    return judge.judge(results, policy)


def warn_if_unverified(verdict: Verdict) -> None:
    """Warn if a build is not known to give its reference's bits, and note if it was checked only in part."""
    if verdict.error:
        events.warn(
            f"This build's verdict is: {verdict.status}. {verdict.error.message} {verdict.error.hint}"
        )
    elif verdict.status == "differs":
        events.warn("This build's verdict is: differs. It gives other bits, which its verify.require allows.")
    elif verdict.imitations:
        events.warn(f"This build was made with --as-card, for checks alone: {verdict}.")
    elif verdict.scope.quick or verdict.scope.cut_by_budget or verdict.scope.left_out:
        events.note(f"This build is verified only in part: {'; '.join(verdict.scope.describe())}.")


def _results_on_this_machine(origin: BuildOrigin, build: ServerBuild) -> tuple[CheckResults, VerdictPolicy]:
    """Return the stored evidence as results, with the rules to judge it by.

    Plans that a deadline stopped count only while the finished ones leave a profile unchecked.
    """
    evidence = _evidence_that_counts(build, evidence_store.load_finished_evidence(build))
    unchecked_profiles = _unchecked_profiles(origin, evidence)
    if unchecked_profiles or not evidence:
        evidence += _evidence_that_counts(build, evidence_store.load_unfinished_evidence(build))
    policy = _policy_of_fullest_check(evidence)
    if isinstance(origin, Project):
        settings = origin.recipe.verify
        policy = replace(policy, require=settings.require, reach=settings.reach or policy.reach)
    return CheckResults.from_evidence(evidence, unchecked_profiles), policy


def _results_of_served_profile(
    build: ServerBuild, served: ServerProfile, results: CheckResults, release_record: ReleaseManifest | None
) -> CheckResults:
    """Return what a served profile adds to a build's results: its own evidence, or the lack of any."""
    facts = ProfileFacts.from_profile(served)
    if release_record and release_record.settings.has_profile_like(facts, release_record.contents):
        return CheckResults()
    evidence = [
        entry
        for entry in _evidence_that_counts(build, evidence_store.load_finished_evidence(build))
        if _has_same_files(entry.profile, facts)
        and machine_options.compute_the_same(entry.profile.flags, facts.flags)
    ]
    if not evidence:
        return CheckResults(unchecked=(f"{served.name} with these flags and models",))
    # Without a release, the build's results already have all of this machine's evidence.
    own_results = CheckResults.from_evidence(evidence) if release_record else CheckResults()

    # A verdict counts the cases of the build's fullest plan, which may have had other profiles than this one.
    is_only_quick = all(entry.plan and entry.plan.quick for entry in evidence)
    if is_only_quick and not all(plan.quick for plan in results.plans):
        return replace(
            own_results, left_out=(f"the scenarios of {served.name}, which had only a quick plan",)
        )
    return own_results


def _has_same_files(first: ProfileFacts, second: ProfileFacts) -> bool:
    has_same_models = [model.sha256 for model in first.models] == [model.sha256 for model in second.models]
    return has_same_models and dict(first.files) == dict(second.files)


def _unchecked_profiles(origin: BuildOrigin, evidence: Sequence[Evidence]) -> list[str]:
    """Return the profiles of a recipe that lack evidence. A quick plan counts, and the verdict names it."""
    if not isinstance(origin, Project):
        return []
    recipe = origin.recipe
    quick_settings = recipe.verify.model_copy(update={"quick": True, "prompts": ()})
    required = PublishedChecks.from_recipe_sections(
        profiles.declared_profiles(recipe), profiles.declared_models(recipe), quick_settings
    )
    return required.unchecked_profiles([entry.to_publishable() for entry in evidence], {})


def _policy_of_fullest_check(evidence: Sequence[Evidence]) -> VerdictPolicy:
    """Return the rules of the fullest check, so that a build keeps the verdict which that check gave it."""
    if not evidence:
        return VerdictPolicy()

    def fullness(entry: Evidence) -> tuple[bool, int, bool]:
        is_whole_recipe = entry.plan is None or entry.plan.whole_recipe
        case_count = len(entry.plan.planned) if entry.plan else 0
        return is_whole_recipe, case_count, entry.settings.reach == "any"

    settings = max(evidence, key=fullness).settings
    return VerdictPolicy(settings.require, settings.reach)


def _evidence_that_counts(build: ServerBuild, evidence: Sequence[Evidence]) -> list[Evidence]:
    """Return the evidence that may count for a build.

    If the build is known to differ from its own reference, equalling some other binary counts for nothing.
    """
    differs_from_own_reference = any(
        difference.evidence and difference.evidence.reference.kind != "binary"
        for difference in evidence_store.load_differences(build)
    )
    if differs_from_own_reference:
        return [entry for entry in evidence if entry.reference.kind != "binary"]
    return list(evidence)


def _has_published_files(build: ServerBuild, release_record: ReleaseManifest) -> bool:
    """Return whether every file of a build has its published hash. Warn of the first that hasn't."""
    for name, sha256 in release_record.files.items():
        path = build.binary.with_name(name)
        if not path.is_file() or store.cached_sha256(path) != sha256:
            events.warn(f"{path} is not the file that was published, so the evidence doesn't count.")
            return False
    return True
