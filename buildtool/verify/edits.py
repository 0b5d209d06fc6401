"""Reads from a series' diff which architectures, tensor types and operators it touches.

Names are all that is read: of files, of the functions around the changes and their callers, and in the changed
lines. They only pick what else to run, so a wrong guess costs time and can't change what a case shows.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from buildtool.models import fixtures
from buildtool.source.gitstore import GitStore

_MOST_USERS = 4
_CALL_DEPTH = 3
# As for git, a function starts at a line that is not indented.
_FUNCTION = re.compile(r"^(?=[A-Za-z_])[^(\n]*?(\w+)\s*\(", re.MULTILINE)
_MATRIX_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
_CONVERSIONS = ("GET_ROWS", "SET_ROWS", "CPY", *_MATRIX_PRODUCTS)
# Words in the names of files and functions that stand for operators.
_OTHER_NAMES = {
    r"mm[qf]|mmv[qf]|mmid|mul_mat|vec_dot|vecdotq|s?gem[mv]|tinyblas|tiled|repack|quants": _MATRIX_PRODUCTS,
    r"(de)?quantize|convert": _CONVERSIONS,
    r"fattn|flash_attn": ("FLASH_ATTN_EXT",),
    r"bin_?bcast|binary": ("ADD", "SUB", "MUL", "DIV", "REPEAT"),
    r"topk_moe": ("ARGSORT",),
    r"wkv6?": ("RWKV_WKV6",),
    r"wkv7?": ("RWKV_WKV7",),
    r"gla": ("GATED_LINEAR_ATTN",),
    r"tsembd": ("TIMESTEP_EMBEDDING",),
    r"dup": ("CPY", "CONT"),
}
# Words that stand for work on several GPUs.
_SEVERAL_GPUS = (
    r"all_?reduce|backend[-_]meta|backend_sched|nccl|peer"
    r"|tensor_split|split_mode|device_count|pipeline_parallel"
)


@dataclass(frozen=True)
class Edit:
    """One hunk."""

    path: str
    function: str  # the name of the one that git finds before it
    lines: str  # added and removed
    labels: str = ""  # the `case` labels that it stands under
    callers: str = ""  # the functions of its file that lead to its own

    @property
    def in_cuda(self) -> bool:
        return self.path.startswith("ggml/src/ggml-cuda/")

    @property
    def in_kernels(self) -> bool:
        return self.in_cuda or self.path.startswith(
            ("ggml/src/ggml-cpu/", "ggml/src/ggml-quants.", "ggml/src/ggml.c")
        )

    @property
    def in_shared_host_code(self) -> bool:
        """Whether it is outside the GPUs' back ends and the files of single architectures and types."""
        return not re.match(r"ggml/src/ggml-(?!cpu/)\w+/|ggml/src/ggml-quants|src/models/", self.path)

    @property
    def concerns_several_gpus(self) -> bool:
        text = f"{PurePath(self.path).stem} {self.function} {self.lines}"
        return bool(re.search(_whole(_SEVERAL_GPUS), text, re.IGNORECASE))

    def types(self) -> list[str]:
        """The types that its function and then its callers are named after, or else that its lines name.

        F32 and F16 don't count, since the kernels of every type name them. Nor does BF16 in a line, where
        it often stands beside those two.
        """
        quantized = [name for name in fixtures.QUANTS if "Q" in name or name == "MXFP4"]
        if own := _named([*quantized, "BF16"], self.function):
            return list(dict.fromkeys([*own, *_named(quantized, self.callers)]))
        return _named(quantized, self.lines)


def read(git: GitStore, old: str, new: str, paths: Collection[str]) -> list[Edit]:
    """The hunks between two trees, in those of the changed files that are among `paths`."""
    found = []
    for path in git.changes(old, new).keys() & paths:
        diff = git.text("diff-tree", "-p", "-U0", old, new, "--", f":(literal){path}")
        text = b"".join(git.read(new, git.files(new, path)).values()).decode("latin-1")
        words = _words_by_function(text)
        for start, heading, lines in re.findall(
            r"^@@ \S+ \+(\d+)\S* @@(.*)((?:\n[-+].*)*)", diff, re.MULTILINE
        ):
            before = "\n".join(text.split("\n")[: int(start)])
            names = _FUNCTION.findall(heading.strip())
            if re.match(r" \w+:(?!:)", heading):  # git takes a label for a function
                names = _FUNCTION.findall(before)
            edit = Edit(path, names[-1] if names else heading, lines)
            if edit.in_kernels:
                edit = replace(edit, labels=_labels(before), callers=_callers(words, edit.function))
            found.append(edit)
    return sorted(found, key=lambda edit: edit.path)


