"""Downloads that show progress, resume, and are checked before they count."""

import gzip
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from buildtool import events, network, seals, store

if TYPE_CHECKING:
    from requests import Response

_ATTEMPTS = 4  # in a row that bring no new byte
_CHUNK = 2**16
_GZIP_START = b"\x1f\x8b"


class DownloadError(Exception):
    """Why a file could not be had."""


def fetch(
    url: str, sha256: str | None, *, limit: int | None = None, headers: dict[str, str] | None = None
) -> Path:
    """The file, from the state folder if it is there. It is filed under its hash, or else its address's."""
    return _fetch_all([url], sha256, limit, headers or {})[0]


def fetch_shards(urls: Sequence[str], sha256: str | None) -> list[Path]:
    """Files that belong together, in one folder. `sha256` is the first one's, and says nothing of the others."""
    return _fetch_all(urls, sha256, None, {})


def places(urls: Sequence[str], sha256: str | None) -> list[Path]:
    """Where a file, or files that belong together, are kept."""
    if sha256 is None:
        key = store.digest(urls[0])
    else:
        key = sha256 if len(urls) == 1 else store.digest([urls[0], sha256])
    folder = store.hold(store.home() / "downloads" / key[:32])
    return [folder / _file_name(url) for url in urls]


def _fetch_all(
    urls: Sequence[str], sha256: str | None, limit: int | None, headers: dict[str, str]
) -> list[Path]:
    paths = places(urls, sha256)
    folder, entry = paths[0].parent, paths[0].parent.name
    with store.lock(f"download-{entry}", f"the download of {paths[0].name}"):
        for path in filter(seals.is_damaged, paths):
            path.unlink()
        if all(path.exists() for path in paths) and (sha256 is None or store.sha256(paths[0]) == sha256):
            return paths
        store.folder("downloads", entry)
        # All stay partial until the last is whole, so that a later run asks again whether each is current.
        partials = {path: folder / f".{path.name}.partial" for path in paths}
        for url, path in zip(urls, paths, strict=True):
            if path.exists():
                path.rename(partials[path])
            with events.step(f"Download {path.name}") as advance:
                expected = sha256 if path == paths[0] else None
                _Transfer(url, headers, partials[path], expected, limit, advance).run()
        for path, partial in partials.items():
            seals.move_in(partial, path)
    return paths


def _file_name(url: str) -> str:
    return re.sub(r"[^\w.+-]", "_", unquote(Path(urlsplit(url).path).name))[-120:].lstrip(".") or "download"


def _version(headers: Mapping[str, str]) -> str:
    """What tells this content from any other at its address; empty if the server gives nothing that does."""
    if headers.get("ETag", "").startswith('"'):  # a weak one starts with W/
        return headers["ETag"]
    if headers.get("Last-Modified") == headers.get("Date"):  # it could change again within that second
        return ""
    return headers.get("Last-Modified", "")


