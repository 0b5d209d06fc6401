"""The two builds that a check compares."""

from dataclasses import dataclass

from buildtool.server.server_build import ServerBuild
from buildtool.verify.storage.evidence import ReferenceKind


@dataclass(frozen=True)
class BuildPair:
    """The candidate, its reference, and how the reference was chosen."""

    candidate: ServerBuild
    reference: ServerBuild
    kind: ReferenceKind
    # The candidate's patches that touch no file that its build read.
    no_effect: tuple[str, ...] = ()

    @property
    def fixes(self) -> tuple[str, ...]:
        """Return the candidate's patches that its reference has too, since the tree needs them to compile."""
        if self.kind == "unpatched":
            return self.reference.patches
        if self.kind == "published" or self.reference == self.candidate:
            return self.candidate.fixes
        return ()

    @property
    def is_built_here(self) -> bool:
        """Return whether both builds come from the store, so that their files are known without running them."""
        return self.kind in ("unpatched", "recipe")

    @property
    def is_same_files(self) -> bool:
        """Return whether both builds are known, without running them, to be the same program and libraries."""
        if self.candidate.binary == self.reference.binary:
            return True
        return self.candidate.files is not None and self.candidate.files == self.reference.files
