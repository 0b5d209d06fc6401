"""The two builds that a check compares."""

from dataclasses import dataclass

from buildtool.server.target import Target
from buildtool.verify.evidence import ReferenceKind


@dataclass(frozen=True)
class BuildPair:
    candidate: Target
    reference: Target
    kind: ReferenceKind
    no_effect: tuple[str, ...] = ()  # the candidate's patches that touch nothing that its build read

    @property
    def fixes(self) -> tuple[str, ...]:
        """The candidate's patches that its own reference has too, since the tree needs them to compile."""
        if self.kind == "unpatched":
            return self.reference.patches
        return self.candidate.fixes if self.kind == "published" or self.reference == self.candidate else ()

    @property
    def built_here(self) -> bool:
        """Whether both come from the store, so that their files are known without running them."""
        return self.kind in ("unpatched", "recipe")

    @property
    def is_same_files(self) -> bool:
        """Whether both arms are known, without running them, to be the same program and libraries."""
        if self.candidate.binary == self.reference.binary:
            return True
        return self.candidate.files is not None and self.candidate.files == self.reference.files
