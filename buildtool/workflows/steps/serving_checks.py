"""The checks that `serve` and `deploy` make before a build is given a profile to serve."""

from buildtool.server import kernel_needs
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.targets.resolve import BuildOrigin
from buildtool.targets.stored_verdicts import stored_verdict, warn_if_unverified
from buildtool.verify.judge import Verdict
from buildtool.verify.plan import preflight


def check_before_serving(origin: BuildOrigin, build: ServerBuild, profile: ServerProfile) -> Verdict:
    """Refuse a profile that is certain not to load, warn unless it was verified, and return its verdict."""
    kernel_needs.require_kernels(build.binary, profile, {})
    certain_failures = preflight.find_unusable_profiles([profile], None)
    if certain_failures:
        raise certain_failures[0].as_error()
    verdict = stored_verdict(origin, served=profile)
    warn_if_unverified(verdict)
    return verdict
