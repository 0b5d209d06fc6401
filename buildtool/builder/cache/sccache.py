"""The compiler cache engine that runs sccache. Each build has its own sccache server, which ends with it."""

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

from buildtool import events
from buildtool.builder import compilers
from buildtool.builder.cache import engine
from buildtool.builder.cache.config import CacheSettings, DistributedSettings, UserConfig
from buildtool.builder.cache.engine import CacheContext, CacheEngine, CacheStats, CacheUnusable
from buildtool.state import ownership, store
from buildtool.system import diagnosis, process

_START_SECONDS = 60
# sccache hashes -ffile-prefix-map, which names the workspace, but not the preprocessor's flags.
_HIDE_WORKSPACE = """\
for word do
  shift
  case $word in *,*) ;; -ffile-prefix-map=*) word=-Wp,-fmacro-prefix-map=${word#*=} ;; esac
  set -- "$@" "$word"
done
"""
# The shell's variables with these prefixes are passed on, since the server needs them to reach a shared cache.
_NETWORK_VARIABLE_PREFIXES = ("AWS_", "SSL_CERT_")


def find_program(name: str = "sccache") -> str | None:
    """Return the path of a program. The folder of its wheel comes first, and need not be on PATH."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


@contextmanager
def start_sccache(settings: UserConfig, context: CacheContext) -> Iterator["Sccache"]:
    """Run an sccache server for the length of the block, and yield its engine.

    A shared cache or a cluster that doesn't work is left out with a warning. `CacheUnusable` is raised if the
    server doesn't start even so.
    """
    program = find_program()
    if not program:
        raise CacheUnusable("neither ccache nor sccache is installed")
    for name in ("sccache", "sccache-dist"):
        store.mark_in_use(ownership.compiler_cache_path(name))
    with store.scratch_folder("sccache") as scratch, ExitStack() as stack:
        cluster = settings.distributed
        if cluster and not engine.check_reachable(cluster.scheduler, "the distributed compilers"):
            cluster = None
        # The file may hold the cluster's token, since only this user can read the folder.
        (scratch / "config.toml").write_text(_cluster_config(cluster) if cluster else "")

        # A socket's path may be at most 107 bytes, and the state folder's path may be longer.
        descriptor = os.open(scratch, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        short_path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")

        cache_engine = Sccache(program, settings.cache, context, short_path)
        cache_engine.start_server(stack, _shared_cache_variables(settings.cache))
        if cluster:
            cache_engine.join_cluster(cluster)
        yield cache_engine


class Sccache(CacheEngine):
    """Runs each compile through an sccache server, whose socket and settings are in a temporary folder."""

    name = "sccache"

    def __init__(self, program: str, settings: CacheSettings, context: CacheContext, folder: Path) -> None:
        self._program = program
        self._context = context
        self._folder = folder
        url = urlsplit(settings.remote or "")
        # A name that stands alone before the @ is a password or a token.
        url_secret = url.password or url.username or ""
        self._secrets = [secret for secret in (settings.password, url_secret, unquote(url_secret)) if secret]
        self.identity = store.cached_sha256(Path(program))
        self.env: dict[str, str] = {
            "SCCACHE_SERVER_UDS": str(folder / "socket"),
            "SCCACHE_CONF": str(folder / "config.toml"),
            "SCCACHE_CACHED_CONF": str(folder / "cached.toml"),
            "SCCACHE_DIR": str(store.make_folder(ownership.compiler_cache_path("sccache").name)),
            "SCCACHE_CACHE_SIZE": str(settings.size),
            "SCCACHE_BASEDIRS": f"{context.workspace.root}:{store.home()}",
            "SCCACHE_DIRECT": "false",  # direct mode would miss a new header that hides an old header
            "SCCACHE_IGNORE_SERVER_IO_ERROR": "1",
            "SCCACHE_IDLE_TIMEOUT": "60",  # for the server that a client starts if the first server dies
        }

    def start_server(self, stack: ExitStack, shared_cache_variables: dict[str, str]) -> None:
        """Run the server until `stack` closes, without the shared cache if it doesn't start with it."""
        if shared_cache_variables:
            problem = self._try_to_start(stack, shared_cache_variables)
            if not problem:
                return
            events.warn(f"Building without the shared cache: {problem}")
        problem = self._try_to_start(stack, {})
        if problem:
            raise CacheUnusable(f"sccache doesn't start: {problem}")

    def _try_to_start(self, stack: ExitStack, shared_cache_variables: dict[str, str]) -> str | None:
        """Run the server until `stack` closes, and return None. If it doesn't start, return the reason."""
        env = compilers.build_environment() | self.env | shared_cache_variables
        env |= {"SCCACHE_START_SERVER": "1", "SCCACHE_NO_DAEMON": "1", "SCCACHE_IDLE_TIMEOUT": "0"}
        log = self._folder / "server.log"
        with ExitStack() as attempt:
            output = attempt.enter_context(log.open("wb"))
            server = attempt.enter_context(
                process.spawn([self._program], output=output, env=env, cwd=self._folder)
            )
            deadline = time.monotonic() + _START_SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                if (self._folder / "socket").exists():
                    stack.push(attempt.pop_all())
                    return None
                time.sleep(0.005)
        problem = diagnosis.diagnose(log.read_text(errors="replace")).cause
        for secret in self._secrets:
            problem = problem.replace(secret, "***")
        return problem

    def join_cluster(self, cluster: DistributedSettings) -> None:
        """Set `jobs` to what the cluster takes, or warn if the cluster has no worker."""
        status = self._query_server("--dist-status").get("SchedulerStatus")
        cores = status[1]["num_cpus"] if status else 0
        if cores:
            self.jobs = cluster.jobs or cores
        else:
            events.warn("The scheduler has no worker or refuses the token, so everything is compiled here.")

    def launcher_script(self, kind: str) -> str:
        """Return the shell lines that compile "host" or "cuda" code through sccache."""
        cache_buster = f"SCCACHE_C_CUSTOM_CACHE_BUSTER={self._context.compiler_identity(kind)}"
        script = engine.exec_script("env", cache_buster, self._program)
        if kind == "host":
            return _HIDE_WORKSPACE + script
        return script

    def _query_server(self, *flags: str) -> dict[str, Any]:
        """Run sccache with these flags, and return the JSON object that it prints, or an empty object."""
        output = process.run_captured(
            [self._program, *flags], env=compilers.build_environment() | self.env
        ).output
        try:
            return dict(json.loads(output))
        except ValueError:
            return {}

    def begin_build(self, outside_files: Sequence[str]) -> None:
        """Start counting hits."""
        self._query_server("--zero-stats")

    def read_stats(self) -> CacheStats | None:
        """Return the hits and misses since `begin_build`, or None if the server doesn't answer."""
        stats = self._query_server("--show-stats", "--stats-format=json").get("stats")
        if not stats:
            return None
        hits = stats["cache_hits"]["counts"]
        misses = stats["cache_misses"]["counts"]
        # Each of nvcc's inner steps is counted under its own name. A file is a hit only if all its steps are.
        cuda_files = hits.get("CUDA", 0) + misses.get("CUDA", 0)
        most_step_misses = max(misses.get(step, 0) for step in ("CUDA", "PTX", "CUBIN"))
        cuda_misses = min(cuda_files, most_step_misses)
        host_misses = misses.get("C/C++", 0)
        return CacheStats(
            engine=self.name,
            hits=hits.get("C/C++", 0) + cuda_files - cuda_misses,
            misses=host_misses + cuda_misses,
            host_misses=host_misses,
            distributed=sum(stats["dist_compiles"].values()),
            remote_errors=stats["cache_write_errors"] + stats["cache_read_errors"] + stats["cache_timeouts"],
        )


