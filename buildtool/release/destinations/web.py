"""Reading a published folder from a web server."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from buildtool.errors import PublishError
from buildtool.net import download, http_client, retrying
from buildtool.privacy.redaction import redact
from buildtool.release import stored_formats
from buildtool.release.archives import tarballs

# Object stores answer 403 for a missing file.
_MISSING_FILE_STATUSES = (403, 404, 410)


def download_file(url: str, sha256: str | None, headers: dict[str, str] | None = None) -> Path:
    """Download a large file into the state folder, and return its path. Raises `PublishError` on failure."""
    try:
        return download.fetch_file(url, sha256, limit=tarballs.MAX_BYTES, headers=headers)
    except download.DownloadError as error:
        raise PublishError(
            f"Can't download {redact(url)}: {error}.",
            "Check the address, and run again to resume.",
            id="release-download-failed",
        ) from error


@dataclass(frozen=True)
class WebSource:
    """A `ReleaseSource` whose files are served below a URL."""

    url: str

    def locate(self, name: str) -> str:
        """Return the URL of a file. It keeps the login and the query of the folder's URL."""
        url_parts = urlsplit(self.url)
        file_path = f"{url_parts.path.rstrip('/')}/{quote(name)}"
        return url_parts._replace(path=file_path).geturl()

    def read(self, name: str) -> bytes | None:
        """Return the content of a small file, or None if there is no such file."""
        url = self.locate(name)
        try:
            return retrying.call_with_retries(lambda: _read_small_file(url))
        except http_client.NetworkError as error:
            raise PublishError(
                f"Can't read {redact(url)}: {error}.", "Check the address.", id="web-source-unreadable"
            ) from None

    def fetch(self, name: str, sha256: str | None) -> Path:
        """Download a large file, and return its path on this machine."""
        return download_file(self.locate(name), sha256)


def _read_small_file(url: str) -> bytes | None:
    """Return the body at a URL, or None if there is no such file. A body past the size limit is cut short."""
    import requests

    with http_client.send_request("GET", url, stream=True) as response:
        if response.status_code in _MISSING_FILE_STATUSES:
            return None
        http_client.raise_for_status(response)
        content = b""
        try:
            for chunk in response.iter_content(2**20):
                content += chunk
                if len(content) > stored_formats.MAX_DOCUMENT_BYTES:
                    break
        except requests.RequestException as error:
            raise http_client.ConnectionFailedError(http_client.describe_root_cause(error)) from None
        return content
