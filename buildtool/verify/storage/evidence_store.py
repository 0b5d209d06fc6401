"""The evidence store records what this machine has seen of each build. No other module writes evidence.

Each file of `Evidence` is in the state folder, under the build's fingerprint. A difference therefore follows
the build's bytes into an archive or an install. Losing the file of a difference would let a build that differs
be published, so each such file has a spare copy, and either file restores the other.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from buildtool import events
from buildtool.recipe.schema import Requirement
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.state import store
from buildtool.verify import judge
from buildtool.verify.judge import KnownDifference
from buildtool.verify.result_types import BASIC, CaseOutcome, CaseResult
from buildtool.verify.storage import outcome_store
from buildtool.verify.storage.evidence import CheckConditions, Evidence, ProfileFacts, RecordedSettings
from buildtool.verify.storage.evidence_assembly import ProfileEvidence

# The file of a profile that passed has the first prefix if its whole plan was run, and the second prefix
# if a deadline stopped that plan.
_FINISHED_PREFIX = "pass"
_UNFINISHED_PREFIX = "unfinished"
_DIFFERENCE_PREFIX = "difference-"
_SPARE_SUFFIX = ".spare"
# Release 0.1.0 marked a race with an empty file that has the profile's name and this suffix.
_RACE_MARK_SUFFIX = ".race"


class _StoredEvidence(Evidence):
    """Evidence as a file holds it. The file of a difference adds what it takes to run the case again."""

    # The paths of the target and of the draft.
    model_paths: tuple[Path, ...] = ()
    cpu_only: bool = False


@dataclass(frozen=True)
class StoredDifference:
    """A stored case in which a build differed from a reference or from itself."""

    path: Path
    result: CaseResult
    # This is None if the file doesn't say what was run.
    evidence: Evidence | None = None
    model_paths: tuple[Path, ...] = ()
    cpu_only: bool = False

    def describe(self) -> str:
        """Return the words that complete a sentence such as "a check saw this build …"."""
        what = "disagree with itself" if self.result.is_race else "differ from its reference"
        where = f"on profile {self.result.profile} {self.result.variant_name}".strip()
        if self.evidence is not None:
            return f"{what} {where}, with {self.evidence.profile.target.name}"
        if self.path.suffix == _RACE_MARK_SUFFIX:
            return f"{what} {where}"
        return "fail, and its record is damaged"

    def applies_to_reference(self, reference: ServerBuild) -> bool:
        """Return whether this is a race, or a difference from the very files that this reference has."""
        if self.result.is_race:
            return True
        reference_files = reference.files or {}
        return set(reference_files.values()).issuperset(_reference_hashes(self.result))

    def as_known_difference(self) -> KnownDifference:
        """Return the difference in the form that the judge takes."""
        return KnownDifference(self.result, self.describe(), str(self.path.with_suffix(".*")))


def load_finished_evidence(build: ServerBuild) -> list[Evidence]:
    """Return the evidence of each profile that passed in a plan that was run to its end."""
    passes = _stored_passes(build)
    return [evidence for path, evidence in passes if not path.name.startswith(_UNFINISHED_PREFIX)]


def load_unfinished_evidence(build: ServerBuild) -> list[Evidence]:
    """Return the evidence of plans that a deadline stopped, as far as they had come."""
    passes = _stored_passes(build)
    return [evidence for path, evidence in passes if path.name.startswith(_UNFINISHED_PREFIX)]


def record_passes(build: ServerBuild, entries: Sequence[ProfileEvidence], *, is_finished: bool) -> None:
    """Store the evidence of a run in which no case failed."""
    for entry in entries:
        evidence = entry.evidence
        # A binary that equals itself shows nothing.
        if evidence.reference.kind == "binary" and evidence.results[0].verdict == "skipped":
            continue
        unfinished_path = _make_folder(build) / f"{_UNFINISHED_PREFIX}-{evidence.digest()}.json"
        if not is_finished:
            store.write_json(unfinished_path, evidence.to_json())
            continue

        # The name digests the plan, since a run of one profile must not replace that profile's part in
        # a run of the whole recipe.
        planned_ids = evidence.plan.planned if evidence.plan else None
        name = store.digest_json([evidence.digest(), planned_ids])[:24]
        store.write_json(_make_folder(build) / f"{_FINISHED_PREFIX}-{name}.json", evidence.to_json())
        unfinished_path.unlink(missing_ok=True)


def revoke_passes(build: ServerBuild) -> None:
    """Delete a build's passes and stored outcomes. After any failure none counts, whatever its settings were."""
    for path, _ in _stored_passes(build):
        path.unlink(missing_ok=True)
    outcome_store.delete_outcomes(build)


