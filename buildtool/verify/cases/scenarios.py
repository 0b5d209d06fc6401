"""Scenarios use a server in ways that the basic requests don't.

A scenario sends its requests to the reference, and checks from the answers that the server did what the
scenario is for. If not, it raises `ScenarioNotShown`. Candidates are then sent the very same requests.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from buildtool.recipe.schema import Verify
from buildtool.server.client import GenerationRequest
from buildtool.state import store
from buildtool.verify.cases import basic_requests, user_prompts
from buildtool.verify.cases.scenario_driver import ScenarioDriver, ScenarioNotShown, Tokens, turn_length

# Other modules treat the scenarios with these names specially.
DEPTH = "depth"
DRAFTS = "drafts"

_ROUGH_CHARACTERS_PER_TOKEN = 4
_MICRO_BATCH_WIDTHS = range(1, 10)

# These are lengths of replies, in tokens.
_SHORT_REPLY = 4
_USUAL_REPLY = 12
_LONG_REPLY = 32
# The length of a prompt that is long, and of which a batch still holds several.
_LONG_TURN = 200
# A deep prompt stops at each power of two from this one on, and between two of them every so many tokens or more.
_FIRST_POWER_OF_TWO = 256
_SMALLEST_DEPTH_STEP = 512
_MOST_STEPS_TO_DOUBLE = 4
# The cells that a slot needs for a short prompt, its reply and a draft.
_ROOM_FOR_A_SHORT_TURN = 64
# For a model with a recurrent state, the server decodes this many tokens last, after a checkpoint.
_HELD_BACK_TOKENS = 4

# The grammar is endless, so that no model stops early.
_GRAMMAR = 'root ::= ("yes" | "no" | [1-9] [0-9]?) "," root'
_GRAMMAR_TEXT = re.compile(r"((yes|no|[1-9][0-9]?),)+[a-z0-9]{0,3}")


@dataclass(frozen=True)
class Scenario:
    """A named series of requests that exercises one feature of the server."""

    name: str
    # This sends the requests. It returns how the scenario fell short, if it did and still counts as run.
    play: Callable[[ScenarioDriver], str | None]
    # What the scenario checks that the basic case does not.
    why: str
    # About how many tokens its longest prompt has.
    size: int
    # Every value that is bound into `play`.
    settings: tuple[str | int | None, ...] = ()
    is_user_prompt: bool = False

    @property
    def identity(self) -> object:
        """Return a JSON value that holds everything that decides the requests."""
        # A user's prompt is the same whatever its file is called.
        name = None if self.is_user_prompt else self.name
        return [name, self.settings]


def make_standard_scenarios(context: int, micro_batch: int, depth: int | None) -> list[Scenario]:
    """Return the scenarios that share a server in every full plan, the cheapest first."""
    turn = turn_length(context)
    return [
        Scenario("sampling", _play_sampling, "The profile's own samplers choose the tokens.", turn),
        Scenario("grammar", _play_grammar, "A grammar limits the tokens.", turn // 4),
        _conversation("second turn", _send_two_turns, "The prompt cache serves the first turn.", context),
        edited_turn_scenario(context),
        resumed_turn_scenario(context),
        slots_scenario(context),
        Scenario(
            name="widths",
            play=_play_widths,
            why="Narrow batches take kernels of their own.",
            size=micro_batch + max(_MICRO_BATCH_WIDTHS),
        ),
        depth_scenario(context, depth),
    ]


def edited_turn_scenario(context: int) -> Scenario:
    """Return the scenario in which a turn is edited, so that the server rolls its cache back."""
    # The rewritten prompt keeps two thirds of the second turn's prompt, and adds as much as that prompt had.
    size = _second_turn_length(context) * 5 // 3
    return Scenario("edited turn", _play_edited_turn, "An edit rolls the cache back.", size)


def resumed_turn_scenario(context: int) -> Scenario:
    """Return the scenario in which a conversation is resumed after another conversation."""
    why = "The server restores a state that it saved."
    return _conversation("resumed turn", _play_resumed_turn, why, context)


def slots_scenario(context: int) -> Scenario:
    """Return the scenario in which every slot has a conversation at the same time."""
    return _conversation("slots", _play_slots, "One batch holds several conversations.", context)


def depth_scenario(context: int, depth: int | None) -> Scenario:
    """Return the scenario in which one conversation grows to `depth` tokens, or else to the end of the context."""
    return Scenario(
        name=DEPTH,
        play=partial(_play_depth, wanted_depth=depth),
        why="Some faults show only deep in the context.",
        size=depth_goal(context, depth),
        settings=(depth,),
    )


def drafts_scenario(context: int) -> Scenario:
    """Return the scenario in which some drafted tokens are accepted and others are rejected."""
    return _conversation(DRAFTS, _play_drafts, "Drafted tokens are both accepted and rejected.", context)


def user_prompt_scenarios(settings: Verify) -> list[Scenario]:
    """Return a scenario for each of the user's prompts."""
    scenarios = []
    for number, path in enumerate(settings.prompts, 1):
        prompt = user_prompts.read_prompt(path)
        scenario = Scenario(
            name=f"prompt {number}: {path.name}",
            play=partial(_play_user_prompt, prompt=prompt, reply_length=settings.tokens),
            why="It is a prompt of your own.",
            size=math.ceil(len(prompt) / _ROUGH_CHARACTERS_PER_TOKEN),
            settings=(store.digest_json(prompt), settings.tokens),
            is_user_prompt=True,
        )
        scenarios.append(scenario)
    return scenarios


