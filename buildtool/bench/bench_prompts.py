"""The prompts that a benchmark sends, and turning them into tokens."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import events
from buildtool.bench.bench_report import ALL_PROMPTS
from buildtool.errors import UsageError
from buildtool.server.client import ServerClient
from buildtool.verify.cases import user_prompts

SHIPPED_PROMPTS = {
    # Open-ended, so that a draft is right about as often as in real use.
    "realistic": (
        "Our nightly job loads about forty million order rows into PostgreSQL and then rebuilds three summary "
        "tables. It used to take twenty minutes and now takes three hours, though the data has only doubled. "
        "Nothing in the job has changed, but another team has added indexes and a logical replica. Explain the "
        "likely causes, say how you would tell them apart, and propose a plan that we can try this week."
    ),
    # Close to the best case for speculation.
    "predictable": (
        "Continue this list in exactly the same form, up to row 500, and write nothing else.\n"
        + "".join(f"row {n}: status is ready, next is row {n + 1}\n" for n in range(1, 9))
    ),
}
# Drafts differ most from one kind of text to the next, so telling two apart takes many kinds.
VARIED_PROMPTS = SHIPPED_PROMPTS | {
    "code": (
        "Write a Python class for a cache with a size limit, which evicts the entry that was used least recently "
        "and lets each entry expire. Add type hints, and tests for the corner cases."
    ),
    "arithmetic": (
        "A tank holds 2,400 litres. One pipe fills it in 40 minutes, a second in 60, and a drain empties it in 48. "
        "All three are open for 15 minutes, and then the drain is closed. When is the tank full? Show each step."
    ),
    "story": "Write the opening of a story in which a ferry's cook finds that the ship changed course at night.",
    "json": (
        "Give a JSON array of twelve invented library books. Each has a title, an author, a year, a shelf mark, "
        "a list of subjects and whether it is on loan. Write nothing but the JSON."
    ),
    "german": (
        "Erkläre ausführlich, wie eine Wärmepumpe funktioniert, und wann sie sich in einem alten Haus lohnt."
    ),
    "advice": (
        "I have three weeks to prepare for my first long walk in the hills, and I sit at a desk all day. "
        "What should I do each week, what should I buy, and which mistakes do beginners make?"
    ),
}
VARIED_SET = "varied"  # in place of a prompt's name, it stands for all of those
WARM_UP_PROMPT = (
    "Name some birds that winter by the sea, and say for each what it eats and where it nests in spring."
)


@dataclass(frozen=True)
class BenchPrompt:
    """A prompt's text, with the name that labels its rows in a report."""

    name: str
    text: str


def load_prompts(names: Sequence[str]) -> list[BenchPrompt]:
    """Return a prompt for each name of a shipped prompt, of their set or of a file. No name means the usual two."""
    loaded: list[BenchPrompt] = []
    shipped_names = ", ".join([*VARIED_PROMPTS, VARIED_SET])
    hint = f"Give --prompt {user_prompts.PROMPT_FILE_DESCRIPTION}, or one of: {shipped_names}."
    single_names: list[str] = []
    for name in names or SHIPPED_PROMPTS:
        single_names += VARIED_PROMPTS if name == VARIED_SET and not os.path.isfile(name) else [name]
    for name in dict.fromkeys(single_names):
        path = Path(os.path.expanduser(name))
        taken_labels = {ALL_PROMPTS, *(prompt.name for prompt in loaded)}
        label = path.stem
        while label in taken_labels:
            label += "+"
        # A user's file that is called `code` or `story` is not hidden by the shipped prompt of that name.
        is_shipped = name in SHIPPED_PROMPTS or (name in VARIED_PROMPTS and not os.path.isfile(name))
        content = VARIED_PROMPTS[name] if is_shipped else user_prompts.read_prompt(path, hint)
        loaded.append(BenchPrompt(label, content))
    return loaded


def encode_prompt(
    client: ServerClient, prompt: BenchPrompt, max_tokens: int | None, *, chat: bool
) -> list[int]:
    """Return a prompt's tokens. To fit `max_tokens` its text is cut, so that the chat template stays whole."""

    def tokenize_message(content: str) -> list[int]:
        return client.tokenize(client.apply_chat_template(content) if chat else content)

    tokens = tokenize_message(prompt.text)
    if max_tokens is None:
        return tokens
    if len(tokens) < max_tokens:
        events.warn(
            f"The prompt {prompt.name} has only {len(tokens):,} tokens, and is not padded to {max_tokens:,}."
        )
    text_tokens = client.tokenize(prompt.text, special=False)
    while len(tokens) > max_tokens:
        excess = len(tokens) - max_tokens
        text_tokens = text_tokens[:-excess]
        if not text_tokens:
            raise UsageError(
                f"A prompt of {max_tokens} tokens leaves no room beside the chat template.",
                "Raise --prompt-tokens, or add --raw.",
                id="prompt-tokens-too-few",
            )
        tokens = tokenize_message(client.detokenize(text_tokens))
    return tokens