def record_differences(build: ServerBuild, entries: Sequence[ProfileEvidence]) -> None:
    """Store each difference and race, and each crash in a scenario that the reference ran."""
    for entry in entries:
        for result in entry.evidence.results:
            if result.verdict == "differs":
                _write_difference(build, entry.profile, entry.evidence, result)
            for case in result.cases:
                if case.outcome == "crashed" and case.name != BASIC:
                    _write_difference(
                        build, entry.profile, entry.evidence, _crash_as_difference(result, case)
                    )


def load_differences(build: ServerBuild) -> list[StoredDifference]:
    """Return every stored difference of a build. A damaged record that can't be restored counts as a difference."""
    _restore_differences(store.home() / "evidence" / build.fingerprint)
    stored_differences = []
    for path, evidence in _evidence_files(build):
        if path.name.startswith((_FINISHED_PREFIX, _UNFINISHED_PREFIX)):
            continue
        if evidence is None:
            stored_differences.append(StoredDifference(path, _result_of_unreadable_file(build, path)))
            continue
        for result in evidence.results:
            if result.verdict == "differs":
                difference = StoredDifference(path, result, evidence, evidence.model_paths, evidence.cpu_only)
                stored_differences.append(difference)
    return stored_differences


def known_differences(
    build: ServerBuild, results: Sequence[CaseResult], require: Requirement
) -> list[StoredDifference]:
    """Return the stored differences that count against a build together with these results.

    Races always count, and so do differences from a reference that the results used. With no results, every
    difference counts. A difference from some other reference is no fault, and only draws a warning.
    """
    used_references = [_reference_hashes(result) for result in results]
    counted_differences = []
    for difference in load_differences(build):
        result = difference.result
        if result.is_race or not results or _reference_hashes(result) in used_references:
            counted_differences.append(difference)
        elif not judge.accepts_result(result, require):
            events.warn(f"This build was seen to differ from another reference, on profile {result.profile}.")
    return counted_differences


def clear_differences(build: ServerBuild, fresh_evidence: Sequence[Evidence], *, whole_recipe: bool) -> None:
    """Delete each stored difference whose very case has now run with equal outputs.

    Where the file doesn't say which case differed, a passing run of the whole recipe stands in for that case.
    """
    equal_results = _equal_results_by_case(fresh_evidence)

    def is_cleared(difference: StoredDifference) -> bool:
        if difference.evidence is None:
            has_all_passed = all(_has_passed(evidence) for evidence in fresh_evidence)
            return whole_recipe and bool(equal_results) and has_all_passed
        case_key = _case_key(difference.evidence, difference.result)
        if case_key not in equal_results:
            return False
        evidence, result = equal_results[case_key]
        return _went_as_far(evidence, result, difference.evidence, difference.result)

    # A file can hold several differences, and it stays unless all of them are cleared.
    stored_differences = load_differences(build)
    all_paths = {difference.path for difference in stored_differences}
    paths_to_keep = {difference.path for difference in stored_differences if not is_cleared(difference)}
    for path in all_paths - paths_to_keep:
        _spare_path(path).unlink(missing_ok=True)
        path.unlink(missing_ok=True)


