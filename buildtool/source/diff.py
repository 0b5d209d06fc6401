"""Reading unified diffs as people save them, and writing them back in the one form that git applies."""

import codecs
import itertools
import re
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field

from buildtool import text
from buildtool.errors import NotTextError

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_ENCODED_MAIL = re.compile(r"Content-Transfer-Encoding: *(base64|quoted-printable)", re.IGNORECASE)
_MODE = re.compile(r"(old mode|new mode|new file mode|deleted file mode) \d+$")
_MOVE = re.compile(r"(rename|copy) (from|to) (.+)")
_BINARY = re.compile(r"GIT binary patch|(literal|delta) \d+|[A-Za-z]\S+|")
_FORMAT_PATCH = re.compile(r"From [0-9a-f]{40} ")
_EPOCH = re.compile(r"\s(1970-01-01|1969-12-31) \d\d:\d\d:00")  # how `diff -N` marks a missing file
_STAMP = re.compile(r"\t.*|\s+\d{4}-\d\d-\d\d \d\d:.*")
_BACKUP = re.compile(r"(\.(orig|old|bak|new)|~)$")
_NAMES = re.compile(r'diff --git ("(?:\\.|[^"\\])*"|.+?) ("(?:\\.|[^"\\])*"|b/.+|\S+)$')

Paths = tuple[str | None, str | None]  # a file's old and new path; None is no file


class DiffError(Exception):
    """The text is not a usable diff."""


@dataclass
class Hunk:
    header: str
    lines: list[str] = field(default_factory=list)  # each with its marker: space, +, - or backslash


@dataclass
class FileDiff:
    """The change to one file. Names are as written, with any prefix; None is no file."""

    old: str | None
    new: str | None
    from_git: bool
    headers: list[str] = field(default_factory=list)  # modes and blob hashes
    move: str | None = None  # rename or copy; its names have no prefix
    hunks: list[Hunk] = field(default_factory=list)
    binary: list[str] = field(default_factory=list)


def normalize(data: bytes) -> bytes:
    """Undo what saving did to the whole file. A CR in hunks alone belongs to the patched file, and stays."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if (
        b"+++ " not in data and b"diff --git " not in data
    ):  # a diff that can be read as bytes is never decoded
        with suppress(NotTextError):  # it is then refused as a file that holds no diff
            data = text.to_utf8(data, "The patch")
    if b"\n" not in data:
        data = data.replace(b"\r", b"\n")
    if re.search(rb"^\x1b\[[\d;]*m(@@|diff) ", data, re.MULTILINE):  # saved from `git diff --color`
        data = re.sub(rb"\x1b\[[\d;]*m", b"", data)
    if re.search(rb"^(\+\+\+|diff --git) .*\r$", data, re.MULTILINE):
        data = data.replace(b"\r\n", b"\n")
    return data.removesuffix(b"\n") + b"\n"


def parse(data: bytes) -> list[FileDiff]:
    """Return every file's diff, in order. Mail headers, messages and signatures are passed over."""
    # Latin-1 maps bytes to characters one to one, so hunks keep their encoding.
    lines = normalize(data).decode("latin-1").split("\n")[:-1]
    for line in lines:
        if encoded := _ENCODED_MAIL.match(line):
            raise DiffError(f"a mail is encoded as {encoded[1]}; run git am on it, then git format-patch")
    starts = [0, *(at for at, line in enumerate(lines) if line.startswith("Subject: ")), len(lines)]
    return [diff for start, end in itertools.pairwise(starts) for diff in _mail(lines, start, end)]


def _mail(lines: list[str], at: int, end: int) -> list[FileDiff]:
    """Return the diffs of one mail, without those that its message quotes. Text with no subject is no mail."""
    in_message = _line(lines, at).startswith("Subject: ")
    by_format_patch = any(_FORMAT_PATCH.match(line) for line in lines[max(0, at - 5) : at])
    if in_message and (rule := _diffstat_rule(lines, at, end)):
        at, in_message = rule, False
    diffs: list[FileDiff] = []
    above_rule: list[FileDiff] = []
    last_end = at
    while at < end:
        if lines[at].startswith("diff --git ") or _starts_file(lines, at):
            if in_message and by_format_patch and diffs and at > last_end:
                raise DiffError(f"line {at + 1}: the diff before may be a quote; export it without --no-stat")
            diff, at = _file(lines, at)
            diffs.append(diff)
            last_end = at
            continue
        _refuse_stray(lines[at], at)
        if in_message and lines[at].rstrip() == "---":
            above_rule, diffs = diffs, []
        in_message = in_message and lines[at].rstrip() not in ("---", "--")  # the second begins a signature
        at += 1
    return diffs or above_rule


