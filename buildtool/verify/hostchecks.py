"""Small profiles that use the host code which a recipe's own may not: the API, samplers, experts, other drafts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool import store
from buildtool.server.profile import Profile
from buildtool.source.gitstore import GitStore
from buildtool.verify import api, scenarios
from buildtool.verify.scenarios import Scenario

_CONTEXT = 1024  # of a slot, at least
_EDITED_TURN = scenarios.edited_turn(_CONTEXT)
_TREE_TEMPLATE = "models/templates/Qwen3.5-4B.jinja"
# The server has no parser for this template and has to derive one. Its turns begin with white space.
_UNKNOWN_TEMPLATE = r"""
{%- for message in messages -%}
    {{- "\n<|im_start|>" + message.role + "\n" -}}
    {%- if message.reasoning_content -%}
        {{- "<think>\n" + message.reasoning_content + "\n</think>\n\n" -}}
    {%- endif -%}
    {{- (message.content or "") + "<|im_end|>" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- "\n<|im_start|>assistant\n<think>\n" -}}
{%- endif -%}
"""


@dataclass(frozen=True)
class HostCheck:
    name: str
    target: str  # a fixture
    draft: str | None
    args: str
    scenarios: tuple[Scenario, ...]
    template: str | None = None  # in place of the served models' chat template

    @property
    def flags(self) -> Iterator[str]:
        return (word for word in self.args.split() if word.startswith("-"))


# Each --spec-draft-p-min ends about one draft token in ten, so that a draft's probabilities count too.
CHECKS = (
    HostCheck(
        "host-api",
        "tiny",
        None,
        "-c 3072 -np 2 -ub 32 -t 1 -fa off --jinja --context-shift --cache-reuse 8 --metrics --slot-save-path . "
        r"--reverse-prompt zz\x41\n\tz",
        (api.SAMPLERS, api.STOPS, api.CHAT, api.ENDPOINTS, api.TOOLS, api.SHIFTS, scenarios.slots(_CONTEXT)),
    ),
    HostCheck(
        "host-browser",
        "tiny",
        None,
        f"-c 1024 -np 1 -ub 32 -t 1 --jinja --cors-origins {api.ALLOWED_ORIGIN}",
        (api.ACCESS, api.CHAT),
        _UNKNOWN_TEMPLATE,
    ),
    HostCheck(
        "host-mtp",
        "tiny_hybrid",
        None,
        "--kv-unified-per-slot 1024 -np 2 --kv-unified -ub 32 -t 1 -ctk q4_0 -ctv q4_0 -ctkd q8_0 -ctvd q8_0 "
        "--jinja --backend-sampling --spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0.19",
        (api.CHAT, _EDITED_TURN, scenarios.resumed_turn(_CONTEXT), scenarios.slots(_CONTEXT)),
    ),
    HostCheck(
        "host-ngram",
        "tiny_hybrid",
        "tiny_dflash2",
        "-c 1024 -np 1 -ub 32 -t 1 --jinja --reasoning off --top-k 4 --presence-penalty 1.5 "
        "--spec-type draft-dflash,ngram-mod --spec-draft-n-min 2 --spec-draft-n-max 3 "
        "--spec-ngram-mod-n-match 1 --spec-ngram-mod-n-min 2 --spec-ngram-mod-n-max 6",
        (api.STOPS, api.CHAT, _EDITED_TURN),
    ),
    HostCheck(
        "host-draft",
        "tiny_hybrid",
        "tiny_hybrid+seed=1",
        "-c 1024 -np 1 -ub 32 -t 1 --spec-type draft-simple --spec-draft-n-max 2 --spec-draft-p-min 0.19",
        (_EDITED_TURN,),
    ),
    HostCheck(
        "host-dflash",
        "tiny_hybrid",
        "tiny_dflash",
        "-c 1024 -np 1 -ub 32 -t 1 --spec-type draft-dflash --spec-draft-n-max 4 --spec-draft-p-min 0.33 "
        "--no-spec-draft-backend-sampling",
        (_EDITED_TURN,),
    ),
)


def chat_template(git: GitStore, tree: str, served: Sequence[Profile]) -> Path | None:
    """Return a file with the template of the first served model that has one, or else the tree's for Qwen3.5."""
    own = [profile.target.header.metadata.get("tokenizer.chat_template") for profile in served]
    texts = [text.encode(errors="surrogateescape") for text in own if isinstance(text, str)]
    texts += git.read(tree, git.files(tree, _TREE_TEMPLATE)).values()
    return template_file(texts[0]) if texts else None


def template_file(text: bytes) -> Path:
    """Return a file of the store that holds this template."""
    path = store.hold(store.folder("fixtures", "templates") / f"{store.digest(text.hex())[:24]}.jinja")
    with store.replacing(path) as partial:
        partial.write_bytes(text)
    return path
