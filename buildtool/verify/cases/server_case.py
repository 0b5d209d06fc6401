"""The description of one server run, which the reference and the candidate both follow."""

from dataclasses import dataclass, field

from buildtool.server import flags
from buildtool.server.profile import ServerProfile
from buildtool.source.proofs import Proof
from buildtool.verify.cases.basic_requests import BasicWorkload
from buildtool.verify.cases.record_replay import RecordingWorkload, ReplayWorkload


@dataclass(frozen=True)
class ServerCase:
    """How to start a server, and which requests to send to it."""

    profile: ServerProfile
    workload: BasicWorkload | RecordingWorkload | ReplayWorkload
    overrides: tuple[flags.FlagOverride, ...] = flags.ACCESS_AND_LOGGING_OVERRIDES + flags.PARITY_OVERRIDES
    # The environment variables that only the candidate gets.
    variant: dict[str, str] = field(default_factory=dict)
    # The lines to look for in the candidate's log.
    proofs: tuple[Proof, ...] = ()
    # Whether a proof that applies counts as missing when its line is not logged.
    must_prove: bool = True
    # The tap records which of these environment variables the server reads.
    watched_variables: frozenset[str] = frozenset()
    # Whether a reference that doesn't fit the card may keep a part of its weights in the host's memory.
    reference_may_spill: bool = False

    @property
    def is_basic(self) -> bool:
        """Return whether the case sends the fixed basic requests rather than those of scenarios."""
        return isinstance(self.workload, BasicWorkload)

    @property
    def title(self) -> str:
        """Return a few words that name the case in messages."""
        words = [self.profile.name]
        words += [f"{name}={value}" for name, value in self.variant.items()]
        if not self.is_basic:
            words.append("as deployed")
        return " ".join(words)
