"""Reads unified diffs as people save them: from git or diff, as mails, and after editors have touched them."""

import codecs
import itertools
import re
from contextlib import suppress
from dataclasses import dataclass, field

from buildtool.errors import NotTextError
from buildtool.formats import text_encoding

_HUNK_HEADER = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_ENCODED_MAIL = re.compile(r"Content-Transfer-Encoding: *(base64|quoted-printable)", re.IGNORECASE)
_MODE_HEADER = re.compile(r"(old mode|new mode|new file mode|deleted file mode) \d+$")
_MOVE_HEADER = re.compile(r"(rename|copy) (from|to) (.+)")
_BINARY_PATCH_LINE = re.compile(r"GIT binary patch|(literal|delta) \d+|[A-Za-z]\S+|")
_FORMAT_PATCH_START = re.compile(r"From [0-9a-f]{40} ")
_EPOCH_TIMESTAMP = re.compile(r"\s(1970-01-01|1969-12-31) \d\d:\d\d:00")  # how `diff -N` marks a missing file
_TIMESTAMP = re.compile(r"\t.*|\s+\d{4}-\d\d-\d\d \d\d:.*")
_GIT_FILE_NAMES = re.compile(r'diff --git ("(?:\\.|[^"\\])*"|.+?) ("(?:\\.|[^"\\])*"|b/.+|\S+)$')
_USUAL_CONTEXT_LINES = 3


class DiffError(Exception):
    """The text is not a usable diff."""


@dataclass
class Hunk:
    """One run of changed lines with its context, under a header such as `@@ -10,7 +10,8 @@`."""

    header: str
    lines: list[str] = field(default_factory=list)  # each with its marker: space, +, - or backslash

    @property
    def markers(self) -> str:
        """The first character of each line."""
        return "".join(line[0] for line in self.lines)

    @property
    def leading_context(self) -> int:
        """The number of context lines before the first change."""
        return len(self.lines) - len(self.markers.lstrip())

    @property
    def trailing_context(self) -> int:
        """The number of context lines after the last change."""
        return len(self.lines) - len(self.markers.rstrip())


@dataclass
class FileDiff:
    """The change to one file. Its names are as written, with any prefix, and None means that there is no file."""

    old: str | None
    new: str | None
    from_git: bool
    headers: list[str] = field(default_factory=list)  # modes and blob hashes
    move: str | None = None  # rename or copy; its names have no prefix
    hunks: list[Hunk] = field(default_factory=list)
    binary: list[str] = field(default_factory=list)


def normalize_patch(data: bytes) -> bytes:
    """Undo what saving did to the whole file. A CR in hunks alone belongs to the patched file, and stays."""
    data = data.removeprefix(codecs.BOM_UTF8)
    # A diff that can be read as bytes is never decoded.
    if b"+++ " not in data and b"diff --git " not in data:
        # What is not text is refused later, as a file that holds no diff.
        with suppress(NotTextError):
            data = text_encoding.convert_to_utf8(data, "The patch")
    if b"\n" not in data:
        data = data.replace(b"\r", b"\n")
    # The output of `git diff --color` has escape sequences.
    if re.search(rb"^\x1b\[[\d;]*m(@@|diff) ", data, re.MULTILINE):
        data = re.sub(rb"\x1b\[[\d;]*m", b"", data)
    if re.search(rb"^(\+\+\+|diff --git) .*\r$", data, re.MULTILINE):
        data = data.replace(b"\r\n", b"\n")
    return data.removesuffix(b"\n") + b"\n"


def parse_diffs(data: bytes) -> list[FileDiff]:
    """Return every file's diff, in order. Mail headers, messages and signatures are passed over."""
    # Latin-1 maps bytes to characters one to one, so hunks keep their encoding.
    lines = normalize_patch(data).decode("latin-1").split("\n")[:-1]
    for line in lines:
        if encoded := _ENCODED_MAIL.match(line):
            raise DiffError(f"a mail is encoded as {encoded[1]}; run git am on it, then git format-patch")
    subject_positions = [position for position, line in enumerate(lines) if line.startswith("Subject: ")]
    diffs = []
    for start, end in itertools.pairwise([0, *subject_positions, len(lines)]):
        diffs += _parse_mail(lines, start, end)
    return diffs


