"""Downloads that show progress, resume, and have their hash checked before they are used."""

import gzip
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from buildtool import events
from buildtool.net import http_client, retrying
from buildtool.state import integrity, store

if TYPE_CHECKING:
    from requests import Response

_CHUNK_BYTES = 2**16
_GZIP_START = b"\x1f\x8b"


class DownloadError(Exception):
    """A file could not be downloaded. The message is a clause that says why."""


def fetch_file(
    url: str, sha256: str | None, *, limit: int | None = None, headers: dict[str, str] | None = None
) -> Path:
    """Return the path of a file in the state folder, and download it first if it is not there.

    A file with another hash than `sha256`, or with more bytes than `limit`, raises `DownloadError`.
    """
    return _fetch_all([url], sha256, limit, headers or {})[0]


def fetch_shards(urls: Sequence[str], sha256: str | None) -> list[Path]:
    """Download the shards of a model into one folder, and return their paths. `sha256` covers only the first."""
    return _fetch_all(urls, sha256, None, {})


def download_paths(urls: Sequence[str], sha256: str | None) -> list[Path]:
    """Return the paths at which downloads are kept. Their folder is named by the hash, or else by the URL."""
    if sha256 is None:
        key = store.digest_json(urls[0])
    elif len(urls) == 1:
        key = sha256
    else:
        key = store.digest_json([urls[0], sha256])
    folder = store.mark_in_use(store.home() / "downloads" / key[:32])
    return [folder / _file_name(url) for url in urls]


def _fetch_all(
    urls: Sequence[str], sha256: str | None, limit: int | None, headers: dict[str, str]
) -> list[Path]:
    """Return the paths of files that belong together, and download them unless all are there and undamaged."""
    paths = download_paths(urls, sha256)
    folder = paths[0].parent
    with store.named_lock(f"download-{folder.name}", f"the download of {paths[0].name}"):
        for path in filter(integrity.is_damaged, paths):
            path.unlink()
        if all(path.exists() for path in paths) and (
            sha256 is None or store.cached_sha256(paths[0]) == sha256
        ):
            return paths
        store.make_folder("downloads", folder.name)
        # All stay partial until the last is whole, so that a later run asks again whether each is current.
        partials = {path: folder / f".{path.name}.partial" for path in paths}
        for url, path in zip(urls, paths, strict=True):
            if path.exists():
                path.rename(partials[path])
            with events.step(f"Download {path.name}") as advance:
                expected_sha256 = sha256 if path == paths[0] else None
                _Transfer(url, headers, partials[path], expected_sha256, limit, advance).run()
        for path, partial in partials.items():
            integrity.move_into_store(partial, path)
    return paths


def _file_name(url: str) -> str:
    """Return a safe name for the file that a URL leads to."""
    name_in_url = unquote(Path(urlsplit(url).path).name)
    safe_name = re.sub(r"[^\w.+-]", "_", name_in_url)
    return safe_name[-120:].lstrip(".") or "download"


def _content_version(headers: Mapping[str, str]) -> str:
    """Return the header that tells this content from any other at its URL, or an empty string if none does."""
    # Only a strong ETag will do. A weak one starts with W/.
    if headers.get("ETag", "").startswith('"'):
        return headers["ETag"]
    # A file that was modified just now could change again within the same second.
    if headers.get("Last-Modified") == headers.get("Date"):
        return ""
    return headers.get("Last-Modified", "")


