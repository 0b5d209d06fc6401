"""The compiler cache."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from buildtool import store
from buildtool.build.toolchain import Toolchain


@dataclass(frozen=True)
class Launcher:
    values: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)


@contextmanager
def launcher(toolchain: Toolchain, workspace: Path, files: list[str], log: Path) -> Iterator[Launcher]:
    ccache = shutil.which("ccache")
    if not ccache:
        yield Launcher()
        return
    env = {
        "CCACHE_DIR": str(store.folder("ccache")),
        "CCACHE_BASEDIR": str(workspace),
        "CCACHE_NOHASHDIR": "1",
    }
    host = f"env;CCACHE_NODIRECT=1;CCACHE_COMPILERCHECK=string:{toolchain.host.identity};{ccache}"
    values = {"CMAKE_C_COMPILER_LAUNCHER": host, "CMAKE_CXX_COMPILER_LAUNCHER": host}
    if toolchain.cuda:
        headers = [path for path in files if path.endswith((".h", ".hpp", ".cuh"))]
        counts = Counter(PurePath(path).name for path in headers)
        (workspace / "namesakes").write_text("\n".join(p for p in headers if counts[PurePath(p).name] > 1))
        identity = store.digest([toolchain.host.identity, toolchain.cuda.identity()])
        values["CMAKE_CUDA_COMPILER_LAUNCHER"] = (
            f"env;CCACHE_DEPEND=1;CCACHE_EXTRAFILES={workspace}/namesakes;"
            f"CCACHE_COMPILERCHECK=string:{identity};{ccache}"
        )
    yield Launcher(values, env)
