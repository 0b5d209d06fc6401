"""Refusing what may not be published, on the judge's word."""

from dataclasses import replace
from typing import NoReturn

from buildtool import store
from buildtool.document import Json
from buildtool.errors import BuildtoolError, PublishError
from buildtool.release import record
from buildtool.release.catalog import Release
from buildtool.release.published import Published
from buildtool.targets import standing
from buildtool.verify import evidence_store, judge
from buildtool.verify.judge import Results
from buildtool.workflows.verify import CheckedBuild, Verification

_UNVERIFIED = "--allow-unverified publishes it marked so, to be verified on a machine that can run it."


def verified(verification: Verification, *, allow_unverified: bool) -> list[CheckedBuild]:
    """The targets to publish, each with the evidence of its known differences added. Raises if any may not be."""

    def refuse(cause: BuildtoolError, hint: str) -> NoReturn:
        data: Json = verification.summary().to_json() | {"artifacts": []}
        message = f"Nothing is published, since the checks did not pass. {cause.message}"
        raise PublishError(message, hint, log=cause.log, data=data)

    policy = verification.policy
    for results in (Results(verification.refused), *(checked.results for checked in verification.targets)):
        verdict = judge.judge(results, policy)
        if verdict.error and verdict.failed:
            refuse(verdict.error, verdict.error.hint)
    if verification.verdict.error and not allow_unverified:
        refuse(verification.verdict.error, _UNVERIFIED)
    return [
        replace(checked, evidence=evidence_store.merge_evidence(checked.evidence, checked.known))
        for checked in verification.targets
    ]


def published(found: Published, *, allow_unverified: bool) -> Release:
    """What is published elsewhere, as a release to copy. Raises if it is damaged or may not be."""
    if found.record is None:
        raise PublishError(
            f"{found.name} has no manifest beside it.", f"Keep its {record.SUFFIX} file with it."
        )
    with store.scratch("check") as work:
        verdict = standing.standing(found.unpack(work / "build"))
    if verdict.error and verdict.failed:
        message = f"{found.name} failed its verification, so nothing is published. {verdict.error.message}"
        raise PublishError(message, "Remove it.")
    if not verdict.passed and not allow_unverified:
        raise PublishError(f"{found.name} is unverified, so nothing is published.", _UNVERIFIED)
    standing.announce(verdict)
    carried, files = found.record, {found.record.archive.name: found.path}
    for key, part in (("runtime", carried.runtime), ("reference", carried.reference)):
        if part and (path := found.fetch(part)):
            files[part.name] = path
        else:
            carried = carried.replace(**{key: None})
    return Release(carried, files)
