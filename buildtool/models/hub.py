"""Downloading from the Hugging Face Hub into its own cache, which other tools share."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from buildtool.errors import SmokeError
from buildtool.models import gguf_header
from buildtool.net import http_client
from buildtool.state import store

# Conversion needs only these. They hold no code and no pickle.
_CONVERSION_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def download_gguf(repo: str, name: str, revision: str | None) -> Path:
    """Download a GGUF file of a repository with all its shards, and return the path of the first shard."""

    def download() -> Path:
        from huggingface_hub import hf_hub_download

        shards = [
            Path(hf_hub_download(repo, shard, revision=revision)) for shard in gguf_header.shard_names(name)
        ]
        _require_intact(shards)
        return shards[0]

    return _download_once(f"{repo}/{name}", revision, download)


def download_for_conversion(repo: str, revision: str | None) -> Path:
    """Download a repository's weights and tokenizer, and return their folder, which is named after the commit."""

    def download() -> Path:
        from huggingface_hub import snapshot_download

        folder = Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=_CONVERSION_FILES, ignore_patterns="*/*"
            )
        )
        weight_files = list(folder.glob("*.safetensors"))
        if not weight_files:
            raise SmokeError(
                f"{repo} has no safetensors file.",
                f"If it has a GGUF file, write {repo}/NAME.gguf.",
                id="hub-no-safetensors",
            )
        _require_intact(weight_files)
        return folder

    return _download_once(repo, revision, download)


def list_files(repo: str) -> list[str] | None:
    """Return the names of a repository's files, or None if the Hub can't be asked."""
    from huggingface_hub import list_repo_files

    http_client.trust_system_certificates()
    try:
        return list_repo_files(repo)
    except Exception:
        # huggingface_hub raises its own errors, and those of whichever HTTP library it uses.
        return None


def find_downloaded(name: str, revision: str | None) -> Path | None:
    """Return the path at which an earlier run left a repository or its file OWNER/NAME/FILE, if it is still there."""
    path = store.read_memo("hub", name, revision)
    return Path(path) if path and os.path.exists(path) else None


def _download_once(name: str, revision: str | None, download: Callable[[], Path]) -> Path:
    """Call `download` unless an earlier run has, so that a branch can't move between a check and its use."""
    if earlier_path := find_downloaded(name, revision):
        return earlier_path
    http_client.trust_system_certificates()
    try:
        path = download()
    except SmokeError:
        raise
    except Exception as error:
        # huggingface_hub raises its own errors, and those of whichever HTTP library it uses.
        raise SmokeError(
            f"Can't get {name} from Hugging Face: {type(error).__name__}: {http_client.describe_root_cause(error)}",
            "Check the name, the revision and your network. A gated model needs HF_TOKEN.",
            id="hub-download-failed",
        ) from error
    store.write_memo(str(path), "hub", name, revision)
    return path


def _require_intact(paths: Iterable[Path]) -> None:
    """Raise `SmokeError` unless each large file has the sha256 that the cache names it by.

    That name is the target of the first symbolic link. It may lead on to a blob that repositories share, which
    is named by its Xet hash.
    """
    for path in paths:
        blob_name = path.readlink().name if path.is_symlink() else ""
        if re.fullmatch(r"[0-9a-f]{64}", blob_name) and store.cached_sha256(path.resolve()) != blob_name:
            raise SmokeError(
                f"{path.resolve()} has the wrong sha256: the download is damaged.",
                "Delete it and run again.",
                id="hub-download-damaged",
            )
