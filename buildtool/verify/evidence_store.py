"""The one module that writes evidence: what this machine has seen of a build.

Each file of `Evidence` is in the state folder, under the build's fingerprint. A difference therefore follows
the build's bytes into an archive or an install. Losing one would let a build that differs be published, so
each has a spare, and either file restores the other.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from buildtool import events, store
from buildtool.recipe.schema import Requirement
from buildtool.server.profile import Profile
from buildtool.server.target import Target
from buildtool.verify import judge, outcome_store
from buildtool.verify.assemble import ProfileEvidence
from buildtool.verify.evidence import Conditions, Evidence, ProfileFacts, Settings
from buildtool.verify.judge import KnownDifference
from buildtool.verify.results import BASIC, CaseOutcome, CaseResult

_FINISHED = "pass"  # how the file of a profile that passed begins, if its whole plan was run
_UNFINISHED = "unfinished"  # and if a deadline stopped that plan


class _Kept(Evidence):
    model_paths: tuple[Path, ...] = ()  # of the target and the draft, to run a race again
    cpu_only: bool = False  # likewise


@dataclass(frozen=True)
class Difference:
    """A case in which a build differed from a reference or from itself."""

    path: Path
    result: CaseResult
    evidence: Evidence | None = None  # None if the file doesn't say what was run
    model_paths: tuple[Path, ...] = ()
    cpu_only: bool = False

    def describe(self) -> str:
        """The end of a sentence such as "a check saw this build …"."""
        what = "disagree with itself" if self.result.raced else "differ from its reference"
        where = f"on profile {self.result.profile} {self.result.variant_name}".strip()
        if self.evidence is None:
            return f"{what} {where}" if self.path.suffix == ".race" else "fail, and its record is damaged"
        return f"{what} {where}, with {self.evidence.profile.target.name}"

    def counts_beside(self, reference: Target) -> bool:
        """Return whether it is a race, or a difference from these very files of a reference."""
        own_files = set((reference.files or {}).values())
        return self.result.raced or own_files.issuperset(_reference_of(self.result))

    def as_known(self) -> KnownDifference:
        return KnownDifference(self.result, self.describe(), str(self.path.with_suffix(".*")))


def finished_evidence(target: Target) -> list[Evidence]:
    """Return the evidence of each profile that passed in a plan that was run to its end."""
    return [evidence for path, evidence in _passes(target) if not path.name.startswith(_UNFINISHED)]


def unfinished_evidence(target: Target) -> list[Evidence]:
    """Return the evidence of plans that a deadline stopped, as far as they had come."""
    return [evidence for path, evidence in _passes(target) if path.name.startswith(_UNFINISHED)]


def revoke(target: Target) -> None:
    """Delete a build's passes and stored outcomes. After any failure none counts, whatever its settings were."""
    for path, _ in _passes(target):
        path.unlink(missing_ok=True)
    outcome_store.forget(target)


def record_differences(target: Target, shown: Sequence[ProfileEvidence]) -> None:
    """Store each difference and race, and each crash in a scenario that the reference ran."""
    for entry in shown:
        for result in entry.evidence.results:
            if result.verdict == "differs":
                _keep(target, entry.profile, entry.evidence, result)
            for case in result.cases:
                if case.outcome == "crashed" and case.name != BASIC:
                    _keep(target, entry.profile, entry.evidence, _as_difference(result, case))


def record_passes(target: Target, shown: Sequence[ProfileEvidence], *, is_finished: bool) -> None:
    """Store the evidence of a run in which no case failed."""
    for entry in shown:
        evidence = entry.evidence
        if evidence.reference.kind == "binary" and evidence.results[0].verdict == "skipped":
            continue  # a binary that equals itself shows nothing
        unfinished = _folder(target) / f"{_UNFINISHED}-{evidence.digest()}.json"
        if not is_finished:
            store.write_json(unfinished, evidence.to_json())
            continue
        # A run of one profile must not replace that profile's part in a run of the whole recipe.
        scope = store.digest([evidence.digest(), evidence.plan and evidence.plan.planned])[:24]
        store.write_json(_folder(target) / f"{_FINISHED}-{scope}.json", evidence.to_json())
        unfinished.unlink(missing_ok=True)


