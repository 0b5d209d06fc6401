"""The compiler cache engine that runs ccache."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from urllib.parse import urlsplit

from buildtool.builder.cache import engine
from buildtool.builder.cache.config import CacheSettings
from buildtool.builder.cache.engine import CacheContext, CacheEngine, CacheStats, CacheUnusable
from buildtool.state import ownership, store
from buildtool.system import process

_OLDEST_VERSION = (4, 4)  # the first with remote storage and a statistics log
_HIT_COUNTERS = {"direct_cache_hit", "preprocessed_cache_hit"}
_REMOTE_ERROR_COUNTER = re.compile(r"(remote|secondary)_storage_(error|timeout)")


def find_ccache() -> str | None:
    """Return the path of ccache, or None if it is missing or too old."""
    program = shutil.which("ccache")
    if not program:
        return None
    version = re.search(r"(\d+)\.(\d+)", process.run_captured([program, "--version"]).output)
    if version and (int(version[1]), int(version[2])) >= _OLDEST_VERSION:
        return program
    return None


def supports_remote(settings: CacheSettings) -> bool:
    """Return whether ccache can use the configured shared cache, which is true if none is configured.

    ccache has no TLS, and takes a password only unescaped in a URL.
    """
    url = urlsplit(settings.remote or "redis://")
    password = settings.password or url.password or ""
    needs_no_escapes = bool(re.fullmatch(r"[\w.~!&'()*+,;=-]*", password, re.ASCII))
    return url.scheme in ("redis", "http") and needs_no_escapes


class Ccache(CacheEngine):
    """Runs each compile through ccache."""

    name = "ccache"

    def __init__(self, settings: CacheSettings, context: CacheContext) -> None:
        program = find_ccache()
        if not program:
            raise CacheUnusable("cache.engine is ccache, and no ccache 4.4 or newer is on PATH")
        if not supports_remote(settings):
            raise CacheUnusable(
                "ccache reaches only redis:// and http://, with a simple password; set cache.engine to auto"
            )
        self._program = program
        self._context = context
        self._stats_log = context.workspace.root / "ccache-stats.log"
        self._header_list = context.workspace.root / "namesakes"
        self.identity = store.cached_sha256(Path(program))
        folder_name = store.mark_in_use(ownership.compiler_cache_path("ccache")).name
        self.env: dict[str, str] = {
            "CCACHE_DIR": str(store.make_folder(folder_name)),
            "CCACHE_CONFIGPATH": "/dev/null",  # the system's configuration could allow sloppy hits
            "CCACHE_MAXSIZE": f"{max(1, settings.size // 2**20)}Mi",
            "CCACHE_BASEDIR": str(store.home()),
            "CCACHE_NOHASHDIR": "1",
            "CCACHE_TEMPDIR": str(store.make_folder(folder_name, "tmp")),
            "CCACHE_STATSLOG": str(self._stats_log),
        }
        if settings.remote and engine.check_reachable(settings.remote, "the shared cache"):
            remote = f"{_url_with_password(settings.remote, settings.password)}|connect-timeout=3000"
            if remote.startswith("http"):
                # A WebDAV server makes no folder by itself.
                remote += "|layout=flat"
            self.env["CCACHE_REMOTE_STORAGE"] = remote
            # This is the variable's name before ccache 4.7.
            self.env["CCACHE_SECONDARY_STORAGE"] = remote

    def launcher_script(self, kind: str) -> str:
        """Return the shell lines that compile "host" or "cuda" code through ccache."""
        compiler_check = f"CCACHE_COMPILERCHECK=string:{self._context.compiler_identity(kind)}"
        if kind == "host":
            # Hashing what the preprocessor gives is exact, and blind to the -D flags of another arch.
            return engine.exec_script("env", compiler_check, "CCACHE_NODIRECT=1", self._program)
        # `nvcc -E` shows only one of its passes, so CUDA code is hashed by the files that it reads.
        # That alone would miss a new header that hides an old header, or that __has_include asks for, so
        # the names of such headers are hashed too.
        self._header_list.write_text("\n".join(_find_headers_that_could_hide(self._context.files)))
        extra_files = f"CCACHE_EXTRAFILES={self._header_list}"
        return engine.exec_script("env", compiler_check, "CCACHE_DEPEND=1", extra_files, self._program)

    def begin_build(self, outside_files: Sequence[str]) -> None:
        """Add these files to the names that are hashed for CUDA code, and start counting hits."""
        with self._header_list.open("ab") as header_list:
            header_list.writelines(os.fsencode(f"\n{path}") for path in outside_files)
        self._stats_log.write_text("")

    def read_stats(self) -> CacheStats:
        """Return the hits and misses since `begin_build`."""
        hits = 0
        misses = 0
        host_misses = 0
        remote_errors = 0
        # The log has "# " and the source file's name for each compile, and then a line for each counter.
        for entry in self._stats_log.read_text(errors="replace").split("# ")[1:]:
            source, *counters = entry.splitlines()
            if _HIT_COUNTERS.intersection(counters):
                hits += 1
            else:
                misses += 1
                if not source.endswith(".cu"):
                    host_misses += 1
            if any(_REMOTE_ERROR_COUNTER.match(counter) for counter in counters):
                remote_errors += 1
        return CacheStats(self.name, hits, misses, host_misses, remote_errors=remote_errors)


def _find_headers_that_could_hide(files: list[str]) -> list[str]:
    """Return the headers whose name repeats, or that lie in a folder with CUDA code or in a folder above it."""
    headers = [PurePath(path) for path in files if path.endswith((".h", ".hpp", ".cuh"))]
    name_counts = Counter(header.name for header in headers)
    cuda_folders: set[PurePath] = set()
    for path in files:
        if path.endswith(".cu"):
            cuda_folders.update(PurePath(path).parents)
    return [
        str(header) for header in headers if name_counts[header.name] > 1 or header.parent in cuda_folders
    ]


def _url_with_password(url: str, configured_password: str | None) -> str:
    """Return the URL with its login in the form that ccache reads. The configured password overrides the URL's."""
    parts = urlsplit(url)
    user = parts.username or ""
    password = configured_password or parts.password or ""
    if not (user or password):
        return url
    # Over HTTP ccache needs the colon, and quotes a login that lacks it. For Redis a word alone is the password.
    if parts.scheme == "http" or (user and password):
        login = f"{user}:{password}"
    else:
        login = user or password
    host = parts.netloc.rpartition("@")[2]
    return parts._replace(netloc=f"{login}@{host}").geturl()
