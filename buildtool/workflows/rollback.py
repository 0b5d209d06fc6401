"""`rollback`: makes an earlier installed version current again."""

from buildtool import events
from buildtool.errors import PublishError
from buildtool.release.installing import installer, updates
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.targets.stored_verdicts import stored_verdict, warn_if_unverified
from buildtool.verify.judge import Verdict


def roll_back(prefix: InstallPrefix, version_name: str | None) -> Verdict:
    """Switch to the named version, or else to the version before the current one. Return the verdict on it.

    The version that is left is marked as rejected, so that `update` doesn't install it again.
    """
    abandoned_version = prefix.require_current()
    installer.rollback(prefix, version_name)
    if prefix.current != abandoned_version:
        try:
            updates.reject_build(prefix, abandoned_version, "it was rolled back by hand")
        except PublishError as error:
            # The rollback itself is done, so this is no failure.
            events.warn(f"{error.message} {error.hint}")
    verdict = stored_verdict(prefix)
    warn_if_unverified(verdict)
    return verdict
