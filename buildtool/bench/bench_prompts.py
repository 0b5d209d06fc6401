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
WARM_UP_PROMPT = (
    "Name some birds that winter by the sea, and say for each what it eats and where it nests in spring."
)


@dataclass(frozen=True)
class BenchPrompt:
    """A prompt's text, with the name that labels its rows in a report."""

    name: str
    text: str


def load_prompts(names: Sequence[str]) -> list[BenchPrompt]:
    """Return a prompt for each name, which is that of a shipped prompt or of a file. No name means all shipped ones."""
    loaded: list[BenchPrompt] = []
    hint = f"Give --prompt {user_prompts.PROMPT_FILE_DESCRIPTION}, or one of: {', '.join(SHIPPED_PROMPTS)}."
    for name in dict.fromkeys(names or SHIPPED_PROMPTS):
        path = Path(os.path.expanduser(name))
        taken_labels = {ALL_PROMPTS, *(prompt.name for prompt in loaded)}
        label = path.stem
        while label in taken_labels:
            label += "+"
        content = SHIPPED_PROMPTS[name] if name in SHIPPED_PROMPTS else user_prompts.read_prompt(path, hint)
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