def _refuse_stray(line: str, at: int) -> None:
    if _HUNK.match(line):
        raise DiffError(f"line {at + 1}: a hunk follows no file header, or the one before is miscounted")
    if re.match(r"Binary files .* differ$|diff --(cc|combined) ", line):
        raise DiffError(f"line {at + 1}: a binary or merge diff lacks its content; use git diff --binary")
    if re.match(r"Only in .+: ", line):
        raise DiffError(f"line {at + 1}: a file is named and its content left out; use diff -ruN")
    if re.match(r"(Files|Symbolic links) \S+ and \S+ differ$", line):
        raise DiffError(f"line {at + 1}: a change is named and its content left out; use git diff --binary")
    if re.match(r"\*\*\* \d+(,\d+)? \*\*\*\*$", line):
        raise DiffError(f"line {at + 1}: a hunk is in the context format; use diff -u")


def _file(lines: list[str], at: int) -> tuple[FileDiff, int]:
    if lines[at].startswith("diff --git "):
        diff, at = _git_header(lines, at)
    else:
        diff = FileDiff(_name(lines[at][4:]), _name(lines[at + 1][4:]), from_git=False)
        at += 2
    while _HUNK.match(_line(lines, at)):
        hunk, at = _hunk(lines, at)
        diff.hunks.append(hunk)
    if not (diff.hunks or diff.binary or diff.move or any(map(_MODE.match, diff.headers))):
        raise DiffError(f"line {at}: the diff of {diff.new or diff.old} has no hunk; is it cut off?")
    if diff.old is None and diff.new is None:
        raise DiffError(f"line {at}: the diff names no file")
    return diff, at


def _diffstat_rule(lines: list[str], start: int, end: int) -> int | None:
    """Return the line of --- that a mail's diffstat follows. All before it is the message."""
    rule = None
    for at in range(start, end):
        if lines[at] == "-- ":
            break
        if lines[at].rstrip() == "---":
            rule = at
        elif lines[at].startswith("@@ "):
            rule = None
        elif rule and re.match(r" \d+ files? changed", lines[at]):
            return rule
    return None


def _line(lines: list[str], at: int) -> str:
    return lines[at] if at < len(lines) else ""


def _starts_file(lines: list[str], at: int) -> bool:
    return [line[:4] for line in lines[at : at + 2]] == ["--- ", "+++ "]


def _git_header(lines: list[str], at: int) -> tuple[FileDiff, int]:
    names = _NAMES.match(lines[at].rstrip())
    if not names:
        raise DiffError(f"line {at + 1}: can't read the file names")
    diff = FileDiff(_name(names[1]), _name(names[2]), from_git=True)
    at += 1
    while _read_header(diff, line := _line(lines, at).rstrip()):
        at += 1
    if _starts_file(lines, at):
        if not diff.move:
            diff.old, diff.new = _name(lines[at][4:]), _name(lines[at + 1][4:])
        return diff, at + 2
    if line.startswith("Binary files"):
        raise DiffError(f"line {at + 1}: a binary diff lacks its content; use git diff --binary")
    if line == "GIT binary patch":
        while at < len(lines) and _BINARY.fullmatch(lines[at]):
            diff.binary.append(lines[at])
            at += 1
    return diff, at


def _read_header(diff: FileDiff, line: str) -> bool:
    """Add one of git's extended header lines to `diff`. Return False for any other line."""
    if move := _MOVE.match(line):
        diff.move = move[1]
        setattr(diff, {"from": "old", "to": "new"}[move[2]], _name(move[3]))
    elif _MODE.match(line) or line.startswith("index "):
        diff.headers.append(line)
        if line.startswith("new file"):
            diff.old = None
        if line.startswith("deleted file"):
            diff.new = None
    else:
        return "similarity index" in line
    return True


def _name(written: str) -> str | None:
    name = _STAMP.sub("", written).rstrip()
    if name == "/dev/null" or _EPOCH.search(written):
        return None
    raw = name.encode("latin-1")
    if name.startswith('"'):
        try:
            raw = codecs.decode(raw[1:-1], "unicode_escape").encode("latin-1")
        except UnicodeError as error:
            raise DiffError(f"can't read the file name {name}") from error
    return raw.decode(errors="surrogateescape")


