"""Scenarios whose requests come as they do in service: while another is under way, or after a client has left.

The tap holds the server while each of them arrives, so both builds meet them in the same batch.
"""

import math
from functools import partial

from buildtool.recipe.serverflags import ServerFlags
from buildtool.server.hold import CANNOT_HOLD
from buildtool.verify.cases.request_session import Exchange
from buildtool.verify.cases.scenario_driver import ScenarioDriver, ScenarioNotShown
from buildtool.verify.cases.scenarios import Scenario

JOINING = "joining"
HANG_UPS = "hang-ups"
DEEP_SLOTS = "deep slots"
NAMES = frozenset({JOINING, HANG_UPS, DEEP_SLOTS})

_DEFAULT_BATCH_SIZE = 2048
_SMALLEST_CONTEXT = 256

# All of these are numbers of tokens. Two requests may get the same slot, and their rows are then told apart
# by position. So of each pair, the shorter prompt and its reply end before the longer prompt does.
_SHORT_PROMPT = 14
_USUAL_PROMPT = 36
_SHORT_REPLY = 4
_USUAL_REPLY = 12
_GENERATED_BEFORE_HOLD = 2
# The cells that two slots leave free if they share them, for drafted tokens and for padding.
_SPARE_CELLS = 128
# With speculation, a reply may advance by about this many tokens in each batch.
_TOKENS_IN_A_DRAFTED_STEP = 8


def make_overlap_scenarios(
    flags: ServerFlags, context: int, depth: int | None, *, on_cpu: bool
) -> list[Scenario]:
    """Return the scenarios for a profile with these flags, whose slots have this context size.

    Two deep slots take a CPU long, so there they are only for a profile that asks for several slots.
    """
    scenarios = [joining_scenario(flags, context, depth), hang_ups_scenario(flags, context, depth)]
    slot_count = flags.number("--parallel")
    if slot_count != 1 and not (on_cpu and slot_count is None):
        scenarios.append(deep_slots_scenario(flags, context, depth))
    return scenarios


def joining_scenario(flags: ServerFlags, context: int, depth: int | None) -> Scenario:
    """Return the scenario in which a request arrives while another generates, or reads its prompt."""
    why = "A request arrives while another is under way."
    size = _interrupted_prompt_length(flags, context, depth)
    return Scenario(JOINING, partial(_play_joining, wanted_depth=depth), why, size, (depth,))


def hang_ups_scenario(flags: ServerFlags, context: int, depth: int | None) -> Scenario:
    """Return the scenario in which a client hangs up, and another request follows on its slot."""
    why = "A slot serves again after a cancelled request."
    size = _interrupted_prompt_length(flags, context, depth)
    return Scenario(HANG_UPS, partial(_play_hang_ups, wanted_depth=depth), why, size, (depth,))


def deep_slots_scenario(flags: ServerFlags, context: int, depth: int | None) -> Scenario:
    """Return the scenario in which two slots generate side by side, both as deep as they can be."""
    why = "Two deep conversations share their batches."
    size = max(_USUAL_PROMPT, _depth_of_each_slot(flags, context, depth))
    return Scenario(DEEP_SLOTS, partial(_play_deep_slots, wanted_depth=depth), why, size, (depth,))


def _batch_size(flags: ServerFlags) -> int:
    return max(1, flags.number("--batch-size") or _DEFAULT_BATCH_SIZE)


def _interrupted_prompt_length(flags: ServerFlags, context: int, wanted_depth: int | None) -> int:
    """Return the length of a prompt that takes more than one batch, if there is room for such a prompt.

    Otherwise a usual prompt will do, since the server splits that too for a model with a recurrent state.
    """
    length = _batch_size(flags) + _USUAL_PROMPT
    if length > min(context - _SPARE_CELLS, wanted_depth or context):
        return _USUAL_PROMPT
    return length


