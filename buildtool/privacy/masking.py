"""Finding and hiding the secrets in a user's own files, before a report or a message quotes them.

Unlike a profile's settings, such text doesn't say which of its words are secret, so this goes by the
names that values are given, and by the forms of well-known tokens.
"""

import os
import re
from pathlib import PurePosixPath

from buildtool.privacy import redaction, vault

_CODE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".m", ".metal", ".cl", ".comp")
_FILE_OF_SECRETS = re.compile(
    r"(?i)\.env(\..*)?|.*\.(env|pem|keys?)|\.netrc|id_(rsa|ecdsa|ed25519)"
    r"|\.?([\w-]*[_-])?(keys?|token|secrets?|credentials|passwords?)(\.txt)?"
)
# A shorter value of an environment variable can't be told from the words of a program.
_MIN_VARIABLE_LENGTH = 8
_WELL_KNOWN_TOKEN = re.compile(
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
_ASSIGNMENT = re.compile(
    rf"""(?<!\w)(?P<name>[A-Za-z_][\w-]{{0,80}}+)["']?(?:\[\d*\])?[ \t]*(?::-|[:?]?=(?!=)|:(?!:))[ \t]*(?={_VALUE})"""
)
# A YAML list, with an item on each line, as llama-swap's apiKeys.
_YAML_LIST = re.compile(r"(?<!\w)(?P<name>\w{1,80}+):[ \t]*(?P<items>\[[^\]\n]*\]|(?:\n[ +-][ \t]*[-#] .*)+)")
_YAML_LIST_ITEM = re.compile(r"(?<=- )[^\n]+|(?<=[\[,])[^,\]\n]+")
# A definition in C, CMake or a Dockerfile.
_DEFINITION = re.compile(
    rf"(?:#[ \t]*define[ \t]+|\bset\(|\bENV |\bsetenv\(\")(?P<name>\w+)(?:\",)?[ \t]+{_VALUE}"
)
_VARIABLE_REFERENCE = re.compile(r"\$\{?\w+\}?")
# A line of a diff. The group is what may be shown of it: the first character, and any `NAME=`.
_DIFF_LINE = re.compile(r"(?m)^([ +-](?:(?:export )?[A-Z_][A-Z0-9_]*=(?=[^=\n]))?).+")

_Span = tuple[int, int]


def mask_diff(path: str, diff: str) -> str:
    """Return the diff of one file with its secrets hidden. It keeps its lines, and their first characters."""
    file = PurePosixPath(path)
    if _FILE_OF_SECRETS.fullmatch(file.name):
        return _DIFF_LINE.sub(rf"\1{vault.HIDDEN}", diff)
    return _hide_secrets(diff, is_code=file.suffix in _CODE_SUFFIXES)


def mask_script(script: str) -> str:
    """Return a command line or a part of a script with its secrets hidden."""
    return _hide_secrets(script, is_code=False)


def _hide_secrets(content: str, *, is_code: bool) -> str:
    """Return text with its secrets hidden, and with the user's home folder written as `~`."""
    content = _hide_spans(content, _find_named_secrets(content, is_code=is_code))
    content = _PRIVATE_KEY.sub(_hide_private_key, content)
    content = _WELL_KNOWN_TOKEN.sub(vault.HIDDEN, content)
    for name, value in os.environ.items():
        if redaction.is_secret_name(name) and len(value) >= _MIN_VARIABLE_LENGTH and "\n" not in value:
            content = content.replace(value, vault.HIDDEN)
    home = os.path.expanduser("~")
    if len(home) > 1:
        content = re.sub(rf"(?<![\w/]){re.escape(home)}/", "~/", content)
    return "\n".join(redaction.redact(vault.hide_echoed_secrets(line)) for line in content.split("\n"))


def _find_named_secrets(content: str, *, is_code: bool) -> list[_Span]:
    """Return the positions of the values whose flag, variable or key says that they are secret."""
    spans = []
    for pattern in (_AFTER_FLAG, _AFTER_BEARER, _ASSIGNMENT, _DEFINITION):
        for match in pattern.finditer(content):
            value_group = "bare" if match["bare"] else "quoted"
            is_reference = _VARIABLE_REFERENCE.fullmatch(match[value_group])
            if _is_secret_value(match, is_code=is_code) and not is_reference:
                spans.append(match.span(value_group))
    for yaml_list in _YAML_LIST.finditer(content):
        if not is_code and redaction.is_credential_name(yaml_list["name"]):
            items = _YAML_LIST_ITEM.finditer(content, *yaml_list.span("items"))
            spans += (item.span() for item in items)
    return spans


def _is_secret_value(match: re.Match[str], *, is_code: bool) -> bool:
    """Return whether the value of a matched name and value is a secret."""
    name = match["name"]
    if match.re is _AFTER_BEARER:
        return True
    # In code, only a string literal can be a secret.
    if is_code and match.re is not _AFTER_FLAG and match["bare"]:
        return False
    # In a list of flags such as {"--hf-token", "-hft"}, the next string is no value.
    if is_code and match.re is _AFTER_FLAG and (match["quoted"] or "").startswith("-"):
        return False
    if name in ("-hft", "--connect-code"):
        return True
    if re.search(r"(?i)[_-](file|path)$", name):
        return False
    # In llama.cpp's code, `token` and `key` alone are everyday words.
    if is_code and not name.isupper():
        return redaction.is_credential_name(name)
    return redaction.is_credential_name(name) or redaction.is_secret_name(name.replace("-", "_"))


def _hide_private_key(match: re.Match[str]) -> str:
    heading, body = match.groups()
    # The first character of a line stays, since in a diff it is the + or -.
    return heading + re.sub(r"(?m)(?<!^)[\w+/=]{4,}", vault.HIDDEN, body)


def _hide_spans(content: str, spans: list[_Span]) -> str:
    """Return text with each of these ranges replaced by asterisks. The ranges may overlap."""
    pieces = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [content[position:start], vault.HIDDEN]
        position = max(position, end)
    return "".join([*pieces, content[position:]])
