"""Reading and writing a destination's SHA256SUMS, which `sha256sum --check` can read too."""

import re
from dataclasses import dataclass
from typing import Self

from buildtool.errors import NotTextError, PublishError
from buildtool.formats import text_encoding
from buildtool.privacy import redaction
from buildtool.release import destinations
from buildtool.release.archives import release_manifests, tarballs
from buildtool.release.destinations import Destination, ReleaseSource

CHECKSUMS_NAME = "SHA256SUMS"

_CHECKSUM_LINE = re.compile(r"(?P<sha256>[0-9a-fA-F]{64}) [ *](?:\./)?(?P<name>.+)")
_PENDING_LINE = re.compile(r"# pending (?P<sha256>[0-9a-f]{64}) (?P<name>.+)")
# This matches what is left of either kind of line when the file is cut short before the name.
_LINE_FRAGMENT = re.compile(r"[0-9a-f]*|# pending.*")


@dataclass(frozen=True)
class PublishedChecksums:
    """The content of SHA256SUMS.

    Before a release manifest is replaced, a "# pending" comment announces its new hash. A reader thus accepts the
    manifest even if the publishing run is killed before it has updated the checksums.
    """

    hashes: dict[str, str]  # by file name, in the order of the lines
    pending: tuple[tuple[str, str], ...]  # pairs of a hash and a file name
    # The user's comments, and checksums in other forms. They are written back as they are.
    other_lines: tuple[str, ...] = ()

    @classmethod
    def read(cls, source: ReleaseSource) -> Self:
        """Return the checksums that a source publishes. They are empty if it has no SHA256SUMS."""
        hashes = {}
        pending = []
        other_lines = []
        for raw_line in _read_text(source).splitlines(keepends=True):
            # In a file that was cut short, the last line is only the start of a line that buildtool wrote.
            is_complete = raw_line.endswith("\n")
            line = raw_line.rstrip("\0\n ")
            if checksum := _CHECKSUM_LINE.fullmatch(line):
                name = checksum["name"]
                is_name_cut_short = (
                    not is_complete and isinstance(source, Destination) and not source.has(name)
                )
                if not is_name_cut_short:
                    hashes[name] = checksum["sha256"].lower()
            elif announcement := _PENDING_LINE.fullmatch(line):
                pending.append((announcement["sha256"], announcement["name"]))
            elif is_complete or not _LINE_FRAGMENT.fullmatch(line):
                other_lines.append(line)
        return cls(hashes, tuple(pending), tuple(other_lines))

    @property
    def publication_order(self) -> list[str]:
        """The file names in the order of the index, from which a lost index is made again.

        It is empty for a file in the order of the alphabet, as earlier releases of buildtool wrote it. Today's
        lines are never in that order, since an archive comes before its manifest.
        """
        names = list(self.hashes)
        return [] if names == sorted(names) else names

    def write(self, destination: Destination) -> None:
        """Write the checksums to a destination, without those of builds that have been deleted from it."""
        lines = list(self.other_lines)
        for name, sha256 in self.hashes.items():
            is_deleted_build = name.endswith(
                (tarballs.SUFFIX, release_manifests.SUFFIX)
            ) and not destination.has(name)
            if not is_deleted_build:
                lines.append(f"{sha256}  {name}")
        for sha256, name in self.pending:
            lines.append(f"# pending {sha256} {name}")
        destinations.write_text_if_changed(
            destination, CHECKSUMS_NAME, "".join(f"{line}\n" for line in lines)
        )


def _read_text(source: ReleaseSource) -> str:
    """Return the text of SHA256SUMS. It is empty if the file is missing, or a crash left it full of zeros."""
    content = source.read(CHECKSUMS_NAME) or b""
    if not content.strip(b"\0"):
        return ""
    try:
        return text_encoding.decode_text(content, redaction.redact(source.locate(CHECKSUMS_NAME)))
    except NotTextError as error:
        raise PublishError(error.message, error.hint, id="checksums-not-text") from error
