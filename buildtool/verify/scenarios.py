"""Scenarios: ways to use a server that the basic requests don't reach.

A scenario sends its requests to the reference, and checks from the answers that the server did what the
scenario is for. If not, it raises `NotShown`. Candidates are then sent the very same requests.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from buildtool import store
from buildtool.recipe.schema import Verify
from buildtool.server.client import Request
from buildtool.verify import prompts, workload
from buildtool.verify.stage import NotShown, Stage, Tokens, turn_length

DEPTH, DRAFTS = "depth", "drafts"

_DEPLOYED_DEPTH = 0.9  # of the context
_CHARACTERS_IN_A_TOKEN = 4  # roughly
_WIDTHS = range(1, 10)
_SHORT_REPLY, _REPLY, _LONG_REPLY = 4, 12, 32
_LEAST_STEP = 512  # by which a deep prompt grows
_HELD_BACK = 4  # tokens that the server decodes last, after a checkpoint, for a model with a recurrent state
_GRAMMAR = 'root ::= ("yes" | "no" | [1-9] [0-9]?) "," root'  # endless, so that no model stops early
_GRAMMAR_TEXT = re.compile(r"((yes|no|[1-9][0-9]?),)+[a-z0-9]{0,3}")


@dataclass(frozen=True)
class Scenario:
    name: str
    play: Callable[[Stage], str | None]  # returns how it fell short, if it did and still counts as run
    why: str  # what it checks that the basic case does not
    size: int  # about how many tokens its longest prompt has
    settings: tuple[str | int | None, ...] = ()  # all that `play` was given
    is_own_prompt: bool = False

    @property
    def identity(self) -> object:
        """What decides its requests. A user's prompt is the same whatever its file is called."""
        return [None if self.is_own_prompt else self.name, self.settings]


def _sampling(stage: Stage) -> None:
    stage.send(stage.text(stage.turn), _LONG_REPLY)


