"""Small profiles that run host code which a recipe's own profiles may not reach.

They cover the API, the samplers, experts and other kinds of draft.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool.recipe.serverflags import ServerFlags
from buildtool.server.profile import ServerProfile
from buildtool.source.gitstore import GitStore
from buildtool.state import store
from buildtool.verify.cases import api_scenarios, overlap_scenarios, scenarios
from buildtool.verify.cases.scenarios import Scenario

# Each slot of these profiles holds at least this many tokens.
_SLOT_CONTEXT = 1024
_EDITED_TURN = scenarios.edited_turn_scenario(_SLOT_CONTEXT)
_RESUMED_TURN = scenarios.resumed_turn_scenario(_SLOT_CONTEXT)
_SLOTS = scenarios.slots_scenario(_SLOT_CONTEXT)
_JOINING = overlap_scenarios.joining_scenario(ServerFlags(), _SLOT_CONTEXT, None)
_HANG_UPS = overlap_scenarios.hang_ups_scenario(ServerFlags(), _SLOT_CONTEXT, None)
_DEEP_SLOTS = overlap_scenarios.deep_slots_scenario(ServerFlags.parse(["-np", "2"]), _SLOT_CONTEXT, None)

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
    """A profile on tiny models, with the scenarios that are played on it."""

    name: str
    # The target and the draft are names of fixtures.
    target: str
    draft: str | None
    args: str
    scenarios: tuple[Scenario, ...]
    # A chat template to use in place of that of the served models.
    template: str | None = None

    @property
    def flags(self) -> Iterator[str]:
        """Return the names of the flags in `args`, without their values."""
        return (word for word in self.args.split() if word.startswith("-"))


# Each --spec-draft-p-min ends about one draft token in ten, so that a draft's probabilities count too.
HOST_CHECKS = (
    HostCheck(
        "host-api",
        "tiny",
        None,
        "-c 3072 -np 2 -b 256 -ub 32 -t 1 -fa off --jinja --context-shift --cache-reuse 8 --metrics "
        r"--slot-save-path . --reverse-prompt zz\x41\n\tz",
        (
            api_scenarios.SAMPLERS,
            api_scenarios.STOPS,
            api_scenarios.CHAT,
            api_scenarios.ENDPOINTS,
            api_scenarios.TOOLS,
            api_scenarios.SHIFTS,
            _SLOTS,
            _JOINING,
            _HANG_UPS,
            _DEEP_SLOTS,
        ),
    ),
    HostCheck(
        "host-browser",
        "tiny",
        None,
        f"-c 1024 -np 1 -ub 32 -t 1 --jinja --cors-origins {api_scenarios.ALLOWED_ORIGIN}",
        (api_scenarios.ACCESS, api_scenarios.CHAT),
        _UNKNOWN_TEMPLATE,
    ),
    HostCheck(
        "host-mtp",
        "tiny_hybrid",
        None,
        "--kv-unified-per-slot 1024 -np 2 --kv-unified -ub 32 -t 1 -ctk q4_0 -ctv q4_0 -ctkd q8_0 -ctvd q8_0 "
        "--jinja --backend-sampling --spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0.19",
        (api_scenarios.CHAT, _EDITED_TURN, _RESUMED_TURN, _SLOTS, _JOINING, _HANG_UPS, _DEEP_SLOTS),
    ),
    HostCheck(
        "host-ngram",
        "tiny_hybrid",
        "tiny_dflash2",
        "-c 1024 -np 1 -ub 32 -t 1 --jinja --reasoning off --top-k 4 --presence-penalty 1.5 "
        "--spec-type draft-dflash,ngram-mod --spec-draft-n-min 2 --spec-draft-n-max 3 "
        "--spec-ngram-mod-n-match 1 --spec-ngram-mod-n-min 2 --spec-ngram-mod-n-max 6",
        (api_scenarios.STOPS, api_scenarios.CHAT, _EDITED_TURN, _JOINING, _HANG_UPS),
    ),
    HostCheck(
        "host-draft",
        "tiny_hybrid",
        "tiny_hybrid+seed=1",
        "-c 1024 -np 1 -ub 32 -t 1 --spec-type draft-simple --spec-draft-n-max 2 --spec-draft-p-min 0.19",
        (_EDITED_TURN, _HANG_UPS),
    ),
    # The target is its own draft, so that most drafts are accepted whole.
    HostCheck(
        "host-accepted",
        "tiny",
        "tiny",
        "-c 1024 -np 1 -ub 32 -t 1 --spec-type draft-simple --spec-draft-n-max 2 --spec-draft-p-min 0",
        (api_scenarios.PENALTIES,),
    ),
    HostCheck(
        "host-dflash",
        "tiny_hybrid",
        "tiny_dflash",
        "-c 1024 -np 1 -ub 32 -t 1 --spec-type draft-dflash --spec-draft-n-max 4 --spec-draft-p-min 0.33 "
        "--no-spec-draft-backend-sampling",
        (_EDITED_TURN,),
    ),
    # Half of these tokens' ids need more than 16 bits, and some need more than 17.
    HostCheck(
        "host-vocabulary",
        "tiny_hybrid+vocab=140000",
        "tiny_dflash2+vocab=140000",
        "-c 1024 -np 1 -ub 32 -t 1 --spec-type draft-dflash --spec-draft-n-max 2",
        (api_scenarios.VOCABULARY, _RESUMED_TURN),
    ),
)


def choose_chat_template(git: GitStore, tree: str, served_profiles: Sequence[ServerProfile]) -> Path | None:
    """Return a file with the chat template of the first served model that has one.

    If no model has one, the file has the tree's template for Qwen3.5. Return None if the tree lacks that too.
    """
    templates = []
    for profile in served_profiles:
        template = profile.target.header.metadata.get("tokenizer.chat_template")
        if isinstance(template, str):
            templates.append(template.encode(errors="surrogateescape"))
    templates += git.read_files(tree, git.list_files(tree, _TREE_TEMPLATE)).values()
    if not templates:
        return None
    return store_chat_template(templates[0])


def store_chat_template(template: bytes) -> Path:
    """Write a chat template to a file of the store, and return the file."""
    name = f"{store.digest_json(template.hex())[:24]}.jinja"
    path = store.mark_in_use(store.make_folder("fixtures", "templates") / name)
    with store.atomic_write(path) as partial:
        partial.write_bytes(template)
    return path
