"""Comparing an ordinary draft's vocabulary with its target's, as common_speculative_are_compatible does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from buildtool.models.gguf_header import GgufHeader
from buildtool.models.gguf_values import FREE_TOKENS

MAX_SIZE_DIFFERENCE = 128  # the tokens by which two vocabularies' sizes may differ


@dataclass(frozen=True)
class _TokenizerSettings:
    """The settings of a tokenizer that the server compares. None stands for a setting that is not known."""

    kind: str | None = None
    add_bos: bool | None = None
    add_eos: bool | None = None
    bos: int | None = None
    eos: int | None = None


_NO_TOKEN = -1
_BPE = _TokenizerSettings("BPE", False, False, 11, 11)
# What llama-vocab.cpp assumes for each tokenizer.ggml.model, where a file says no more.
_DEFAULTS = {
    "llama": _TokenizerSettings("SPM", True, False, 1, 2),
    "bert": _TokenizerSettings("WPM", True, False, 101, _NO_TOKEN),
    "t5": _TokenizerSettings("UGM", False, True, _NO_TOKEN, 1),
    "rwkv": _TokenizerSettings("RWKV", False, False, _NO_TOKEN, _NO_TOKEN),
    "gemma4": _TokenizerSettings("BPE", True, False, _NO_TOKEN, _NO_TOKEN),
    "gpt2": _BPE,
    "hybriddna": _BPE,
    "whitespace": _BPE,
}
# Under these values of tokenizer.ggml.pre, BPE adds a BOS unless the file says not to.
_BOS_BY_DEFAULT = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2"),
    *("tekken", "pixtral", "tekken-num3", "chameleon", "nemotron-3.5-embed"),
)
# Under these, it adds a BOS whatever the file says.
_BOS_ALWAYS = ("gemma4", "granite-embed-multi-311m")


def find_differences(target: GgufHeader, draft: GgufHeader) -> Iterator[str]:
    """Yield each reason for which the server would not speculate with this pair."""
    target_settings = _read_tokenizer_settings(target)
    draft_settings = _read_tokenizer_settings(draft)
    compared: list[tuple[str, object, object]] = [
        ("kind of vocabulary", target_settings.kind, draft_settings.kind),
        ("add_bos_token", target_settings.add_bos, draft_settings.add_bos),
        ("add_eos_token", target_settings.add_eos, draft_settings.add_eos),
    ]
    if target_settings.add_bos:
        compared.append(("BOS token", target_settings.bos, draft_settings.bos))
    if target_settings.add_eos:
        compared.append(("EOS token", target_settings.eos, draft_settings.eos))
    target_size = len(target.tokens)
    draft_size = len(draft.tokens)
    if target_size and draft_size and abs(target_size - draft_size) > MAX_SIZE_DIFFERENCE:
        compared.append(("vocabulary size", target_size, draft_size))

    for what, target_value, draft_value in compared:
        if None not in (target_value, draft_value) and target_value != draft_value:
            yield f"The draft's {what} is {draft_value}, and the target's is {target_value}."
    if difference := describe_first_different_token(target, draft):
        yield difference


def describe_first_different_token(target: GgufHeader, draft: GgufHeader) -> str | None:
    """Describe the first token that both vocabularies have with different text, or return None if there is none."""
    if target.tokens.digest == draft.tokens.digest:
        return None
    text_pairs = zip(target.read_token_texts(), draft.read_token_texts(), strict=False)
    for token_id, (target_text, draft_text) in enumerate(text_pairs):
        if token_id >= FREE_TOKENS and target_text != draft_text:
            return (
                f"The draft's vocabulary has {len(draft.tokens)} tokens and the target's {len(target.tokens)}, "
                f"but not the same ones: token {token_id} is {_quote_token(draft_text)} in the draft, "
                f"and {_quote_token(target_text)} in the target."
            )
    return None


def count_text_tokens_from(model: GgufHeader, first_id: int) -> int:
    """Count the tokens from this id on that text can hold: not padding such as [PAD7], nor <special> tokens."""
    texts = islice(model.read_token_texts(), first_id, None)
    return sum(not text.startswith((b"[", b"<")) for text in texts)


def _quote_token(text: bytes) -> str:
    return repr(text[:40].decode(errors="replace"))


def _read_tokenizer_settings(model: GgufHeader) -> _TokenizerSettings:
    """Return the settings that llama.cpp ends up with: those in the file, or else the tokenizer's defaults."""

    def read_value(key: str) -> object:
        return model.metadata.get(f"tokenizer.ggml.{key}")

    def read_switch(key: str, default: bool | None) -> bool | None:
        value = read_value(key)
        return value if isinstance(value, bool) else default

    def read_token_id(key: str, default: int | None) -> int | None:
        value = read_value(key)
        return value if isinstance(value, int) and 0 <= value < len(model.tokens) else default

    tokenizer = read_value("model")
    pre_tokenizer = read_value("pre")
    defaults = _TokenizerSettings()
    if isinstance(tokenizer, str):
        defaults = _DEFAULTS.get(tokenizer, _TokenizerSettings(tokenizer))
    if defaults == _BPE and pre_tokenizer in _BOS_BY_DEFAULT:
        defaults = replace(defaults, add_bos=True)
    always_adds_bos = tokenizer == "gemma4" or (defaults.kind == "BPE" and pre_tokenizer in _BOS_ALWAYS)
    return _TokenizerSettings(
        kind=defaults.kind,
        add_bos=always_adds_bos or read_switch("add_bos_token", defaults.add_bos),
        add_eos=read_switch("add_eos_token", defaults.add_eos),
        bos=read_token_id("bos_token_id", defaults.bos),
        eos=read_token_id("eos_token_id", defaults.eos),
    )