def merge_evidence(
    evidence: Sequence[Evidence], stored_differences: Sequence[StoredDifference]
) -> tuple[Evidence, ...]:
    """Return the evidence, followed by the evidence of each difference that was seen under other conditions."""
    present_conditions = {entry.digest() for entry in evidence}
    merged = list(evidence)
    for difference in stored_differences:
        if difference.evidence and difference.evidence.digest() not in present_conditions:
            merged.append(difference.evidence)
    return tuple(merged)


def basic_case_digest(profile: ProfileFacts, settings: RecordedSettings) -> str:
    """Return a digest of what a profile's basic case runs, whatever the profile and its models are called."""
    model_hashes = [model.sha256 for model in profile.models]
    request_sizes = [settings.tokens, settings.long_prompt]
    server_flags = profile.flags
    # Release 0.1.0 listed key files too, so only the files that the flags still name count.
    flags_text = " ".join((*server_flags.args, *server_flags.env.values()))
    files = [(name, sha256) for name, sha256 in profile.files if name in flags_text]
    return store.digest_json([model_hashes, server_flags.args, files, server_flags.env, request_sizes])


def _crash_as_difference(result: CaseResult, crashed_case: CaseOutcome) -> CaseResult:
    """Return a result that differs in the scenario in which the candidate's server crashed."""
    reason = f"its server failed in the scenario '{crashed_case.name}'"
    case = crashed_case.replace(rows_compared=1, reason=reason)
    return result.replace(verdict="differs", reason=reason, passed=False, cases=(case,))


def _write_difference(
    build: ServerBuild, profile: ServerProfile, evidence: Evidence, result: CaseResult
) -> None:
    """Write the file of a difference, and its spare."""
    # Each way in which a case differed has its own file, so that a milder difference can't replace a graver.
    differing_cases = [(case.name, case.depth) for case in result.cases if case.verdict == "differs"]
    name = store.digest_json([_case_key(evidence, result), result.kind, result.reason, differing_cases])[:24]
    model_paths = tuple(model.header.path for model in profile.models)
    stored_evidence = evidence.replace(
        results=(result,), plan=None, completed=(), model_paths=model_paths, cpu_only=profile.cpu_only
    )
    path = _make_folder(build) / f"{_DIFFERENCE_PREFIX}{name}.json"
    store.write_json(path, stored_evidence.to_json())
    store.write_json(_spare_path(path), stored_evidence.to_json())


def _equal_results_by_case(entries: Sequence[Evidence]) -> dict[str, tuple[Evidence, CaseResult]]:
    """Return each result that is equal bit for bit, with its evidence, by the keys of the cases that it clears."""
    equal_results = {}
    for evidence in entries:
        for result in evidence.results:
            if result.verdict != "differs" and judge.accepts_result(result, "bitwise"):
                equal_results[_case_key(evidence, result)] = (evidence, result)
                equal_results[_case_key(evidence, result, as_race=True)] = (evidence, result)
    return equal_results


def _went_as_far(
    evidence: Evidence, result: CaseResult, earlier_evidence: Evidence, earlier_result: CaseResult
) -> bool:
    """Return whether a result has run each scenario in which an earlier result differed, at least as deep."""
    cases_to_repeat = [
        case for case in earlier_result.cases if case.verdict == "differs" and case.name != BASIC
    ]
    has_earlier_prompts = set(earlier_evidence.settings.prompt_digests) <= set(
        evidence.settings.prompt_digests
    )
    if cases_to_repeat and not has_earlier_prompts:
        return False
    extent_by_name = {case.name: _extent(case) for case in result.cases if case.rows_compared}
    return all(extent_by_name.get(case.name, 0) >= _extent(case) for case in cases_to_repeat)


def _extent(case: CaseOutcome) -> int:
    """Return how far a case went. Operator tests have no depth, so their rows count, with one row for each test."""
    if case.depth:
        return case.depth
    return case.rows_compared


