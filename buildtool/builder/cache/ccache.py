"""The compiler cache engine that runs ccache."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from urllib.parse import urlsplit

from buildtool import ownership, process, store
from buildtool.builder.cache import engine
from buildtool.builder.cache.config import Cache
from buildtool.builder.cache.engine import Context, Engine, Stats, Unusable

_OLDEST = (4, 4)  # the first with remote storage and a statistics log


def find() -> str | None:
    program = shutil.which("ccache")
    version = re.search(r"(\d+)\.(\d+)", process.capture([program, "--version"]).output) if program else None
    return program if version and (int(version[1]), int(version[2])) >= _OLDEST else None


def can_reach(settings: Cache) -> bool:
    """Whether ccache can use this remote. It has no TLS, and takes a password only unescaped in a URL."""
    parts = urlsplit(settings.remote or "redis://")
    plain = re.fullmatch(r"[\w.~!&'()*+,;=-]*", settings.password or parts.password or "", re.ASCII)
    return parts.scheme in ("redis", "http") and bool(plain)


class Ccache(Engine):
    name = "ccache"

    def __init__(self, settings: Cache, context: Context) -> None:
        if not (program := find()):
            raise Unusable("cache.engine is ccache, and no ccache 4.4 or newer is on PATH")
        if not can_reach(settings):
            raise Unusable(
                "ccache reaches only redis:// and http://, with a simple password; set cache.engine to auto"
            )
        self._program, self._context = program, context
        self._stats_log = context.workspace.root / "ccache-stats.log"
        self._namesakes = context.workspace.root / "namesakes"
        self.identity = store.sha256(Path(program))
        folder = store.hold(ownership.compiler_cache("ccache")).name
        self.env: dict[str, str] = {
            "CCACHE_DIR": str(store.folder(folder)),
            "CCACHE_CONFIGPATH": "/dev/null",  # the system's could allow sloppy hits
            "CCACHE_MAXSIZE": f"{max(1, settings.size // 2**20)}Mi",
            "CCACHE_BASEDIR": str(store.home()),
            "CCACHE_NOHASHDIR": "1",
            "CCACHE_TEMPDIR": str(store.folder(folder, "tmp")),
            "CCACHE_STATSLOG": str(self._stats_log),
        }
        if settings.remote and engine.is_reachable(settings.remote, "the shared cache"):
            remote = f"{_with_password(settings.remote, settings.password)}|connect-timeout=3000"
            if remote.startswith("http"):
                remote += "|layout=flat"  # a WebDAV server makes no folder by itself
            # The second is its name before 4.7.
            self.env |= {"CCACHE_REMOTE_STORAGE": remote, "CCACHE_SECONDARY_STORAGE": remote}

    def script(self, kind: str) -> str:
        check = f"CCACHE_COMPILERCHECK=string:{self._context.identity(kind)}"
        if kind == "host":
            # Hashing what the preprocessor gives is exact, and blind to the -D flags of another arch.
            return engine.exec_script("env", check, "CCACHE_NODIRECT=1", self._program)
        # `nvcc -E` shows only one of its passes, so CUDA code is hashed by the files that it reads.
        # That alone would miss a new header that hides an old one or that __has_include asks for, so the
        # names of such headers are hashed too.
        self._namesakes.write_text("\n".join(_headers_that_could_hide(self._context.files)))
        extra = f"CCACHE_EXTRAFILES={self._namesakes}"
        return engine.exec_script("env", check, "CCACHE_DEPEND=1", extra, self._program)

    def begin(self, outside_headers: Sequence[str]) -> None:
        with self._namesakes.open("ab") as names:
            names.writelines(os.fsencode(f"\n{path}") for path in outside_headers)
        self._stats_log.write_text("")

    def stats(self) -> Stats:
        hits = misses = host_misses = errors = 0
        for entry in self._stats_log.read_text(errors="replace").split("# ")[1:]:
            source, *counters = entry.splitlines()
            hit = bool({"direct_cache_hit", "preprocessed_cache_hit"}.intersection(counters))
            hits, misses = hits + hit, misses + (not hit)
            host_misses += not hit and not source.endswith(".cu")
            errors += any(re.match(r"(remote|secondary)_storage_(error|timeout)", name) for name in counters)
        return Stats(self.name, hits, misses, host_misses, remote_errors=errors)


def _headers_that_could_hide(files: list[str]) -> list[str]:
    """The headers whose name repeats, or that lie in a folder with CUDA code or in one above it."""
    headers = [PurePath(path) for path in files if path.endswith((".h", ".hpp", ".cuh"))]
    counts = Counter(header.name for header in headers)
    near_cuda = {folder for path in files if path.endswith(".cu") for folder in PurePath(path).parents}
    return [str(header) for header in headers if counts[header.name] > 1 or header.parent in near_cuda]


def _with_password(url: str, password: str | None) -> str:
    parts = urlsplit(url)
    user, password = parts.username or "", password or parts.password or ""
    if not (user or password):
        return url
    # Over HTTP ccache needs the colon, and quotes a login that lacks it. For Redis a word alone is the password.
    login = f"{user}:{password}" if parts.scheme == "http" or (user and password) else user or password
    return parts._replace(netloc=f"{login}@{parts.netloc.rpartition('@')[2]}").geturl()
