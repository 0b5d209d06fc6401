"""The checks that `serve` and `deploy` make before a build is given a profile to serve."""

from buildtool.server import needs
from buildtool.server.profile import Profile
from buildtool.server.target import Target
from buildtool.targets.resolve import BuildOrigin
from buildtool.targets.stored_verdicts import stored_verdict, warn_if_unverified
from buildtool.verify import preflight
from buildtool.verify.judge import Verdict


def check_before_serving(origin: BuildOrigin, build: Target, profile: Profile) -> Verdict:
    """Refuse a profile that is certain not to load, warn if the build is not verified, and return its verdict."""
    needs.require(build.binary, profile, {})
    certain_failures = preflight.failures([profile], None)
    if certain_failures:
        raise certain_failures[0].error()
    verdict = stored_verdict(origin)
    warn_if_unverified(verdict)
    return verdict