def _labels(before: str) -> str:
    """The last run of operators' `case` labels in the function that this text ends in."""
    function = before.rpartition("\n}")[2]
    runs: list[str] = re.findall(r"(?:\s*case GGML_\w*OP_\w+:)+", function)
    return runs[-1] if runs else ""


def _words_by_function(text: str) -> list[tuple[str, set[str]]]:
    parts = _FUNCTION.split(text)
    return [
        (name, set(re.findall(r"\w+", body))) for name, body in zip(parts[1::2], parts[2::2], strict=True)
    ]


def _callers(words: Sequence[tuple[str, set[str]]], function: str) -> str:
    found = {function}
    for _ in range(_CALL_DEPTH):
        found |= {name for name, used in words if used & found}
    return " ".join(sorted(found - {function}))


def architectures(git: GitStore, tree: str, edits: Sequence[Edit]) -> list[str]:
    """The architectures whose own file is edited, those that an edit names, and a few that use each edited base."""

    def matches(pattern: str, *paths: str) -> list[tuple[str, str]]:
        files = git.read(tree, git.files(tree, *paths))
        return [found for data in files.values() for found in re.findall(pattern, data.decode("latin-1"))]

    if not any(edit.path.startswith("src/") for edit in edits):
        return []
    names = dict(matches(r'\{\s*(LLM_ARCH_\w+)\s*,\s*"([^"]+)"', "src/llama-arch.cpp"))
    classes = matches(r"case (LLM_ARCH_\w+):\s*return new llama_model_(\w+)\(", "src/llama-model.cpp")
    by_stem = {_plain(name): name for name in names.values()}
    by_stem |= {_plain(stem): names[constant] for constant, stem in classes if constant in names}
    found = []
    for edit in edits:
        found += [names.get(constant) for constant in re.findall(r"LLM_ARCH_\w+", edit.lines)]
        if edit.path.startswith("src/models/"):
            stem = PurePath(edit.path).stem
            users = [stem]
            if stem.endswith("-base"):
                users = [
                    PurePath(path).stem for path, _ in git.grep(tree, stem.replace("-", "_"), "src/models")
                ]
            found += [by_stem[name] for name in dict.fromkeys(map(_plain, users)) if name in by_stem][
                :_MOST_USERS
            ]
    return list(dict.fromkeys(filter(None, found)))


def operators(ggml_h: str, edits: Iterable[Edit]) -> list[str]:
    """The operators of the edited kernels, as in ROPE, or MUL_MAT:q5_K where only that type is concerned."""
    known = set(re.findall(r"\bGGML_(?:UNARY_|GLU_)?OP_(?!NONE|COUNT\b|POOL_[MAC])(\w+)\s*[,=]", ggml_h))
    found = []
    for edit in edits:
        names = _operators_in(known, f"{edit.function} {PurePath(edit.path).stem}")
        names = names or _named(known, " ".join(re.findall(r"_OP_(\w+)", edit.lines + edit.labels)))
        names = names or _operators_in(known, f"{edit.callers} {edit.lines}")
        types = [_as_ggml_spells(name) for name in edit.types()]
        for name in names:
            if types and name in (*_CONVERSIONS, "FLASH_ATTN_EXT"):
                found += [f"{name}:{kind}" for kind in types]
            else:
                found.append(name)
    return sorted({name for name in found if name.partition(":")[0] not in found or ":" not in name})


def _operators_in(known: set[str], text: str) -> list[str]:
    others = [names for words, names in _OTHER_NAMES.items() if re.search(_whole(words), text, re.IGNORECASE)]
    return [*_named(known, text), *(name for names in others for name in names)]


def _named(names: Iterable[str], text: str) -> list[str]:
    """The names that the text holds, in any case and with or without their underscores. Longer ones go first."""
    found = []
    for name in sorted(names, key=lambda name: (-len(name), name)):
        text, count = re.subn(_whole(name.replace("_", "[_-]?")), " ", text, flags=re.IGNORECASE)
        if count:
            found.append(name)
    return found


def _whole(pattern: str) -> str:
    return rf"(?<![a-z0-9])(?:{pattern})(?![a-z0-9])"


def _plain(name: str) -> str:
    return re.sub(r"[-_.]", "", name)


def _as_ggml_spells(type_name: str) -> str:
    return type_name.lower().replace("_k", "_K")
