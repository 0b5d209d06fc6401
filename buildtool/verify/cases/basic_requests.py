"""The requests of the basic case and of the smoke test, which are always the same and in the same order."""

from dataclasses import astuple, dataclass

from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import real_answer
from buildtool.server.client import GenerationRequest, ServerClient, ServerRefusal
from buildtool.server.profile import ServerProfile
from buildtool.verify.cases import router_requests
from buildtool.verify.cases.request_session import RequestSession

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
_NUMBERED_THINGS = [f"{number * 37} of {thing}," for number, thing in enumerate(_THINGS)]
# Scenarios piece their prompts together from this text.
CORPUS = " ".join([_PROSE, _CODE, _CHAT, _SAMPLED, *_NUMBERED_THINGS])

# These are llama.cpp's defaults, in tokens.
_DEFAULT_MICRO_BATCH = 512
_DEFAULT_BATCH = 2048
# This many tokens of the context are left free for a draft at the end of the long request.
_SPARE_CONTEXT = 64


@dataclass(frozen=True)
class BasicWorkload:
    """The workload that sends the fixed basic requests."""

    # The length of each reply.
    tokens: int = 32
    # The length of the long prompt in tokens, or None for `default_long_prompt`.
    long_prompt: int | None = None
    # Whether to send only the two short requests of the smoke test.
    brief: bool = False

    @property
    def identity(self) -> object:
        """Return a JSON value that holds everything that decides the requests."""
        return astuple(self)

    def play(self, session: RequestSession) -> None:
        """Send the requests for each kind of answer that the profile gives, in their order."""
        profile = session.profile
        if profile.is_router:
            router_requests.play_router_requests(session, self.tokens, brief=self.brief)
            return
        if profile.answer_kind != "generation":
            self._ask_for_vectors(session)
        if profile.generates:
            for request in self._make_requests(session.client, profile):
                session.send(request)

    def _ask_for_vectors(self, session: RequestSession) -> None:
        """Have the server embed or rank texts of several lengths. Raises `ServerFailure` if it does not."""
        client = session.client
        profile = session.profile
        if self.brief:
            real_answer.ask_for_answer(client, profile.flags)
        longest_input = longest_unsplit_input(client, profile.flags)
        if profile.answer_kind == "reranking":
            # The query and the template share a micro-batch with the document.
            longest_input //= 2
        texts_by_name = {"prose": _PROSE, "code": _CODE}
        if not self.brief:
            texts_by_name["long"] = _list_entries(longest_input)
        for name, text in texts_by_name.items():
            call = real_answer.make_call(profile.answer_kind, [_cut_text(client, text, longest_input)])
            (exchange,) = session.send(GenerationRequest(f"{name} {profile.answer_kind}", "", 0, call=call))
            status = exchange.reply.answer["status"]
            if status != "200":
                raise ServerRefusal(f"answered {call.path} with {status}")

    def _make_requests(self, client: ServerClient, profile: ServerProfile) -> list[GenerationRequest]:
        requests = [
            # Older servers draft only for a request that allows the prompt cache, which is still empty here.
            GenerationRequest("prose", _PROSE, self.tokens, cache=True),
            GenerationRequest("code", _CODE, self.tokens),
        ]
        if self.brief:
            return requests

        requests.append(GenerationRequest("chat", _CHAT, self.tokens, chat=True))
        requests.append(GenerationRequest("sampled", _SAMPLED, self.tokens, temperature=0.7))
        # N-gram speculation drafts only in text that it has seen, and not near the end of a reply.
        if "ngram" in profile.speculation:
            requests.append(GenerationRequest("repeated", _REPEATED, max(self.tokens, 128)))
        requests.append(GenerationRequest("long", self._make_long_prompt(client, profile), self.tokens))
        return requests

    def _make_long_prompt(self, client: ServerClient, profile: ServerProfile) -> tuple[int, ...]:
        """Return the tokens of the long prompt, cut to what the server's context has room for."""
        room = client.context_size() - self.tokens - _SPARE_CONTEXT
        wanted_length = self.long_prompt or default_long_prompt(profile.flags)
        length = max(1, min(wanted_length, room))
        return tuple(client.tokenize(_list_entries(length))[:length])


def _list_entries(length: int) -> str:
    """Return a text that has more than this many tokens in any vocabulary."""
    entries = []
    for number in range(length // 6 + 1):
        thing = _THINGS[number * number % 11]
        entries.append(f"Entry {number}: {number * 37 % 101} of {thing} came aboard.")
    return " ".join(entries)


def _cut_text(client: ServerClient, text: str, length: int) -> str:
    """Return a start of a text that has at most this many tokens, and nearly as many if it had to be cut."""
    while len(text) > 1 and (token_count := len(client.tokenize(text))) > length:
        text = text[: max(1, len(text) * length // token_count)]
    return text


def make_text(client: ServerClient, length: int) -> str:
    """Return a text of nearly this many tokens, for an endpoint that takes no list of tokens."""
    return _cut_text(client, _list_entries(length), length)


def longest_unsplit_input(client: ServerClient, flags: ServerFlags) -> int:
    """Return the most tokens that every model can embed at once, since an encoder needs them in one micro-batch."""
    return min(micro_batch_size(flags), client.context_size() - 1)


def default_long_prompt(flags: ServerFlags) -> int:
    """Return the long prompt's length in tokens where the recipe sets none. It is just over three micro-batches."""
    return 3 * micro_batch_size(flags) + 17


def micro_batch_size(flags: ServerFlags) -> int:
    """Return the number of tokens in a micro-batch under these flags."""
    ubatch_size = flags.number("--ubatch-size") or _DEFAULT_MICRO_BATCH
    batch_size = flags.number("--batch-size") or _DEFAULT_BATCH
    return min(ubatch_size, batch_size)