def _depth_of_each_slot(flags: ServerFlags, context: int, wanted_depth: int | None) -> int:
    """Return how many tokens each of two slots can hold at the same time, with its reply."""
    # Unless the number of slots is given, the server lets them share their cells.
    slot_count = flags.number("--parallel")
    shares_cells = slot_count is None or slot_count < 1 or flags.is_switched_on("--kv-unified")
    cells = context if shares_cells else 2 * context
    if shares_cells and flags.number("--kv-unified-per-slot"):
        cells = flags.number("--ctx-size") or 2 * context
    return min(wanted_depth or context, context - _USUAL_REPLY, (cells - _SPARE_CELLS) // 2)


def _require_hold(driver: ScenarioDriver) -> None:
    """Raise `ScenarioNotShown` if requests can't be made to overlap on this server."""
    if not driver.can_hold_server():
        raise ScenarioNotShown(CANNOT_HOLD)
    if driver.context_size < _SMALLEST_CONTEXT:
        raise ScenarioNotShown(f"a context of {driver.context_size:,} tokens has no room for two requests")


def _require_that_all_overlapped(first_exchanges: list[Exchange]) -> None:
    if not all(exchange.reply.was_held for exchange in first_exchanges):
        raise ScenarioNotShown("a request ended before the next one could arrive")


def _play_joining(driver: ScenarioDriver, wanted_depth: int | None) -> None:
    """Have a request arrive while another generates, and one while another reads its prompt.

    On a server with one slot they wait in the queue.
    """
    _require_hold(driver)
    generating, _ = driver.send_overlapping(
        (driver.new_prompt(_SHORT_PROMPT), _USUAL_REPLY),
        (driver.new_prompt(_USUAL_PROMPT), _SHORT_REPLY),
        position=_SHORT_PROMPT + _GENERATED_BEFORE_HOLD,
    )
    long_length = _interrupted_prompt_length(driver.session.profile.flags, driver.context_size, wanted_depth)
    reading, _ = driver.send_overlapping(
        (driver.new_prompt(long_length), _SHORT_REPLY),
        (driver.new_prompt(_SHORT_PROMPT), _SHORT_REPLY),
        position=0,
        streamed=False,
    )

    _require_that_all_overlapped([generating, reading])
    batches = driver.decoded_batches(generating) + driver.decoded_batches(reading)
    if driver.slot_count > 1 and not any(batch.sequences > 1 for batch in batches):
        raise ScenarioNotShown("no batch held both requests")


def _play_hang_ups(driver: ScenarioDriver, wanted_depth: int | None) -> None:
    """Hang up in a reply and in a prompt, and send the next request to the same slot.

    A stream and a whole reply take their text from different state, so both are tried.
    """
    _require_hold(driver)
    # The user stops a streamed reply, and adds to the question.
    question = driver.new_prompt(_SHORT_PROMPT)
    stopped, _ = driver.send_overlapping(
        (question, _USUAL_REPLY),
        (question + driver.more_tokens(_USUAL_PROMPT - _SHORT_PROMPT), _SHORT_REPLY),
        position=_SHORT_PROMPT + _GENERATED_BEFORE_HOLD,
        hangs_up=True,
    )
    # A client gives up on a whole reply, and another conversation gets its slot.
    given_up, _ = driver.send_overlapping(
        (driver.new_prompt(_USUAL_PROMPT), _USUAL_REPLY),
        (driver.new_prompt(_SHORT_PROMPT), _SHORT_REPLY),
        position=_USUAL_PROMPT + _GENERATED_BEFORE_HOLD,
        hangs_up=True,
        streamed=False,
    )
    # A client gives up while its prompt is read, and tries again.
    long_length = _interrupted_prompt_length(driver.session.profile.flags, driver.context_size, wanted_depth)
    long_prompt = driver.new_prompt(long_length)
    retried, _ = driver.send_overlapping(
        (long_prompt, _USUAL_REPLY), (long_prompt, _SHORT_REPLY), position=0, hangs_up=True
    )
    _require_that_all_overlapped([stopped, given_up, retried])


def _play_deep_slots(driver: ScenarioDriver, wanted_depth: int | None) -> None:
    """Send a deep prompt while a deep slot generates, and keep that reply going until both slots generate."""
    if driver.slot_count == 1:
        raise ScenarioNotShown("the server has one slot")
    _require_hold(driver)
    profile = driver.session.profile
    depth = _depth_of_each_slot(profile.flags, driver.context_size, wanted_depth)

    # The first reply gains a step with each batch of the second prompt, whose end may take two batches more.
    steps = math.ceil(depth / _batch_size(profile.flags)) + 2
    tokens_in_a_step = _TOKENS_IN_A_DRAFTED_STEP if profile.draft or profile.speculation else 1
    first_reply_length = min(steps * tokens_in_a_step + _SHORT_REPLY, depth // 2)
    first_length = depth - first_reply_length
    second_length = first_length - _USUAL_REPLY
    if second_length < _USUAL_PROMPT:
        raise ScenarioNotShown(f"a depth of {depth:,} tokens has no room for two conversations")

    first, second = driver.send_overlapping(
        (driver.new_prompt(first_length), first_reply_length),
        (driver.new_prompt(second_length), _SHORT_REPLY),
        position=first_length,
    )
    _require_that_all_overlapped([first])
    rows = list(driver.session.capture.read_rows(first.span, "target"))
    last_of_first = max((row.offset for row in rows if first.owns_row(row)), default=0)
    # The rows of the second reply's tokens follow that of its prompt's last token.
    second_reply_rows = [row for row in rows if second.owns_row(row) and row.position >= second_length]
    if not any(row.offset < last_of_first for row in second_reply_rows):
        raise ScenarioNotShown("the first reply ended before the second began")