def _shared_cache_variables(settings: CacheSettings) -> dict[str, str]:
    """Return the server's variables for the shared cache. There are none if it is not configured, or is down."""
    if settings.remote is None:
        return {}
    if settings.address and not engine.check_reachable(settings.address, "the shared cache"):
        return {}
    variables = {
        name: value for name, value in os.environ.items() if name.startswith(_NETWORK_VARIABLE_PREFIXES)
    }
    for name, value in _storage_settings(settings.remote, settings).items():
        if value:
            variables[f"SCCACHE_{name}"] = value
    return variables


def _storage_settings(remote: str, settings: CacheSettings) -> dict[str, str | None]:
    """Return sccache's settings for the S3, Redis or WebDAV storage at a URL, without the prefix SCCACHE_."""
    url = urlsplit(remote)
    path = url.path.strip("/")
    if url.scheme == "s3":
        return {
            "BUCKET": url.hostname,
            "S3_KEY_PREFIX": path,
            "ENDPOINT": settings.endpoint,
            "REGION": settings.region or os.environ.get("AWS_REGION") or "us-east-1",
        }
    endpoint = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
    user = unquote(url.username or "")
    password = settings.password or unquote(url.password or "")
    if not url.scheme.startswith("redis"):
        return {"WEBDAV_ENDPOINT": f"{endpoint}/{path}", "WEBDAV_USERNAME": user, "WEBDAV_PASSWORD": password}
    if not password:
        # The URL is redis://PASSWORD@HOST, which ccache reads in the same way.
        password = user
        user = ""
    return {"REDIS_ENDPOINT": endpoint, "REDIS_DB": path, "REDIS_USERNAME": user, "REDIS_PASSWORD": password}


def _cluster_config(cluster: DistributedSettings) -> str:
    """Return the content of sccache's config.toml for compiling on a cluster."""
    folder = store.make_folder(ownership.compiler_cache_path("sccache-dist").name)
    return (
        f"[dist]\nscheduler_url = {json.dumps(cluster.scheduler)}\n"
        f"cache_dir = {json.dumps(str(folder), ensure_ascii=False)}\n"
        f'[dist.auth]\ntype = "token"\ntoken = {json.dumps(cluster.token)}\n'
    )
