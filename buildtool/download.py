"""Downloads that show progress, resume, and are checked before they count."""

import os
import re
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

from buildtool import events, store
from buildtool.text import redact

_ATTEMPTS = 4  # in a row that bring no new byte
_CHUNK = 2**16


class DownloadError(Exception):
    """Why a file could not be had."""


def fetch(
    url: str,
    sha256: str | None,
    *,
    limit: int | None = None,
    beside: Path | None = None,
    headers: dict[str, str] | None = None,
) -> Path:
    """The file, from the state folder if it is there. It is filed under its hash, or else its address."""
    name = re.sub(r"[^\w.+-]", "_", unquote(Path(urlsplit(url).path).name))[-120:].lstrip(".") or "download"
    entry = beside.parent.name if beside else (sha256 or store.digest(redact(url)))[:32]
    folder = store.hold(store.home() / "downloads" / entry)
    path, partial = folder / name, folder / f".{name}.partial"
    with store.lock(f"download-{entry}", f"the download of {name}"):
        if path.exists() and (sha256 is None or store.sha256(path) == sha256):
            return path
        store.folder("downloads", entry)
        with events.step(f"Download {name}") as advance:
            _complete(url, headers or {}, partial, limit, advance)
        if sha256 and (actual := store.sha256_afresh(partial)) != sha256:
            partial.unlink()
            raise DownloadError(f"it has the wrong sha256: {actual}, where {sha256} was expected")
        partial.rename(path)
    return path


def _complete(
    url: str, headers: dict[str, str], partial: Path, limit: int | None, advance: events.Advance
) -> None:
    import requests

    partial.touch()
    failures, furthest = 0, partial.stat().st_size
    while True:
        try:
            return _continue(url, headers, partial, limit, advance)
        except requests.RequestException as error:
            size = partial.stat().st_size
            failures, furthest = (0, size) if size > furthest else (failures + 1, furthest)
            if failures == _ATTEMPTS or isinstance(error, ValueError):
                kept = f"; the {size:,} bytes so far are kept" if size else ""
                raise DownloadError(f"the connection failed ({type(error).__name__}){kept}") from None
            time.sleep(0.2 * 2**failures)


def _continue(
    url: str, headers: dict[str, str], partial: Path, limit: int | None, advance: events.Advance
) -> None:
    import requests

    have, version = partial.stat().st_size, partial.with_suffix(".version")
    asked = headers | {"Accept-Encoding": "identity"}
    if have and version.exists():  # the server sends all of it again if the file has changed
        asked |= {"Range": f"bytes={have}-"} | ({"If-Range": tag} if (tag := version.read_text()) else {})
    with requests.get(url, headers=asked, stream=True, timeout=(15, 60)) as response:
        status = response.status_code
        resumed = status == 206 and response.headers.get("Content-Range", "").startswith(f"bytes {have}-")
        if status in (206, 416) and not resumed:
            os.truncate(partial, 0)
        if status in (206, 416, 429) and not resumed or status >= 500:  # noqa: RUF021
            raise requests.ConnectionError(f"status {status}")
        if not response.ok:
            raise DownloadError(f"the server answered {status} {response.reason}")
        have = have if resumed else 0
        tag = response.headers.get("ETag", "")
        version.write_text(response.headers.get("Last-Modified", "") if tag[:1] != '"' else tag)
        length = response.headers.get("Content-Length", "")
        total = have + int(length) if length.isdecimal() else 0
        with partial.open("ab" if resumed else "wb") as file:
            for chunk in response.iter_content(_CHUNK):
                have += len(chunk)
                if limit and max(have, total) > limit:
                    file.truncate(0)
                    raise DownloadError(f"it is larger than the limit of {limit:,} bytes")
                file.write(chunk)
                advance(have, total or have)
        if have < total:
            raise requests.ConnectionError("cut short")