def _is_declared_gzip(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip")


def _make_connection_error(cause: str) -> http_client.ConnectionFailedError:
    return http_client.ConnectionFailedError(f"the connection failed ({cause})")


def _read_body(response: "Response") -> Iterator[bytes]:
    """Yield a response's bytes. A body that is declared as gzip is not unzipped, since it may be the file itself."""
    import urllib3

    try:
        yield from response.raw.stream(_CHUNK_BYTES, decode_content=not _is_declared_gzip(response.headers))
    except urllib3.exceptions.HTTPError as error:
        raise _make_connection_error(http_client.describe_root_cause(error)) from None


@dataclass(frozen=True)
class _Transfer:
    """The download of one URL into a partial file, which may hold bytes from an earlier run."""

    url: str
    headers: dict[str, str]
    partial: Path
    sha256: str | None
    limit: int | None
    advance: events.ProgressCallback

    def run(self) -> None:
        """Complete the partial file and check its hash. If bytes of an earlier run spoil it, start over once."""
        self.partial.touch()
        was_resumed = self.partial.stat().st_size > 0
        is_declared_gzip = self._retry_until_complete()
        try:
            if is_declared_gzip:
                self._undo_compression_by_server()
            self._check_sha256()
        except DownloadError:
            self.partial.unlink()
            if not was_resumed:
                raise
            self.run()

    def _check_sha256(self) -> None:
        if not self.sha256:
            return
        actual = store.compute_sha256(self.partial)
        if actual != self.sha256:
            raise DownloadError(f"it has the wrong sha256: {actual}, where {self.sha256} was expected")

    def _undo_compression_by_server(self) -> None:
        """Unzip the file if the server zipped it. Some hosts declare a .tar.gz as gzip, and send it as it is."""
        if self.sha256 and store.compute_sha256(self.partial) == self.sha256:
            return
        try:
            with gzip.open(self.partial) as content:
                is_zipped_twice = content.peek(2).startswith(_GZIP_START)
                if _file_name(self.url).endswith((".gz", ".tgz")) and not is_zipped_twice:
                    return
                with store.atomic_write(self.partial) as unzipped, unzipped.open("wb") as file:
                    while chunk := content.read(_CHUNK_BYTES):
                        if self.limit and file.tell() + len(chunk) > self.limit:
                            raise DownloadError(f"it is larger than the limit of {self.limit:,} bytes")
                        file.write(chunk)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DownloadError(
                f"the server declared it as gzip, but it can't be unzipped ({error})"
            ) from None

    def _retry_until_complete(self) -> bool:
        """Fetch what the partial file lacks, and return whether the server declared it as gzip."""
        largest_size = self.partial.stat().st_size

        def attempt() -> bool:
            nonlocal largest_size
            try:
                return self._request_rest()
            except http_client.ConnectionFailedError as error:
                # Only the attempts in a row that bring no new byte count.
                size = self.partial.stat().st_size
                error.has_made_progress = size > largest_size
                largest_size = max(size, largest_size)
                raise

        try:
            return retrying.call_with_retries(attempt)
        except http_client.NetworkError as error:
            raise self._make_error(str(error)) from None

    def _make_error(self, reason: str) -> DownloadError:
        """Return the error for a failed download, which says how many bytes are kept for the next run."""
        if size := self.partial.stat().st_size:
            return DownloadError(f"{reason}; the {size:,} bytes so far are kept")
        return DownloadError(reason)

    def _request_rest(self) -> bool:
        """Ask for the missing bytes, or for all if nothing could show that the file is still the same.

        Return whether the server declared them as gzip. Raises `NetworkError`.
        """
        offset = self.partial.stat().st_size
        version_file = self.partial.with_suffix(".version")
        version = version_file.read_text() if version_file.exists() else ""
        request_headers = self.headers | {"Accept-Encoding": "identity"}
        if offset and (version or self.sha256):
            request_headers["Range"] = f"bytes={offset}-"
            if version:
                request_headers["If-Range"] = version

        with http_client.send_request("GET", self.url, headers=request_headers, stream=True) as response:
            headers = response.headers
            is_partial_content = response.status_code == 206
            is_range_refused = response.status_code == 416
            content_range = headers.get("Content-Range", "")
            if is_range_refused and offset and content_range == f"bytes */{offset}":
                # The file is whole. Asking for its last byte again shows whether it is still current.
                os.truncate(self.partial, offset - 1)
                raise _make_connection_error("status 416")

            range_at_offset = re.fullmatch(rf"bytes {offset}-\d+/(?P<total>\d+|\*)", content_range)
            # Some servers send a range whatever If-Range says, so the version is compared here too.
            is_same_version = version and version in (headers.get("ETag"), headers.get("Last-Modified"))
            continues_file = range_at_offset and (self.sha256 or is_same_version or not offset)
            if is_range_refused or (is_partial_content and not continues_file):
                os.truncate(self.partial, 0)
                raise _make_connection_error("the part does not continue the file")
            http_client.raise_for_status(response)

            if is_partial_content and range_at_offset:
                total = range_at_offset["total"]
            else:
                total = headers.get("Content-Length", "")
            if not is_partial_content or not offset:
                os.truncate(self.partial, 0)
                version_file.write_text(_content_version(headers))
            self._append(_read_body(response), int(total) if total.isdecimal() else 0)
            return _is_declared_gzip(headers)

    def _append(self, chunks: Iterable[bytes], total: int) -> None:
        """Append chunks to the partial file. `total` is the size of the whole file, or 0 if that is unknown."""
        with self.partial.open("ab") as file:
            for chunk in chunks:
                new_size = file.tell() + len(chunk)
                if self.limit and max(new_size, total) > self.limit:
                    file.truncate(0)
                    raise DownloadError(f"it is larger than the limit of {self.limit:,} bytes")
                file.write(chunk)
                self.advance(new_size, total or new_size)
            if file.tell() < total:
                raise _make_connection_error("cut short")