def _make_folder(build: ServerBuild) -> Path:
    """Return the folder of a build's evidence, after creating it if it is missing."""
    return store.make_folder("evidence", build.fingerprint)


def _spare_path(path: Path) -> Path:
    return path.with_suffix(_SPARE_SUFFIX)


def _restore_differences(folder: Path) -> None:
    """Restore each difference's file from its spare, or the spare from the file, if one of the two is lost."""
    paths = {path.with_suffix(".json") for path in folder.glob(f"{_DIFFERENCE_PREFIX}*")}
    for path in paths:
        original = _read_evidence(path)
        spare = _read_evidence(_spare_path(path))
        if original is None and spare is not None:
            events.note(f"{path} is damaged or missing, so it is restored from its spare.")
            store.write_json(path, spare.to_json())
        elif original is not None and spare is None:
            store.write_json(_spare_path(path), original.to_json())
        elif original is None:
            # Both copies are lost. An unreadable file still counts as a difference, so it must exist.
            path.touch()


def _evidence_files(build: ServerBuild) -> Iterator[tuple[Path, _StoredEvidence | None]]:
    """Yield each file of a build's evidence, except the spares, with its content or None if it is unreadable."""
    # Release 0.1.0 filed evidence under the build's key.
    for folder_name in (build.fingerprint, build.key):
        if not folder_name:
            continue
        for path in sorted((store.home() / "evidence" / folder_name).glob("[!.]*")):
            if path.suffix != _SPARE_SUFFIX:
                yield path, _read_evidence(path)


def _read_evidence(path: Path) -> _StoredEvidence | None:
    """Return the evidence in a file, whatever its format number, or None if the file is missing or damaged."""
    try:
        return _StoredEvidence.model_validate(store.read_json(path))
    except ValidationError:
        return None


def _stored_passes(build: ServerBuild) -> Iterator[tuple[Path, Evidence]]:
    """Yield the file and the evidence of each profile on which a build passed."""
    for path, evidence in _evidence_files(build):
        if evidence and _has_passed(evidence) and not path.name.startswith(_DIFFERENCE_PREFIX):
            yield path, evidence


def _has_passed(evidence: Evidence) -> bool:
    """Return whether one profile passed. Proofs are left to the judge, since another profile may show them."""
    if evidence.smoke.status != "passed" or not evidence.results:
        return False
    return all(judge.accepts_result(result, evidence.settings.require) for result in evidence.results)


def _reference_hashes(result: CaseResult) -> list[str]:
    """Return the hashes of the reference's own files, without the CUDA libraries."""
    if result.loaded is None:
        return []
    return result.loaded.own_hashes("reference")


def _case_key(conditions: CheckConditions, result: CaseResult, *, as_race: bool = False) -> str:
    """Return a digest of what was run, on which hardware, and against which reference.

    The key of a race leaves the reference out. With `as_race`, any result gets that key.
    """
    requests = basic_case_digest(conditions.profile, conditions.settings)
    machine = conditions.machine
    hardware = [machine.cpu, [card.name for card in machine.cards], machine.visible]
    reference_hashes = None if as_race or result.is_race else _reference_hashes(result)
    return store.digest_json([requests, result.variant, hardware, reference_hashes])[:24]


def _result_of_unreadable_file(build: ServerBuild, path: Path) -> CaseResult:
    """Return the result that stands for the mark of a race, or for a file that is damaged."""
    if path.suffix == _RACE_MARK_SUFFIX:
        profile_name = path.stem
        reason = "it was seen to disagree with itself"
    else:
        profile_name = "(unknown)"
        reason = "the record of a check is damaged"
    return CaseResult(
        arch=build.arch,
        profile=profile_name,
        variant={},
        verdict="differs",
        reason=reason,
        steady=False,
        tokens_equal=None,
        rows_compared=0,
    )
