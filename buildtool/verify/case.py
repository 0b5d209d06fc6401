"""A case: what both arms run in the same way."""

from dataclasses import dataclass, field

from buildtool.server import flags
from buildtool.server.profile import Profile
from buildtool.source.proofs import Proof
from buildtool.verify.script import Recording, Replay
from buildtool.verify.workload import Workload


@dataclass(frozen=True)
class Case:
    profile: Profile
    workload: Workload | Recording | Replay
    overrides: tuple[flags.Override, ...] = flags.PLUMBING + flags.PARITY
    variant: dict[str, str] = field(default_factory=dict)  # variables that only the candidate gets
    proofs: tuple[Proof, ...] = ()  # to look for in the candidate's log
    must_prove: bool = True  # whether a proof that applies is missing if its line is not logged
    watched: frozenset[str] = frozenset()  # variables of which the tap notes whether the server asks for them

    @property
    def is_basic(self) -> bool:
        """Whether it sends the fixed requests, and not those of scenarios."""
        return isinstance(self.workload, Workload)

    @property
    def title(self) -> str:
        words = [self.profile.name, *(f"{name}={value}" for name, value in self.variant.items())]
        if not self.is_basic:
            words.append("as deployed")
        return " ".join(words)
