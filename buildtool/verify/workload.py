"""The requests of the basic case and of the smoke test: always the same ones, in the same order."""

from dataclasses import astuple, dataclass

from buildtool.recipe.serverflags import ServerFlags
from buildtool.server.client import Client, Request
from buildtool.server.profile import Profile
from buildtool.verify.session import Session

_PROSE = (
    "The ferry left the harbour before dawn, and by the time the fog lifted the passengers could see "
    "the lighthouse, the low cliffs and a line of"
)
_CODE = '''def merge_sorted(left: list[int], right: list[int]) -> list[int]:
    """Merge two sorted lists into one."""
    merged = []
    i = j = 0
    while i < len(left) and'''
_CHAT = "Explain in a few sentences why the tides follow the moon."
_SAMPLED = "Here is a list of things to pack for a week in the mountains:"
_REPEATED = f"{_PROSE} boats. {_CHAT} {_SAMPLED} boots, a map and a stove.\n" * 3 + "The ferry left"
_THINGS = (
    "lantern",
    "compass",
    "rope",
    "ledger",
    "anchor",
    "kettle",
    "chart",
    "barrel",
    "sail",
    "bell",
    "oar",
)
# Scenarios piece their prompts together from this.
CORPUS = " ".join(
    (_PROSE, _CODE, _CHAT, _SAMPLED, *(f"{n * 37} of {thing}," for n, thing in enumerate(_THINGS)))
)
_DEFAULT_MICRO_BATCH = 512
_DEFAULT_BATCH = 2048
_SPARE_CONTEXT = 64  # room for a draft at the end


@dataclass(frozen=True)
class Workload:
    tokens: int = 32
    long_prompt: int | None = None  # by default, three micro-batches and a bit
    brief: bool = False  # a smoke test's

    @property
    def identity(self) -> object:
        """What decides the requests."""
        return astuple(self)

    def play(self, session: Session) -> None:
        for request in self._requests(session.client, session.profile):
            session.send(request)

    def _requests(self, client: Client, profile: Profile) -> list[Request]:
        # Older servers draft only for a request that allows the prompt cache. For the first, that is empty.
        short = [Request("prose", _PROSE, self.tokens, cache=True), Request("code", _CODE, self.tokens)]
        if self.brief:
            return short
        room = client.context_size() - self.tokens - _SPARE_CONTEXT
        length = max(1, min(self.long_prompt or default_long_prompt(profile.flags), room))
        entries = (
            f"Entry {n}: {n * 37 % 101} of {_THINGS[n * n % 11]} came aboard." for n in range(length // 6 + 1)
        )
        return [
            *short,
            Request("chat", _CHAT, self.tokens, chat=True),
            Request("sampled", _SAMPLED, self.tokens, temperature=0.7),
            # N-gram speculation drafts only in text that it has seen, and not near the end.
            *(
                [Request("repeated", _REPEATED, max(self.tokens, 128))]
                if "ngram" in profile.speculation
                else []
            ),
            Request("long", tuple(client.tokenize(" ".join(entries))[:length]), self.tokens),
        ]


def default_long_prompt(flags: ServerFlags) -> int:
    """Return the tokens in the basic case's long prompt, unless the recipe sets them: three micro-batches and a bit."""
    return 3 * micro_batch(flags) + 17


def micro_batch(flags: ServerFlags) -> int:
    """Return the tokens in a micro-batch under these flags."""
    micro = flags.number("--ubatch-size") or _DEFAULT_MICRO_BATCH
    return min(micro, flags.number("--batch-size") or _DEFAULT_BATCH)