def _is_declared_gzip(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip")


def _body(response: "Response") -> Iterator[bytes]:
    """Yield an answer's bytes. One that is declared as gzip stays as it was sent, since it may be the file itself."""
    import requests
    import urllib3

    try:
        yield from response.raw.stream(_CHUNK, decode_content=not _is_declared_gzip(response.headers))
    except urllib3.exceptions.HTTPError as error:
        raise requests.ConnectionError(error) from error


@dataclass(frozen=True)
class _Transfer:
    url: str
    headers: dict[str, str]
    partial: Path
    sha256: str | None
    limit: int | None
    advance: events.Advance

    def run(self) -> None:
        """Complete the partial file and check its hash. If bytes of an earlier run spoil it, start over once."""
        self.partial.touch()
        resumed = self.partial.stat().st_size > 0
        is_declared_gzip = self._retry_until_complete()
        try:
            if is_declared_gzip:
                self._undo_compression_by_server()
            if self.sha256 and (actual := store.sha256_afresh(self.partial)) != self.sha256:
                raise DownloadError(f"it has the wrong sha256: {actual}, where {self.sha256} was expected")
        except DownloadError:
            self.partial.unlink()
            if not resumed:
                raise
            self.run()

    def _undo_compression_by_server(self) -> None:
        """Unzip the file if the server zipped it. Some hosts declare a .tar.gz as gzip, and send it as it is."""
        if self.sha256 and store.sha256_afresh(self.partial) == self.sha256:
            return
        try:
            with gzip.open(self.partial) as content:
                is_zipped_twice = content.peek(2).startswith(_GZIP_START)
                if _file_name(self.url).endswith((".gz", ".tgz")) and not is_zipped_twice:
                    return
                with store.replacing(self.partial) as unzipped, unzipped.open("wb") as file:
                    while chunk := content.read(_CHUNK):
                        if self.limit and file.tell() + len(chunk) > self.limit:
                            raise DownloadError(f"it is larger than the limit of {self.limit:,} bytes")
                        file.write(chunk)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DownloadError(
                f"the server declared it as gzip, but it can't be unzipped ({error})"
            ) from None

    def _retry_until_complete(self) -> bool:
        """Fetch what the partial file lacks, and return whether the server declared it as gzip."""
        import requests

        failures, furthest = 0, self.partial.stat().st_size
        while True:
            try:
                return self._request_rest()
            except network.NetworkError as error:
                raise self._failure(str(error)) from None
            except requests.RequestException as error:  # the answer broke off
                size = self.partial.stat().st_size
                failures += 1
                if size > furthest:
                    failures, furthest = 0, size
                if failures == _ATTEMPTS:
                    raise self._failure(f"the connection failed ({network.cause(error)})") from None
                time.sleep(0.2 * 2**failures)

    def _failure(self, reason: str) -> DownloadError:
        if size := self.partial.stat().st_size:
            return DownloadError(f"{reason}; the {size:,} bytes so far are kept")
        return DownloadError(reason)

    def _request_rest(self) -> bool:
        """Ask for the missing bytes, or for all if nothing could show that the file is still the same.

        Return whether the server declared them as gzip.
        """
        import requests

        have, version_file = self.partial.stat().st_size, self.partial.with_suffix(".version")
        version = version_file.read_text() if version_file.exists() else ""
        asked = self.headers | {"Accept-Encoding": "identity"}
        if have and (version or self.sha256):
            asked["Range"] = f"bytes={have}-"
            if version:
                asked["If-Range"] = version
        with network.request("GET", self.url, headers=asked, stream=True) as response:
            status, given = response.status_code, response.headers
            part = re.fullmatch(rf"bytes {have}-\d+/(\d+|\*)", given.get("Content-Range", ""))
            # Some servers send a range whatever If-Range says.
            unchanged = self.sha256 or (
                version and version in (given.get("ETag"), given.get("Last-Modified"))
            )
            if status == 416 and have and given.get("Content-Range") == f"bytes */{have}":
                os.truncate(self.partial, have - 1)  # it is whole, and its last byte will bring the version
                raise requests.ConnectionError("status 416")
            if status == 416 or (status == 206 and not (part and (unchanged or not have))):
                os.truncate(self.partial, 0)
                raise requests.ConnectionError("the part does not continue the file")
            if not response.ok:
                raise self._failure(f"the server answered {status} {response.reason}")
            length = part[1] if status == 206 and part else given.get("Content-Length", "")
            if status != 206 or not have:
                os.truncate(self.partial, 0)
                version_file.write_text(_version(given))
            self._append(_body(response), int(length) if length.isdecimal() else 0)
            return _is_declared_gzip(given)

    def _append(self, chunks: Iterable[bytes], total: int) -> None:
        import requests

        with self.partial.open("ab") as file:
            for chunk in chunks:
                have = file.tell() + len(chunk)
                if self.limit and max(have, total) > self.limit:
                    file.truncate(0)
                    raise DownloadError(f"it is larger than the limit of {self.limit:,} bytes")
                file.write(chunk)
                self.advance(have, total or have)
            if file.tell() < total:
                raise requests.ConnectionError("cut short")
