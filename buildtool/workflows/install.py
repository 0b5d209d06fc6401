"""`install`: checks a published build, and makes it the current version of a prefix."""

from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.publishing import fetching
from buildtool.verify.judge import Verdict
from buildtool.workflows.steps.installing import install_archive


def install(
    location: str,
    prefix: InstallPrefix,
    *,
    name: str | None,
    sha256: str | None,
    force: bool,
    system_runtime: bool,
) -> Verdict:
    """Download the archive at `location`, install it, and return the verdict on its build.

    If `location` holds an index, `name` chooses among its builds. `sha256` is the hash that the archive must have.
    """
    published_archive = fetching.fetch_build(location, name=name, sha256=sha256)
    return install_archive(published_archive, prefix, force=force, system_runtime=system_runtime)