def _as_difference(result: CaseResult, crash: CaseOutcome) -> CaseResult:
    reason = f"its server failed in the scenario '{crash.name}'"
    listed = crash.replace(rows_compared=1, reason=reason)
    return result.replace(verdict="differs", reason=reason, passed=False, cases=(listed,))


def _keep(target: Target, profile: Profile, evidence: Evidence, result: CaseResult) -> None:
    """Each way in which a case differed has its own file, so that a milder one can't replace a graver."""
    where = [(each.name, each.depth) for each in result.cases if each.verdict == "differs"]
    name = store.digest([_case_id(evidence, result), result.kind, result.reason, where])[:24]
    paths = tuple(model.header.path for model in profile.models)
    kept = evidence.replace(
        results=(result,), plan=None, completed=(), model_paths=paths, cpu_only=profile.cpu_only
    )
    path = _folder(target) / f"difference-{name}.json"
    for each in (path, _spare(path)):
        store.write_json(each, kept.to_json())


def clear_differences(target: Target, fresh: Sequence[Evidence], *, whole_recipe: bool) -> None:
    """Delete each difference whose very case has now run without one.

    Where the file doesn't say which case that was, a run of the whole recipe stands in for it.
    """
    equal: dict[str, tuple[Evidence, CaseResult]] = {}
    for evidence in fresh:
        for result in evidence.results:
            if result.verdict != "differs" and judge.accepts(result, "bitwise"):
                for as_race in (False, True):
                    equal[_case_id(evidence, result, as_race=as_race)] = evidence, result

    def is_cleared(difference: Difference) -> bool:
        if difference.evidence:
            again = equal.get(_case_id(difference.evidence, difference.result))
            return again is not None and _went_as_far(*again, difference.evidence, difference.result)
        return whole_recipe and bool(equal) and all(map(has_passed, fresh))

    known = differences(target)
    for path in {each.path for each in known} - {each.path for each in known if not is_cleared(each)}:
        _spare(path).unlink(missing_ok=True)
        path.unlink(missing_ok=True)


def differences(target: Target) -> list[Difference]:
    _restore_differences(store.home() / "evidence" / target.fingerprint)
    found = []
    for path, evidence in _files(target):
        if path.name.startswith((_FINISHED, _UNFINISHED)):
            continue
        if evidence is None:
            found.append(Difference(path, _unknown_difference(target, path)))
            continue
        for result in evidence.results:
            if result.verdict == "differs":
                found.append(Difference(path, result, evidence, evidence.model_paths, evidence.cpu_only))
    return found


def known_differences(target: Target, cases: Sequence[CaseResult], require: Requirement) -> list[Difference]:
    """The known differences that count beside `cases`: races, and those from a reference that they used.

    A difference from some other reference is no fault, and draws a warning.
    """
    references = [_reference_of(case) for case in cases]
    counted = []
    for each in differences(target):
        if each.result.raced or not cases or _reference_of(each.result) in references:
            counted.append(each)
        elif not judge.accepts(each.result, require):
            events.warn(
                f"This build was seen to differ from another reference, on profile {each.result.profile}."
            )
    return counted


def merge_evidence(evidence: Sequence[Evidence], known: Sequence[Difference]) -> tuple[Evidence, ...]:
    """The evidence, and that of each known difference that was seen under other conditions."""
    present = {entry.digest() for entry in evidence}
    return (*evidence, *(d.evidence for d in known if d.evidence and d.evidence.digest() not in present))