def _parse_mail(lines: list[str], start: int, end: int) -> list[FileDiff]:
    """Return the diffs of one mail, without those that its message quotes. Text with no subject is no mail."""
    in_message = _line_at(lines, start).startswith("Subject: ")
    lines_before_subject = lines[max(0, start - 5) : start]
    is_from_format_patch = any(_FORMAT_PATCH_START.match(line) for line in lines_before_subject)
    position = start
    if in_message:
        separator = _find_diffstat_separator(lines, start, end)
        if separator:
            position = separator
            in_message = False

    diffs: list[FileDiff] = []
    diffs_above_separator: list[FileDiff] = []
    end_of_last_diff = position
    while position < end:
        line = lines[position]
        if line.startswith("diff --git ") or _starts_file_header(lines, position):
            has_text_since_last_diff = bool(diffs) and position > end_of_last_diff
            if in_message and is_from_format_patch and has_text_since_last_diff:
                raise DiffError(
                    f"line {position + 1}: the diff before may be a quote; export it without --no-stat"
                )
            file_diff, position = _parse_file_diff(lines, position)
            diffs.append(file_diff)
            end_of_last_diff = position
            continue
        _refuse_unusable_change(line, line_number=position + 1)
        if in_message and line.rstrip() == "---":
            diffs_above_separator = diffs
            diffs = []
        # Three dashes end the message, and two begin a signature.
        if line.rstrip() in ("---", "--"):
            in_message = False
        position += 1
    return diffs or diffs_above_separator


def _refuse_unusable_change(line: str, line_number: int) -> None:
    """Raise `DiffError` if a line between the diffs stands for a change, which would otherwise be lost."""
    if _HUNK_HEADER.match(line):
        raise DiffError(f"line {line_number}: a hunk follows no file header, or the one before is miscounted")
    if re.match(r"Binary files .* differ$|diff --(cc|combined) ", line):
        raise DiffError(
            f"line {line_number}: a binary or merge diff lacks its content; use git diff --binary"
        )
    if re.match(r"Only in .+: ", line):
        raise DiffError(f"line {line_number}: a file is named and its content left out; use diff -ruN")
    if re.match(r"(Files|Symbolic links) \S+ and \S+ differ$", line):
        raise DiffError(
            f"line {line_number}: a change is named and its content left out; use git diff --binary"
        )
    if re.match(r"\*\*\* \d+(,\d+)? \*\*\*\*$", line):
        raise DiffError(f"line {line_number}: a hunk is in the context format; use diff -u")


def _parse_file_diff(lines: list[str], position: int) -> tuple[FileDiff, int]:
    """Return the diff of one file that starts at `position`, and the position after it."""
    if lines[position].startswith("diff --git "):
        diff, position = _parse_git_header(lines, position)
    else:
        old, new = _parse_file_header(lines, position)
        diff = FileDiff(old, new, from_git=False)
        position += 2
    while _HUNK_HEADER.match(_line_at(lines, position)):
        hunk, position = _parse_hunk(lines, position)
        diff.hunks.append(hunk)
    changes_mode = any(map(_MODE_HEADER.match, diff.headers))
    if not (diff.hunks or diff.binary or diff.move or changes_mode):
        raise DiffError(f"line {position}: the diff of {diff.new or diff.old} has no hunk; is it cut off?")
    if diff.old is None and diff.new is None:
        raise DiffError(f"line {position}: the diff names no file")
    return diff, position


def _find_diffstat_separator(lines: list[str], start: int, end: int) -> int | None:
    """Return the position of the --- that a mail's diffstat follows. All before it is the message."""
    separator = None
    for position in range(start, end):
        line = lines[position]
        if line == "-- ":
            break
        if line.rstrip() == "---":
            separator = position
        elif line.startswith("@@ "):
            separator = None
        elif separator and re.match(r" \d+ files? changed", line):
            return separator
    return None


def _line_at(lines: list[str], position: int) -> str:
    """Return a line, or the empty string past the end."""
    return lines[position] if position < len(lines) else ""


def _starts_file_header(lines: list[str], position: int) -> bool:
    return _line_at(lines, position).startswith("--- ") and _line_at(lines, position + 1).startswith("+++ ")


def _parse_file_header(lines: list[str], position: int) -> tuple[str | None, str | None]:
    """Return the old and the new name from a line with --- and the following one with +++."""
    old = _parse_file_name(lines[position].removeprefix("--- "))
    new = _parse_file_name(lines[position + 1].removeprefix("+++ "))
    return old, new


