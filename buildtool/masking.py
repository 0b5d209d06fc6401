"""Hiding the secrets in a user's own files, before a report or a message quotes them.

Unlike a profile's settings, such text doesn't say which of its words are secret, so this goes by the
names that values are given, and by the forms of well-known tokens.
"""

import os
import re
from pathlib import PurePosixPath

from buildtool import text, vault

_CODE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".m", ".metal", ".cl", ".comp")
_FILE_OF_SECRETS = re.compile(
    r"(?i)\.env(\..*)?|.*\.(env|pem|keys?)|\.netrc|id_(rsa|ecdsa|ed25519)"
    r"|\.?([\w-]*[_-])?(keys?|token|secrets?|credentials|passwords?)(\.txt)?"
)
_SHORTEST_VARIABLE = 8  # A shorter value of the shell can't be told from the words of a program.
_TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-[\w-]{20,}|AKIA[A-Z0-9]{16})"
)
_PRIVATE_KEY = re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)(.*?)(?=-----END |\Z)", re.DOTALL)
_QUOTED = r"""(?P<quote>["'])(?P<quoted>(?:\\.|(?!(?P=quote))[^\\\n])+)(?P=quote)"""
_VALUE = rf"""(?:{_QUOTED}|(?P<bare>[^\s"'\\]+))"""
_AFTER_FLAG = re.compile(
    rf"""(?<![\w-])(?P<name>-hft|--[\w-]{{1,60}})(?:["'],[ \t]*|=|[ \t]+(?:\\\n[ +-]?[ \t]*)?)(?!-){_VALUE}"""
)
_AFTER_BEARER = re.compile(r"(?P<name>\bBearer) (?P<bare>[\w.~+/=-]{6,})")
_ASSIGNED = re.compile(
    rf"""(?<!\w)(?P<name>[A-Za-z_][\w-]{{0,80}}+)["']?(?:\[\d*\])?[ \t]*(?::-|[:?]?=(?!=)|:(?!:))[ \t]*(?={_VALUE})"""
)
# A YAML list, with an item on each line, as llama-swap's apiKeys.
_LISTED = re.compile(r"(?<!\w)(?P<name>\w{1,80}+):[ \t]*(?P<items>\[[^\]\n]*\]|(?:\n[ +-][ \t]*[-#] .*)+)")
_ITEM = re.compile(r"(?<=- )[^\n]+|(?<=[\[,])[^,\]\n]+")
_DEFINED = re.compile(
    rf"(?:#[ \t]*define[ \t]+|\bset\(|\bENV |\bsetenv\(\")(?P<name>\w+)(?:\",)?[ \t]+{_VALUE}"
)


def mask_diff(path: str, diff: str) -> str:
    """Return the diff of one file with its secrets hidden. It keeps its lines, and their first characters."""
    name = PurePosixPath(path)
    if _FILE_OF_SECRETS.fullmatch(name.name):
        return re.sub(
            r"(?m)^([ +-](?:(?:export )?[A-Z_][A-Z0-9_]*=(?=[^=\n]))?).+", rf"\1{vault.HIDDEN}", diff
        )
    return _mask(diff, is_code=name.suffix in _CODE_SUFFIXES)


def mask_script(script: str) -> str:
    """Return a command line or a part of a script with its secrets hidden."""
    return _mask(script, is_code=False)


def _mask(content: str, *, is_code: bool) -> str:
    """In code only a string can be a secret, and `token` or `key` alone is a word of the trade."""

    def is_secret(match: re.Match[str]) -> bool:
        name = match["name"]
        if match.re is _AFTER_BEARER:
            return True
        if is_code and match.re is not _AFTER_FLAG and match["bare"]:
            return False
        if is_code and match.re is _AFTER_FLAG and (match["quoted"] or "").startswith("-"):
            return False
        if name in ("-hft", "--connect-code"):
            return True
        if re.search(r"(?i)[_-](file|path)$", name):
            return False
        if is_code and not name.isupper():
            return text.is_credential(name)
        return text.is_credential(name) or text.is_secret(name.replace("-", "_"))

    spans = []
    for pattern in (_AFTER_FLAG, _AFTER_BEARER, _ASSIGNED, _DEFINED):
        for match in filter(is_secret, pattern.finditer(content)):
            group = "bare" if match["bare"] else "quoted"
            if not re.fullmatch(r"\$\{?\w+\}?", match[group]):
                spans.append(match.span(group))
    for listed in _LISTED.finditer(content):
        if not is_code and text.is_credential(listed["name"]):
            spans += (item.span() for item in _ITEM.finditer(content, *listed.span("items")))
    content = _hide_spans(content, spans)
    content = _PRIVATE_KEY.sub(
        lambda key: key[1] + re.sub(r"(?m)(?<!^)[\w+/=]{4,}", vault.HIDDEN, key[2]), content
    )
    content = _TOKEN.sub(vault.HIDDEN, content)
    for name, value in os.environ.items():
        if text.is_secret(name) and len(value) >= _SHORTEST_VARIABLE and "\n" not in value:
            content = content.replace(value, vault.HIDDEN)
    if len(home := os.path.expanduser("~")) > 1:
        content = re.sub(rf"(?<![\w/]){re.escape(home)}/", "~/", content)
    return "\n".join(text.redact(vault.without_echoes(line)) for line in content.split("\n"))


def _hide_spans(content: str, spans: list[tuple[int, int]]) -> str:
    pieces = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [content[position:start], vault.HIDDEN]
        position = max(position, end)
    return "".join([*pieces, content[position:]])