def _grammar(stage: Stage) -> None:
    (exchange,) = stage.send(stage.text(stage.turn // 4), _REPLY, grammar=_GRAMMAR)
    if not _GRAMMAR_TEXT.fullmatch(exchange.reply.text):
        raise NotShown("the server's text does not follow the grammar")


def _second_turn(stage: Stage) -> Tokens:
    """Send two turns of a conversation, and return the second one's prompt."""
    first = stage.text(stage.turn)
    (exchange,) = stage.send(first, _REPLY)
    second = first + exchange.reply.tokens + stage.more(stage.turn // 2)
    _send_cached(stage, second, len(first))
    return second


def _send_cached(stage: Stage, prompt: Tokens, known: int) -> None:
    (exchange,) = stage.send(prompt, _REPLY)
    if exchange.reply.cached < known:
        raise NotShown(f"the server took {exchange.reply.cached:,} of {known:,} known tokens from its cache")


def _edited_turn(stage: Stage) -> None:
    """Send the second turn again with a few tokens cut from near its end."""
    prompt, part = _second_turn(stage), stage.turn // 8
    edited = prompt[: -3 * part] + prompt[-2 * part :] + stage.more(part)
    (exchange,) = stage.send(edited, _REPLY)
    if not 0 < exchange.reply.cached < len(prompt):
        raise NotShown("the server did not roll its cache back to the edit")
    stage.send(edited, _SHORT_REPLY)  # asking again rolls back the reply alone


def _resumed_turn(stage: Stage) -> None:
    """Go back to a conversation after another, so that the server restores a state that it saved."""
    first = stage.text(stage.turn)
    (exchange,) = stage.send(first, _SHORT_REPLY)
    stage.send(stage.text(stage.turn // 2), _SHORT_REPLY)
    _send_cached(stage, first + exchange.reply.tokens + stage.more(stage.turn // 4), len(first))


def _fill_slots(stage: Stage) -> None:
    """Send two turns on every slot at once, with prompts of unequal lengths."""
    longest = max(8, min(stage.turn, stage.context // (4 * stage.slots)))
    prompts = [stage.text(longest - n * 5 % (longest // 2)) for n in range(stage.slots)]
    tokens = max(_SHORT_REPLY, min(_REPLY, longest // 2))
    exchanges = stage.send(prompts[0], tokens, beside=prompts[1:])
    if not any(batch.sequences == stage.slots for batch in stage.batches(exchanges[0])):
        raise NotShown(f"no batch held all {stage.slots} slots")
    # The first slot adds one token, so that it can be generating while the others still read their prompts.
    again = [
        prompt + exchange.reply.tokens + stage.more(1 + min(n, 3) * longest // 8)
        for n, (prompt, exchange) in enumerate(zip(prompts, exchanges, strict=True))
    ]
    stage.send(again[0], tokens, beside=again[1:])


def _slots(stage: Stage) -> None:
    if stage.slots == 1:
        raise NotShown("the server has one slot")
    _fill_slots(stage)


def _drafts(stage: Stage) -> None:
    # N-gram speculation drafts only in text that it has seen, and not near the end.
    passage = stage.more(stage.turn // 2)
    prompt, tokens = stage.text(2) + passage, _LONG_REPLY
    if "ngram" in stage.session.profile.speculation:
        prompt, tokens = prompt + passage * 3, 2 * stage.turn
    (exchange,) = stage.send(prompt, tokens)
    stage.send(prompt + exchange.reply.tokens + passage, _REPLY)
    if stage.slots > 1:
        _fill_slots(stage)
    drafted = sum(each.reply.drafted for each in stage.exchanges)
    accepted = sum(each.reply.accepted for each in stage.exchanges)
    if not 0 < accepted < drafted:
        raise NotShown(f"{accepted} of {drafted} drafted tokens were accepted")


def _widths(stage: Stage) -> None:
    """End a batch with a micro-batch of each width."""
    micro = workload.micro_batch(stage.session.profile.flags)
    seen: set[int] = set()

    def send(length: int) -> None:
        if length + _SHORT_REPLY >= stage.context:
            raise NotShown(f"a context of {stage.context:,} has no room for a prompt of {length:,}")
        (exchange,) = stage.send(stage.text(length), 1, cache=False)
        seen.update((batch.tokens - 1) % micro + 1 for batch in stage.batches(exchange))

    lead = micro
    for width in reversed(_WIDTHS):
        send(lead + width)
        if width not in seen and lead == micro:  # the server split off the end of the prompt
            lead += micro + _HELD_BACK
            send(lead + width)
    if missed := [str(width) for width in _WIDTHS if width not in seen]:
        raise NotShown(f"no batch ended in a micro-batch of width {', '.join(missed)}")


def depth_goal(context: int, wanted: int | None) -> int:
    """Return the length to which `depth` grows its conversation, in a slot with this context."""
    return min(wanted or math.ceil(_DEPLOYED_DEPTH * context), context - 2 * _REPLY)


def _depth(stage: Stage, wanted: int | None) -> str | None:
    """Grow one conversation in steps, so that a difference is found near the depth at which it begins."""
    goal = depth_goal(stage.context, wanted)
    prompt = stage.text(1)
    reply = Tokens()
    while len(prompt) < goal:
        stage.session.advance(len(prompt), goal)
        length = min(goal, len(prompt) + max(_LEAST_STEP, len(prompt) // 4))
        prompt = (prompt + reply + stage.more(length - len(prompt)))[:length]
        (exchange,) = stage.send(prompt, _REPLY if length == goal else _SHORT_REPLY, cache=True)
        reply = exchange.reply.tokens
    _at_depth(stage, prompt)
    if wanted and wanted > goal:
        return f"depth {goal:,} of {wanted:,}, since the context holds {stage.context:,}"
    return None


def _at_depth(stage: Stage, prompt: Tokens) -> None:
    """Roll back the end of a deep prompt, with a short one on each other slot that the context has room for."""
    others = min(stage.slots - 1, (stage.context - len(prompt) - 2 * _REPLY) // (3 * _REPLY))
    part = min(stage.turn, len(prompt)) // 8
    edited = prompt[: len(prompt) - part] + stage.more(part)
    stage.send(edited, _REPLY, cache=True, beside=[stage.text(_REPLY) for _ in range(others)])


def _prompt(stage: Stage, prompt: str, tokens: int) -> None:
    length = len(stage.session.client.tokenize(prompt))
    if length + tokens >= stage.context:
        raise NotShown(f"its {length:,} tokens and {tokens:,} more don't fit a context of {stage.context:,}")
    stage.session.send(Request(stage.scenario, prompt, tokens, temperature=None, cache=None))


def _conversation(name: str, play: Callable[[Stage], object], why: str, context: int) -> Scenario:
    """Return a scenario whose longest prompt is an ordinary turn, its reply and half a turn more."""

    def play_whole(stage: Stage) -> None:
        play(stage)

    return Scenario(name, play_whole, why, turn_length(context) * 3 // 2 + _REPLY)


def edited_turn(context: int) -> Scenario:
    return _conversation("edited turn", _edited_turn, "An edit rolls the cache back.", context)


def resumed_turn(context: int) -> Scenario:
    return _conversation("resumed turn", _resumed_turn, "The server restores a state that it saved.", context)


def slots(context: int) -> Scenario:
    return _conversation("slots", _slots, "One batch holds several conversations.", context)


def drafts(context: int) -> Scenario:
    return _conversation(DRAFTS, _drafts, "Drafted tokens are both accepted and rejected.", context)


def own_prompts(settings: Verify) -> list[Scenario]:
    """Return a scenario for each of the user's prompts."""
    scenarios = []
    for number, path in enumerate(settings.prompts, 1):
        prompt = prompts.read(path)
        scenario = Scenario(
            name=f"prompt {number}: {path.name}",
            play=partial(_prompt, prompt=prompt, tokens=settings.tokens),
            why="It is a prompt of your own.",
            size=math.ceil(len(prompt) / _CHARACTERS_IN_A_TOKEN),
            settings=(store.digest(prompt), settings.tokens),
            is_own_prompt=True,
        )
        scenarios.append(scenario)
    return scenarios


def standard(context: int, micro_batch: int, depth: int | None) -> list[Scenario]:
    """Return the scenarios that share a server in every full plan, the cheapest first."""
    turn = turn_length(context)
    return [
        Scenario("sampling", _sampling, "The profile's own samplers choose the tokens.", turn),
        Scenario("grammar", _grammar, "A grammar limits the tokens.", turn // 4),
        _conversation("second turn", _second_turn, "The prompt cache serves the first turn.", context),
        edited_turn(context),
        resumed_turn(context),
        slots(context),
        Scenario("widths", _widths, "Narrow batches take kernels of their own.", micro_batch + max(_WIDTHS)),
        Scenario(
            name=DEPTH,
            play=partial(_depth, wanted=depth),
            why="Some faults show only deep in the context.",
            size=depth_goal(context, depth),
            settings=(depth,),
        ),
    ]