def _parse_git_header(lines: list[str], position: int) -> tuple[FileDiff, int]:
    """Read from a `diff --git` line up to the first hunk. Return the diff so far, and the position after it."""
    names = _GIT_FILE_NAMES.match(lines[position].rstrip())
    if not names:
        raise DiffError(f"line {position + 1}: can't read the file names")
    diff = FileDiff(_parse_file_name(names[1]), _parse_file_name(names[2]), from_git=True)
    position += 1
    while _take_extended_header(diff, _line_at(lines, position).rstrip()):
        position += 1

    if _starts_file_header(lines, position):
        if not diff.move:
            diff.old, diff.new = _parse_file_header(lines, position)
        return diff, position + 2
    line = _line_at(lines, position).rstrip()
    if line.startswith("Binary files"):
        raise DiffError(f"line {position + 1}: a binary diff lacks its content; use git diff --binary")
    if line == "GIT binary patch":
        while position < len(lines) and _BINARY_PATCH_LINE.fullmatch(lines[position]):
            diff.binary.append(lines[position])
            position += 1
    return diff, position


def _take_extended_header(diff: FileDiff, line: str) -> bool:
    """Add one of git's extended header lines to `diff`. Return False for any other line."""
    if move := _MOVE_HEADER.match(line):
        diff.move, direction, name = move.groups()
        if direction == "from":
            diff.old = _parse_file_name(name)
        else:
            diff.new = _parse_file_name(name)
        return True
    if _MODE_HEADER.match(line) or line.startswith("index "):
        diff.headers.append(line)
        if line.startswith("new file"):
            diff.old = None
        if line.startswith("deleted file"):
            diff.new = None
        return True
    return "similarity index" in line


def _parse_file_name(written: str) -> str | None:
    """Return a header's file name without its timestamp and its quoting, or None if it stands for no file."""
    name = _TIMESTAMP.sub("", written).rstrip()
    if name == "/dev/null" or _EPOCH_TIMESTAMP.search(written):
        return None
    name_bytes = name.encode("latin-1")
    if name.startswith('"'):
        try:
            name_bytes = codecs.decode(name_bytes[1:-1], "unicode_escape").encode("latin-1")
        except UnicodeError as error:
            raise DiffError(f"can't read the file name {name}") from error
    return name_bytes.decode(errors="surrogateescape")


def _parse_hunk(lines: list[str], position: int) -> tuple[Hunk, int]:
    """Return the hunk whose header is at `position`, and the position after it."""
    header = _HUNK_HEADER.match(lines[position])
    assert header is not None
    old_start, old_count, _, new_count = header.groups()
    line_number = position + 1
    hunk = Hunk(header[0])
    old_lines_left = int(old_count or 1)
    new_lines_left = int(new_count or 1)
    position += 1
    while old_lines_left > 0 or new_lines_left > 0 or _line_at(lines, position).startswith("\\ "):
        is_past_end = position >= len(lines)
        if is_past_end and _may_lack_only_context(hunk, old_lines_left, new_lines_left):
            # An editor trimmed blank context lines from the end of the file.
            line = " "
        elif is_past_end or lines[position][:1] not in " +-\\":
            raise DiffError(f"line {line_number}: the hunk is shorter than its header says; is it cut off?")
        elif lines[position] in ("", "\r"):
            # An editor stripped the space from a blank context line.
            line = f" {lines[position]}"
        else:
            line = lines[position]
        if line[0] in " -":
            old_lines_left -= 1
        if line[0] in " +":
            new_lines_left -= 1
        hunk.lines.append(line)
        position += 1

    # A hunk with no old lines states the line that it follows, and any other its own first line.
    top_line = 0 if old_count == "0" else 1
    if int(old_start) > top_line and " " not in hunk.markers:
        raise DiffError(f"line {line_number}: the hunk has no context to find its place by; use diff -U3")
    if old_lines_left < 0 or new_lines_left < 0 or _do_changed_lines_follow(lines, position):
        raise DiffError(
            f"line {line_number}: the hunk is longer than its header says; was it edited by hand?"
        )
    return hunk, position


def _may_lack_only_context(hunk: Hunk, old_lines_left: int, new_lines_left: int) -> bool:
    """Return whether a hunk's missing lines could all be trailing context. Git then checks that they are blank."""
    if old_lines_left != new_lines_left or old_lines_left <= 0:
        return False
    has_changes = bool(hunk.markers.strip())
    return has_changes and hunk.trailing_context + old_lines_left <= _USUAL_CONTEXT_LINES


def _do_changed_lines_follow(lines: list[str], position: int) -> bool:
    """Return whether the next line that is not context adds or removes a line, although the hunk has ended."""
    while _line_at(lines, position).startswith(" "):
        position += 1
    line = _line_at(lines, position)
    is_separator = line.rstrip() in ("--", "---")
    return line.startswith(("+", "-")) and not is_separator and not _starts_file_header(lines, position)
