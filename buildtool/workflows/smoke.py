"""`smoke`: builds, and has a server load each profile and generate a few tokens."""

from buildtool.system import pausing
from buildtool.targets import resolve
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify.result_types import SmokeResult
from buildtool.verify.runners import smoke_test as smoke_test
from buildtool.verify.storage import evidence_store


def smoke(request: VerifyRequest) -> tuple[SmokeResult, ...]:
    """Return a result for each profile on each build, or one result for a build that this machine can't run.

    If a profile is certain not to load, nothing is compiled, and only such failures are returned.
    """
    certain_failures = request.fetch_and_preflight()
    if certain_failures:
        return certain_failures

    results = []
    for build in resolve.build_candidates(request.origin):
        if build.why_cannot_run:
            results.append(SmokeResult.from_error(build.arch, None, build.why_cannot_run))
            continue
        for profile in request.prepare_profiles():
            pausing.stop_units()
            result = smoke_test.run_smoke_test(build, profile, request.timeout)
            results.append(result)
            # A build that fails now no longer counts as verified.
            if result.status == "failed":
                evidence_store.revoke_passes(build)
    return tuple(results)