def run_id(profile: ProfileFacts, settings: Settings) -> str:
    """A digest of what a profile's basic case runs, whatever the profile and its files are called."""
    models = [model.sha256 for model in profile.models]
    workload = [settings.tokens, settings.long_prompt]
    given = profile.flags
    values = " ".join((*given.args, *given.env.values()))
    files = [(name, sha256) for name, sha256 in profile.files if name in values]  # 0.1.0 listed key files too
    return store.digest([models, given.args, files, given.env, workload])


def _went_as_far(evidence: Evidence, result: CaseResult, earlier: Evidence, differed: CaseResult) -> bool:
    """Whether a result has run each scenario in which an earlier one differed, at least as deep."""
    due = [each for each in differed.cases if each.verdict == "differs" and each.name != BASIC]
    if due and not set(earlier.settings.prompt_digests) <= set(evidence.settings.prompt_digests):
        return False
    # Operator tests have no depth, and a row for each case.
    ran = {each.name: each.depth or each.rows_compared for each in result.cases if each.rows_compared}
    return all(ran.get(each.name, 0) >= (each.depth or each.rows_compared) for each in due)


def _folder(target: Target) -> Path:
    return store.folder("evidence", target.fingerprint)


def _spare(path: Path) -> Path:
    return path.with_suffix(".spare")


def _restore_differences(folder: Path) -> None:
    for path in {each.with_suffix(".json") for each in folder.glob("difference-*")}:
        first, spare = _read(path), _read(_spare(path))
        if first is None and spare is not None:
            events.note(f"{path} is damaged or missing, so it is restored from its spare.")
            store.write_json(path, spare.to_json())
        elif first is not None and spare is None:
            store.write_json(_spare(path), first.to_json())
        elif first is None:  # both are lost, which counts as a difference
            path.touch()


def _files(target: Target) -> Iterator[tuple[Path, _Kept | None]]:
    """0.1.0 filed evidence under the build's key, and marked a race with an empty PROFILE.race."""
    for name in filter(None, (target.fingerprint, target.key)):
        for path in sorted((store.home() / "evidence" / name).glob("[!.]*")):
            if path.suffix != ".spare":
                yield path, _read(path)


def _read(path: Path) -> _Kept | None:
    try:
        return _Kept.model_validate(store.read_json(path))
    except ValidationError:
        return None


def _passes(target: Target) -> Iterator[tuple[Path, Evidence]]:
    for path, evidence in _files(target):
        if evidence and has_passed(evidence) and not path.name.startswith("difference-"):
            yield path, evidence


def has_passed(evidence: Evidence) -> bool:
    """Whether one profile passed. Proofs are left to the judge, since another profile may show them."""
    accepted = [judge.accepts(result, evidence.settings.require) for result in evidence.results]
    return evidence.smoke.status == "passed" and bool(accepted) and all(accepted)


def _reference_of(result: CaseResult) -> list[str]:
    """The hashes of the reference's own files, without the CUDA libraries."""
    return result.loaded.own("reference") if result.loaded else []


def _case_id(conditions: Conditions, result: CaseResult, *, as_race: bool = False) -> str:
    """A digest of what was run, on which card, and against which reference. A race needs no reference."""
    run, machine = run_id(conditions.profile, conditions.settings), conditions.machine
    where = [machine.cpu, [card.name for card in machine.cards], machine.visible]
    reference = None if as_race or result.raced else _reference_of(result)
    return store.digest([run, result.variant, where, reference])[:24]


def _unknown_difference(target: Target, path: Path) -> CaseResult:
    """The result that stands for a mark of a race, or for a file that is damaged."""
    is_mark = path.suffix == ".race"
    return CaseResult(
        arch=target.arch,
        profile=path.stem if is_mark else "(unknown)",
        variant={},
        verdict="differs",
        reason="it was seen to disagree with itself" if is_mark else "the record of a check is damaged",
        steady=False,
        tokens_equal=None,
        rows_compared=0,
    )