def _hunk(lines: list[str], at: int) -> tuple[Hunk, int]:
    counts = _HUNK.match(lines[at])
    assert counts is not None
    start, hunk = at + 1, Hunk(counts[0])
    old, new = int(counts[2] or 1), int(counts[4] or 1)
    at += 1
    while old > 0 or new > 0 or _line(lines, at).startswith("\\ "):
        if at >= len(lines) and 0 < old == new <= 3 and _ends_in_context(hunk, old):
            line = " "  # an editor trimmed blank context lines from the end of the file
        elif at >= len(lines) or lines[at][:1] not in " +-\\":
            raise DiffError(f"line {start}: the hunk is shorter than its header says; is it cut off?")
        elif (line := lines[at]) in ("", "\r"):
            line = f" {line}"  # an editor stripped a blank context line
        old -= line[0] in " -"
        new -= line[0] in " +"
        hunk.lines.append(line)
        at += 1
    at_top = int(counts[1]) <= (0 if counts[2] == "0" else 1)
    if not at_top and all(line[0] != " " for line in hunk.lines):
        raise DiffError(f"line {start}: the hunk has no context to find its place by; use diff -U3")
    after = next((n for n in range(at, len(lines)) if lines[n][:1] != " "), len(lines))
    following = _line(lines, after)
    spills = following[:1] in ("+", "-") and following.rstrip() not in ("--", "---")
    if old < 0 or new < 0 or (spills and not _starts_file(lines, after)):
        raise DiffError(f"line {start}: the hunk is longer than its header says; was it edited by hand?")
    return hunk, at


def _ends_in_context(hunk: Hunk, missing: int) -> bool:
    """Return whether `missing` lines could all be trailing context; git then checks that they are blank."""
    markers = "".join(line[0] for line in hunk.lines)
    return bool(markers.strip()) and len(markers) - len(markers.rstrip()) + missing <= 3


def locate(diffs: list[FileDiff], files: Set[str], strip: int | None = None) -> list[Paths]:
    """Return each diff's paths in the tree, without prefixes such as a/ or suffixes such as .orig.

    `strip` says how many folders the prefix has. Below 2, it yields to a number that fits the tree better.
    """

    def at_depth(depth: int) -> list[Paths]:
        return [_paths(diff, depth, files) for diff in diffs]

    def fit(depth: int) -> int:
        return sum(old in files for old, _ in at_depth(depth))

    if not any(_has_prefix(diff, files) for diff in diffs):
        depths = [0, 1]
    elif all(diff.from_git for diff in diffs):
        depths = [1]
    else:
        depths = [1, 0]
    if strip is not None:
        depths = [strip, *depths] if strip < 2 else [strip]
    located = at_depth(max(depths, key=fit))
    for path in (path for pair in located for path in pair if path is not None):
        if {"", "..", ".git"} & set(path.lower().split("/")) or "\0" in path:
            raise DiffError(f"the path '{path}' is not inside the source tree")
    return located


def _has_prefix(diff: FileDiff, files: Set[str]) -> bool:
    """Return whether the names begin with a folder, such as a/ and b/, that is no part of the path."""
    tops = {name.partition("/")[0] for name in (diff.old, diff.new) if name and "/" in name}
    if diff.move:
        return False
    if diff.old is None or diff.new is None:
        in_tree = (name.partition("/")[0] in tops for name in files)
        return bool(tops) and (tops <= set("abciwo") or not (diff.from_git or any(in_tree)))
    return len(tops) == 2


def _paths(diff: FileDiff, depth: int, files: Set[str]) -> Paths:
    def strip(name: str | None) -> str | None:
        if name is None or (depth < 2 and name.startswith(("/", "../"))):
            return name
        return name.split("/", max(0, depth - bool(diff.move)))[-1].removeprefix("./")

    old, new = strip(diff.old), strip(diff.new)
    if old is None or new is None or diff.move:
        return old, new
    for name in (new, old):
        if name in files:
            return name, name
    path = new if new == old else _BACKUP.sub("", new)
    if path not in files and [hunk.header[:8] for hunk in diff.hunks] == ["@@ -0,0 "]:
        return None, path
    return path, path


def render(diffs: list[FileDiff], paths: list[Paths], *, crlf: bool = False) -> bytes:
    """Return the diffs in git's format; with `crlf`, for files whose lines end in CRLF."""
    out = []
    for diff, (old, new) in zip(diffs, paths, strict=True):
        out.append(f"diff --git {_quote('a/', old or new)} {_quote('b/', new or old)}")
        if (old is None or new is None) and not any("file mode" in line for line in diff.headers):
            out.append(f"{'new' if old is None else 'deleted'} file mode 100644")
        if diff.move:
            out += [f"{diff.move} from {_quote('', old)}", f"{diff.move} to {_quote('', new)}"]
        out += diff.headers + diff.binary + ([""] if diff.binary else [])
        if diff.hunks:
            out += [f"--- {_quote('a/', old)}", f"+++ {_quote('b/', new)}"]
        for hunk in diff.hunks:
            out.append(hunk.header)
            for line, following in zip(hunk.lines, [*hunk.lines[1:], " "], strict=True):
                ended = "\\" not in (line[0], following[0])
                out.append(line.removesuffix("\r") + "\r" if crlf and ended else line)
    return "".join(f"{line}\n" for line in out).encode("latin-1")


def _quote(prefix: str, path: str | None) -> str:
    if path is None:
        return "/dev/null"
    raw = (prefix + path).encode(errors="surrogateescape")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in raw) + '"'
