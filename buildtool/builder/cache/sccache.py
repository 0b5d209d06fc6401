"""The compiler cache engine that runs sccache. Each build has a server of its own, which ends with it."""

import json
import os
import shutil
import sysconfig
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from buildtool import diagnosis, events, ownership, process, store
from buildtool.builder import compilers
from buildtool.builder.cache import engine
from buildtool.builder.cache.config import Cache, Config, Distributed
from buildtool.builder.cache.engine import Context, Engine, Stats, Unusable

_START_SECONDS = 60
# sccache hashes -ffile-prefix-map, which names the workspace, but not the preprocessor's flags.
_HIDE_WORKSPACE = """\
for word do
  shift
  case $word in *,*) ;; -ffile-prefix-map=*) word=-Wp,-fmacro-prefix-map=${word#*=} ;; esac
  set -- "$@" "$word"
done
"""
_NETWORK = ("AWS_", "SSL_CERT_")


def find(name: str = "sccache") -> str | None:
    """The program's path, looked for first where its wheel puts it, which need not be on PATH."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


@contextmanager
def start(settings: Config, context: Context) -> Iterator["Sccache"]:
    if not (program := find()):
        raise Unusable("neither ccache nor sccache is installed")
    for name in ("sccache", "sccache-dist"):
        store.hold(ownership.compiler_cache(name))
    with store.scratch("sccache") as work, ExitStack() as stack:
        cluster = settings.distributed
        if cluster and not engine.is_reachable(cluster.scheduler, "the distributed compilers"):
            cluster = None
        (work / "config.toml").write_text(_dist_config(cluster) if cluster else "")  # the folder is private
        # A socket's path may be at most 107 bytes, and the state folder's may be longer.
        handle = os.open(work, os.O_RDONLY)
        stack.callback(os.close, handle)
        found = Sccache(program, settings.cache, context, Path(f"/proc/{os.getpid()}/fd/{handle}"))
        if (remote := _remote(settings.cache)) and (problem := found.serve(stack, remote)):
            events.warn(f"Building without the shared cache: {problem}")
            remote = {}
        if not remote and (problem := found.serve(stack, {})):
            raise Unusable(f"sccache doesn't start: {problem}")
        if cluster:
            found.join(cluster)
        yield found


class Sccache(Engine):
    name = "sccache"

    def __init__(self, program: str, settings: Cache, context: Context, work: Path) -> None:
        self._program, self._context, self._work = program, context, work
        url = urlsplit(settings.remote or "")
        in_url = url.password or url.username or ""  # alone before the @, a name is a password or a token
        self._secrets = [word for word in (settings.password, in_url, unquote(in_url)) if word]
        self.identity = store.sha256(Path(program))
        self.env: dict[str, str] = {
            "SCCACHE_SERVER_UDS": str(work / "socket"),
            "SCCACHE_CONF": str(work / "config.toml"),
            "SCCACHE_CACHED_CONF": str(work / "cached.toml"),
            "SCCACHE_DIR": str(store.folder(ownership.compiler_cache("sccache").name)),
            "SCCACHE_CACHE_SIZE": str(settings.size),
            "SCCACHE_BASEDIRS": f"{context.workspace.root}:{store.home()}",
            "SCCACHE_DIRECT": "false",  # it would miss a new header that hides an old one
            "SCCACHE_IGNORE_SERVER_IO_ERROR": "1",
            "SCCACHE_IDLE_TIMEOUT": "60",  # for a server that a client starts if ours dies
        }

    def serve(self, stack: ExitStack, remote: dict[str, str]) -> str | None:
        """Start the server for as long as `stack` lasts. Returns the reason if it doesn't start."""
        env = compilers.environment() | self.env | remote
        env |= {"SCCACHE_START_SERVER": "1", "SCCACHE_NO_DAEMON": "1", "SCCACHE_IDLE_TIMEOUT": "0"}
        said = self._work / "server.log"
        with ExitStack() as attempt:
            output = attempt.enter_context(said.open("wb"))
            server = attempt.enter_context(
                process.spawn([self._program], output=output, env=env, cwd=self._work)
            )
            deadline = time.monotonic() + _START_SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                if (self._work / "socket").exists():
                    stack.push(attempt.pop_all())
                    return None
                time.sleep(0.005)
        problem = diagnosis.diagnose(said.read_text(errors="replace")).cause
        for secret in self._secrets:
            problem = problem.replace(secret, "***")
        return problem

    def join(self, cluster: Distributed) -> None:
        status = self._ask("--dist-status").get("SchedulerStatus")
        cores = status[1]["num_cpus"] if status else 0
        if cores:
            self.jobs = cluster.jobs or cores
        else:
            events.warn("The scheduler has no worker or refuses the token, so everything is compiled here.")

    def script(self, kind: str) -> str:
        run = engine.exec_script(
            "env", f"SCCACHE_C_CUSTOM_CACHE_BUSTER={self._context.identity(kind)}", self._program
        )
        return _HIDE_WORKSPACE + run if kind == "host" else run

    def _ask(self, *flags: str) -> dict[str, Any]:
        output = process.capture([self._program, *flags], env=compilers.environment() | self.env).output
        try:
            return dict(json.loads(output))
        except ValueError:
            return {}

    def begin(self, outside_headers: Sequence[str]) -> None:
        self._ask("--zero-stats")

    def stats(self) -> Stats | None:
        if not (stats := self._ask("--show-stats", "--stats-format=json").get("stats")):
            return None
        hits, misses = (stats[name]["counts"] for name in ("cache_hits", "cache_misses"))
        # Each of nvcc's inner steps is counted under a name of its own. A unit is a hit only if all are.
        cuda_units = hits.get("CUDA", 0) + misses.get("CUDA", 0)
        cuda_misses = min(cuda_units, max(misses.get(step, 0) for step in ("CUDA", "PTX", "CUBIN")))
        return Stats(
            self.name,
            hits.get("C/C++", 0) + cuda_units - cuda_misses,
            misses.get("C/C++", 0) + cuda_misses,
            misses.get("C/C++", 0),
            sum(stats["dist_compiles"].values()),
            stats["cache_write_errors"] + stats["cache_read_errors"] + stats["cache_timeouts"],
        )