def depth_goal(context: int, wanted_depth: int | None) -> int:
    """Return the tokens to which the `depth` scenario grows its conversation, in a slot with this context size."""
    return min(wanted_depth or context, context - 2 * _USUAL_REPLY)


def _conversation(name: str, play: Callable[[ScenarioDriver], object], why: str, context: int) -> Scenario:
    """Return a scenario whose longest prompt is that of a second turn."""

    def play_without_remark(driver: ScenarioDriver) -> None:
        play(driver)

    return Scenario(name, play_without_remark, why, _second_turn_length(context))


def _second_turn_length(context: int) -> int:
    """Return the tokens in an ordinary turn, its reply and half a turn more."""
    return turn_length(context) * 3 // 2 + _USUAL_REPLY


def _play_sampling(driver: ScenarioDriver) -> None:
    """Generate a long reply with the profile's own samplers."""
    driver.send(driver.new_prompt(driver.turn_length), _LONG_REPLY)


def _play_grammar(driver: ScenarioDriver) -> None:
    """Generate a reply that a grammar constrains."""
    prompt = driver.new_prompt(driver.turn_length // 4)
    (exchange,) = driver.send(prompt, _USUAL_REPLY, grammar=_GRAMMAR)
    if not _GRAMMAR_TEXT.fullmatch(exchange.reply.text):
        raise ScenarioNotShown("the server's text does not follow the grammar")


def _send_two_turns(driver: ScenarioDriver) -> Tokens:
    """Send two turns of a conversation, and return the prompt of the second turn."""
    first_prompt = driver.new_prompt(driver.turn_length)
    (exchange,) = driver.send(first_prompt, _USUAL_REPLY)
    second_prompt = first_prompt + exchange.reply.tokens + driver.more_tokens(driver.turn_length // 2)
    _send_expecting_cache_hit(driver, second_prompt, len(first_prompt))
    return second_prompt


def _send_expecting_cache_hit(driver: ScenarioDriver, prompt: Tokens, cached_length: int) -> None:
    """Send a prompt, and require that the server takes at least `cached_length` tokens from its cache."""
    (exchange,) = driver.send(prompt, _USUAL_REPLY)
    if exchange.reply.cached < cached_length:
        raise ScenarioNotShown(
            f"the server took {exchange.reply.cached:,} of {cached_length:,} known tokens from its cache"
        )


def _play_edited_turn(driver: ScenarioDriver) -> None:
    """Send two turns, then the second with a few tokens cut from near its end, and then rewrite it twice."""
    prompt = _send_two_turns(driver)
    cut_length = driver.turn_length // 8
    edited_prompt = prompt[: -3 * cut_length] + prompt[-2 * cut_length :] + driver.more_tokens(cut_length)
    (exchange,) = driver.send(edited_prompt, _USUAL_REPLY)
    if not 0 < exchange.reply.cached < len(prompt):
        raise ScenarioNotShown("the server did not roll its cache back to the edit")

    # Asking again rolls back only the reply.
    driver.send(edited_prompt, _SHORT_REPLY)

    # The rewritten text outgrows the old, and is edited just past the old text's end. The nearest states that
    # the server ever saved are then those of the old text, which it must have dropped.
    rewritten_prompt = prompt[: len(prompt) * 2 // 3] + driver.more_tokens(len(prompt))
    driver.send(rewritten_prompt, _SHORT_REPLY)
    driver.send(rewritten_prompt[: len(prompt) + cut_length] + driver.more_tokens(cut_length), _SHORT_REPLY)


def _play_resumed_turn(driver: ScenarioDriver) -> None:
    """Go back to a conversation after another, so that the server restores a state that it saved."""
    first_prompt = driver.new_prompt(driver.turn_length)
    (exchange,) = driver.send(first_prompt, _SHORT_REPLY)
    other_conversation = driver.new_prompt(driver.turn_length // 2)
    driver.send(other_conversation, _SHORT_REPLY)
    resumed_prompt = first_prompt + exchange.reply.tokens + driver.more_tokens(driver.turn_length // 4)
    _send_expecting_cache_hit(driver, resumed_prompt, len(first_prompt))


def _play_slots(driver: ScenarioDriver) -> None:
    """Use all the slots at once, if the server has several."""
    if driver.slot_count == 1:
        raise ScenarioNotShown("the server has one slot")
    _send_on_all_slots(driver)


def _send_on_all_slots(driver: ScenarioDriver) -> None:
    """Send two turns on every slot at once, with prompts of unequal lengths."""
    room_per_slot = driver.context_size // (4 * driver.slot_count)
    longest_prompt = max(8, min(driver.turn_length, room_per_slot))
    reply_length = max(_SHORT_REPLY, min(_USUAL_REPLY, longest_prompt // 2))
    first_prompts = []
    for slot in range(driver.slot_count):
        shortening = slot * 5 % (longest_prompt // 2)
        first_prompts.append(driver.new_prompt(longest_prompt - shortening))
    exchanges = driver.send(first_prompts[0], reply_length, parallel_prompts=first_prompts[1:])
    if not any(batch.sequences == driver.slot_count for batch in driver.decoded_batches(exchanges[0])):
        raise ScenarioNotShown(f"no batch held all {driver.slot_count} slots")

    second_prompts = []
    for slot, (prompt, exchange) in enumerate(zip(first_prompts, exchanges, strict=True)):
        # The first slot adds one token, so that it can be generating while the others still read their prompts.
        added_length = 1 + min(slot, 3) * longest_prompt // 8
        second_prompts.append(prompt + exchange.reply.tokens + driver.more_tokens(added_length))
    driver.send(second_prompts[0], reply_length, parallel_prompts=second_prompts[1:])


def _play_long_slots(driver: ScenarioDriver) -> None:
    """Send a long prompt on every slot at once, so that a micro-batch holds many tokens of each."""
    if driver.slot_count == 1:
        raise ScenarioNotShown("the server has one slot")
    if driver.context_size < 2 * _LONG_TURN * driver.slot_count:
        raise ScenarioNotShown(f"a context of {driver.context_size:,} tokens has no room for the prompts")
    prompts = [driver.new_prompt(_LONG_TURN - slot % 8 * 7) for slot in range(driver.slot_count)]
    exchanges = driver.send(prompts[0], _USUAL_REPLY, parallel_prompts=prompts[1:])
    batches = driver.decoded_batches(exchanges[0])
    if not any(batch.sequences > 1 and batch.tokens > _LONG_TURN for batch in batches):
        raise ScenarioNotShown("no batch held the prompts of two slots")


# CUDA takes other kernels for the delta net once each sequence of a micro-batch has 64 tokens.
LONG_SLOTS = Scenario("long slots", _play_long_slots, "One batch holds several long prompts.", _LONG_TURN)


def _play_drafts(driver: ScenarioDriver) -> None:
    """Generate with speculation, and require that drafted tokens are both accepted and rejected."""
    passage = driver.more_tokens(driver.turn_length // 2)
    prompt = driver.new_prompt(2) + passage
    reply_length = _LONG_REPLY
    # N-gram speculation drafts only in text that it has seen, and not near the end of a reply.
    if "ngram" in driver.session.profile.speculation:
        prompt += passage * 3
        reply_length = 2 * driver.turn_length

    (first_exchange,) = driver.send(prompt, reply_length)
    driver.send(prompt + first_exchange.reply.tokens + passage, _USUAL_REPLY)
    if driver.slot_count > 1:
        _send_on_all_slots(driver)

    drafted = sum(exchange.reply.drafted for exchange in driver.exchanges)
    accepted = sum(exchange.reply.accepted for exchange in driver.exchanges)
    if not 0 < accepted < drafted:
        raise ScenarioNotShown(f"{accepted} of {drafted} drafted tokens were accepted")


def _play_widths(driver: ScenarioDriver) -> None:
    """Send prompts whose lengths make a batch end in a micro-batch of each narrow width."""
    micro_batch = basic_requests.micro_batch_size(driver.session.profile.flags)
    seen_widths: set[int] = set()

    def send_prompt(length: int) -> None:
        if length + _SHORT_REPLY >= driver.context_size:
            raise ScenarioNotShown(
                f"a context of {driver.context_size:,} tokens has no room for a prompt of {length:,} tokens"
            )
        (exchange,) = driver.send(driver.new_prompt(length), 1, cache=False)
        for batch in driver.decoded_batches(exchange):
            seen_widths.add((batch.tokens - 1) % micro_batch + 1)

    leading_tokens = micro_batch
    for width in reversed(_MICRO_BATCH_WIDTHS):
        send_prompt(leading_tokens + width)
        if width not in seen_widths and leading_tokens == micro_batch:
            # The server split off the end of the prompt, so the prompts must be longer by that end.
            leading_tokens += micro_batch + _HELD_BACK_TOKENS
            send_prompt(leading_tokens + width)

    missed_widths = [str(width) for width in _MICRO_BATCH_WIDTHS if width not in seen_widths]
    if missed_widths:
        raise ScenarioNotShown(f"no batch ended in a micro-batch of width {', '.join(missed_widths)}")


def _play_depth(driver: ScenarioDriver, wanted_depth: int | None) -> str | None:
    """Grow one conversation in steps, so that a difference is found near the depth at which it begins.

    Return a remark if the context is too small for the wanted depth.
    """
    goal = depth_goal(driver.context_size, wanted_depth)
    # The slots may share their cells, so the other slots have their turn while there is still room.
    room_for_others = (driver.slot_count - 1) * _ROOM_FOR_A_SHORT_TURN
    edit_depth = max(goal // 2, min(goal, depth_goal(driver.context_size, None) - room_for_others))

    prompt = driver.new_prompt(1)
    reply = Tokens()
    for length in sorted({*_depth_stops(goal), edit_depth, goal}):
        driver.session.advance(len(prompt), goal)
        prompt = (prompt + reply + driver.more_tokens(length - len(prompt)))[:length]
        reply_length = _USUAL_REPLY if length == goal else _SHORT_REPLY
        (exchange,) = driver.send(prompt, reply_length, cache=True)
        # A reply that crossed a power of two is dropped, so that the next prompt crosses it too.
        has_crossed = length.bit_length() < (length + _SHORT_REPLY).bit_length()
        reply = Tokens() if has_crossed else exchange.reply.tokens
        if length == edit_depth:
            prompt, reply = _edit_deep_prompt(driver, prompt)

    if wanted_depth and wanted_depth > goal:
        return f"depth {goal:,} of {wanted_depth:,} tokens, since the context holds {driver.context_size:,}"
    return None


def _depth_stops(goal: int) -> list[int]:
    """Return the lengths below `goal` at which a deep prompt is answered.

    Narrowed integers and capped grids fail at a power of two, so a reply begins just before each.
    """
    stops = []
    power = _FIRST_POWER_OF_TWO
    while power - _SHORT_REPLY // 2 < goal:
        stops.append(power - _SHORT_REPLY // 2)
        step = max(_SMALLEST_DEPTH_STEP, power // _MOST_STEPS_TO_DOUBLE)
        stops += range(power + step, min(2 * power, goal), step)
        power *= 2
    return stops


def _edit_deep_prompt(driver: ScenarioDriver, prompt: Tokens) -> tuple[Tokens, Tokens]:
    """Replace the end of a deep prompt, and return the new prompt with its reply.

    Each other slot that the context has room for gets a short prompt at the same time.
    """
    free_context = depth_goal(driver.context_size, None) - len(prompt)
    other_slots = min(driver.slot_count - 1, free_context // _ROOM_FOR_A_SHORT_TURN)
    edit_length = min(driver.turn_length, len(prompt)) // 8
    edited_prompt = prompt[: len(prompt) - edit_length] + driver.more_tokens(edit_length)
    short_prompts = [driver.new_prompt(_USUAL_REPLY) for _ in range(other_slots)]
    exchanges = driver.send(edited_prompt, _USUAL_REPLY, cache=True, parallel_prompts=short_prompts)
    return edited_prompt, exchanges[0].reply.tokens


def _play_user_prompt(driver: ScenarioDriver, prompt: str, reply_length: int) -> None:
    """Send one of the user's prompts, if the context has room for it and its reply."""
    length = len(driver.session.client.tokenize(prompt))
    if length + reply_length >= driver.context_size:
        raise ScenarioNotShown(
            f"its {length:,} tokens and {reply_length:,} more don't fit a context of {driver.context_size:,} tokens"
        )
    driver.session.send(
        GenerationRequest(driver.scenario_name, prompt, reply_length, temperature=None, cache=None)
    )
