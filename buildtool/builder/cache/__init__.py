"""Chooses a compiler cache, tries it, and builds without a cache if it fails.

CMake is always given the same two launcher scripts. Only their content names the engine, so a
change of engine changes no command line and recompiles nothing.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from buildtool import events
from buildtool.builder import toolchain
from buildtool.builder.cache import ccache, config, sccache
from buildtool.builder.cache.engine import CacheContext, CacheEngine, CacheStats, CacheUnusable, exec_script
from buildtool.builder.toolkit import Toolkit
from buildtool.state import store
from buildtool.system import diagnosis


@contextmanager
def use_compiler_cache(context: CacheContext) -> Iterator[CacheEngine]:
    """Start the configured engine for the length of the block, and make the workspace's launchers call it."""
    with ExitStack() as stack:
        cache_engine = _start_engine(stack, config.load_user_config(), context)
        _install_launcher(cache_engine, context, "host", None)
        if context.toolchain.cuda:
            _install_launcher(cache_engine, context, "cuda", context.toolchain.cuda)
        yield cache_engine


def _install_launcher(
    cache_engine: CacheEngine, context: CacheContext, kind: str, kit: Toolkit | None
) -> None:
    """Write the launcher for "host" or "cuda" code. It bypasses the engine if a trial compile through it fails."""
    launcher = context.workspace.write_launcher(kind, cache_engine.launcher_script(kind))
    success_key = ("launcher", cache_engine.identity, kind, context.compiler_identity(kind))
    if cache_engine.name == "none" or store.read_memo(*success_key):
        return
    error_output = toolchain.run_trial_compile(context.toolchain.host, kit, [launcher], cache_engine.env)
    if error_output:
        cause = diagnosis.diagnose(error_output).cause
        events.warn(f"{cache_engine.name} fails on {kind} code here, so that is compiled without it: {cause}")
        context.workspace.write_launcher(kind, exec_script())
    else:
        store.write_memo(True, *success_key)


def report_stats(cache_engine: CacheEngine) -> CacheStats | None:
    """Report and return the engine's hits and misses since `begin_build`."""
    stats = cache_engine.read_stats()
    if stats is None:
        return None
    if stats.hits + stats.misses:
        elsewhere = f", {stats.distributed} steps on other machines" if stats.distributed else ""
        events.detail(f"{stats.engine}: {stats.hits} hits, {stats.misses} compiled{elsewhere}.")
    if stats.remote_errors:
        events.warn(f"The cache failed {stats.remote_errors} times; check cache.remote and its password.")
    return stats


def _start_engine(stack: ExitStack, settings: config.UserConfig, context: CacheContext) -> CacheEngine:
    """Return the configured engine, which runs until `stack` closes. If it is unusable, warn and use no cache."""
    if settings.cache.engine == "none":
        return CacheEngine()
    ccache_would_do = (
        settings.cache.engine == "auto"
        and not settings.distributed
        and ccache.supports_remote(settings.cache)
    )
    try:
        if settings.cache.engine == "ccache" or (ccache_would_do and ccache.find_ccache()):
            return ccache.Ccache(settings.cache, context)
        return stack.enter_context(sccache.start_sccache(settings, context))
    except CacheUnusable as problem:
        events.warn(f"Building without a compiler cache: {problem}")
        return CacheEngine()