def _remote(settings: Cache) -> dict[str, str]:
    """The server's variables for the shared cache; none if there is none, or it is down."""
    if settings.remote is None:
        return {}
    parts = urlsplit(settings.remote)
    if settings.address and not engine.is_reachable(settings.address, "the shared cache"):
        return {}
    host, path = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", parts.path.strip("/")
    login = {
        "USERNAME": unquote(parts.username or ""),
        "PASSWORD": settings.password or unquote(parts.password or ""),
    }
    if (
        parts.scheme.startswith("redis") and not login["PASSWORD"]
    ):  # redis://PASSWORD@HOST, as ccache reads it
        login = {"PASSWORD": login["USERNAME"]}
    values: dict[str, str | None]
    if parts.scheme == "s3":
        region = settings.region or os.environ.get("AWS_REGION") or "us-east-1"
        values = {
            "BUCKET": parts.hostname,
            "S3_KEY_PREFIX": path,
            "ENDPOINT": settings.endpoint,
            "REGION": region,
        }
    elif parts.scheme.startswith("redis"):
        values = {f"REDIS_{key}": value for key, value in {"ENDPOINT": host, "DB": path, **login}.items()}
    else:
        values = {f"WEBDAV_{key}": value for key, value in {"ENDPOINT": f"{host}/{path}", **login}.items()}
    passed = {name: value for name, value in os.environ.items() if name.startswith(_NETWORK)}
    return passed | {f"SCCACHE_{name}": value for name, value in values.items() if value}


def _dist_config(cluster: Distributed) -> str:
    folder = store.folder(ownership.compiler_cache("sccache-dist").name)
    return (
        f"[dist]\nscheduler_url = {json.dumps(cluster.scheduler)}\n"
        f"cache_dir = {json.dumps(str(folder), ensure_ascii=False)}\n"
        f'[dist.auth]\ntype = "token"\ntoken = {json.dumps(cluster.token)}\n'
    )
