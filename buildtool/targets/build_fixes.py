"""Finds the build fixes: the first patches of a series, if the tree doesn't compile without them.

The reference has them too, so nothing compares them. That is why a patch counts as a build fix only if the tree
was seen to fail without it, and it either holds no code or has a `Build-Fix:` trailer in its message.
"""

import re

from buildtool.builder import build_store
from buildtool.builder.build_store import StoredBuild
from buildtool.errors import BuildError
from buildtool.recipe.cuda_arch import Arch
from buildtool.server.server_build import ServerBuild
from buildtool.source import proofs
from buildtool.source.series import AppliedPatch
from buildtool.state import store
from buildtool.system.diagnosis import BrokenTreeError
from buildtool.targets import resolve
from buildtool.targets.project import Project

_BUILD_FIX_TRAILER = re.compile(r"^Build-Fix: *\S", re.MULTILINE)


def count_build_fixes(project: Project, arch: Arch) -> int:
    """Return the length of the shortest prefix of the series that compiles. This builds the whole series too.

    Raises `BuildError` if the tree needs a patch that may not count as a build fix, since the reference would
    then hide that patch's change.
    """
    steps = project.series.steps
    whole_build = project.build(arch)
    for length, step in enumerate(steps):
        if _holds_no_code(step, whole_build) or _is_declared_as_fix(project, step):
            if _prefix_compiles(project, arch, length):
                return length
            continue
        try:
            project.build(arch, length)
        except BrokenTreeError as error:
            raise BuildError(
                f"There is no reference, since the source doesn't compile without {step.name} "
                f"and what follows. {error.message}",
                "Put what it needs to compile, and nothing else, in patches at the start of the series, each with "
                "a line `Build-Fix: REASON` in its message. The reference then has them too, so they are not compared.",
                id="reference-does-not-compile",
                log=error.log,
            ) from error
        return length
    return len(steps)


def count_fixes_for_base(project: Project, arch: Arch) -> int:
    """Return how many patches the base needs to compile. The whole series is built only if the base needs any."""
    try:
        project.build(arch, 0)
    except BrokenTreeError:
        return count_build_fixes(project, arch)
    return 0


def build_base(project: Project, arch: Arch) -> ServerBuild:
    """Return the build of a recipe's source with no patch but the build fixes. It is compiled unless stored."""
    fix_count = count_fixes_for_base(project, arch)
    return resolve.resolve(project.build(arch, fix_count))


def _holds_no_code(step: AppliedPatch, built: StoredBuild) -> bool:
    """Return whether a patch only adds files, none of which CMake or a compiler read."""
    only_adds_files = set(step.changes.values()) <= {"A"}
    return only_adds_files and built.read_tree_inputs().isdisjoint(step.changes)


def _is_declared_as_fix(project: Project, step: AppliedPatch) -> bool:
    """Return whether every commit message of a patch has the `Build-Fix:` trailer."""
    patch_files = [patch for patch in project.patches if patch.name == step.name.replace("/", "_")]
    if not patch_files:
        return False
    return all(_BUILD_FIX_TRAILER.search(message) for _, message in proofs.commit_messages(patch_files))


def _prefix_compiles(project: Project, arch: Arch, length: int) -> bool:
    """Return whether the first `length` patches compile. A failure is remembered, and not tried again."""
    build_key = project.make_job(project.series.first_patches(length), arch).key()
    if store.read_memo("does not compile", build_key) and not build_store.find_build(build_key):
        return False
    try:
        project.build(arch, length)
    except BrokenTreeError:
        store.write_memo(True, "does not compile", build_key)
        return False
    return True
