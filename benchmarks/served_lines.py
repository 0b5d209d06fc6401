"""Find the lines of the default pin that run when it serves the deployments of served_lines.yaml.

A build with gcov's counters starts, takes the scenarios of `verify` and a client's calls, and stops. Counters make
the CPU's kernels many times slower, so those are counted in a second build, on two short prompts.
A CUDA kernel has no counters: once it is launched, each line that its PTX comes from counts, in any branch.
"""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from buildtool import events
from buildtool.builder import builder, ninja
from buildtool.changes import compile_commands, kernel_code
from buildtool.changes.change_set import CounterRequirement
from buildtool.coverage import counters, instrumented_build
from buildtool.recipe import loading
from buildtool.server import flags
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.server.tap import TapCapture
from buildtool.state import store
from buildtool.targets import resolve
from buildtool.targets.project import Project
from buildtool.verify.cases import api_scenarios, scenarios
from buildtool.verify.cases.basic_requests import BasicWorkload
from buildtool.verify.cases.record_replay import RecordingWorkload
from buildtool.verify.cases.server_case import ServerCase
from buildtool.verify.plan import host_checks
from buildtool.verify.runners import server_run

_SECONDS = 3600  # far more than is needed
_CONTEXT, _MICRO_BATCH = 2048, 512  # as in the profiles
_KERNELS = "ggml/src/ggml-cpu/"
_HOST = ("src/", "common/", "tools/server/")
_CUDA = "ggml/src/ggml-cuda/"

Line = tuple[str, int]  # its file and number


def find(work: Path, arch: str) -> set[Line]:
    """Return the lines that ran: for the CPU those of the host code, else those of ggml-cuda. `work` keeps them."""
    kept = work / f"served-lines-{arch}.json"
    if not kept.exists():
        project = Project(
            loading.load_recipe(Path(__file__).with_suffix(".yaml")), arch=(arch,), kernels="models"
        )
        planned = [
            *scenarios.make_standard_scenarios(_CONTEXT, _MICRO_BATCH, project.recipe.verify.depth),
            scenarios.drafts_scenario(_CONTEXT),
        ]
        played = RecordingWorkload(
            [api_scenarios.CHAT, api_scenarios.STOPS, api_scenarios.ENDPOINTS, *planned]
        )
        if arch == "cpu":
            _build(project, work / "kernels", (_KERNELS,))
            _build(project, work / "host", _HOST)
            lines = _serve(project, work / "host", played)
            lines += _serve(project, work / "kernels", BasicWorkload(tokens=6, brief=True))
        else:
            with_ptx = ("-lineinfo", f"--generate-code=arch=compute_{arch},code=compute_{arch}")
            _build(project, work / "cuda", (_CUDA,), with_ptx)
            lines = _serve(project, work / "cuda", played)
        store.write_json(kept, lines)
    return {(file, line) for file, line in json.loads(kept.read_text())}


def _build(project: Project, folder: Path, folders: tuple[str, ...], extra: tuple[str, ...] = ()) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    built, job = project.build(project.arches[0]), project.make_job(project.series, project.arches[0])
    with builder.hold_compiled_workspace(project.git, job, None) as workspace:
        commands = compile_commands.read_build_commands(workspace, job.programs)
        counted = [
            replace(unit, command=(*unit.command, *extra))
            for unit in commands.units
            if any(path.startswith(folders) for path in unit.reads)
        ]
        compiler = compile_commands.UnitCompiler(workspace, workspace.root)
        instrumented_build.build_with_counters(
            compiler, built, counted, commands.links, folder, ninja.default_job_count()
        )


def _serve(project: Project, folder: Path, workload: RecordingWorkload | BasicWorkload) -> list[Line]:
    arch = project.arches[0]
    target = replace(resolve.resolve(project, arch), binary=folder / "bin/llama-server", files=None)
    template = host_checks.choose_chat_template(project.git, project.series.tree, [])
    gcov = counters.find_gcov(project.make_job(project.series, arch).toolchain.host.cxx.path)
    assert gcov and template, "The compiler has no gcov, or the tree no chat template."
    return lines_of(target, project.prepare_profiles(), template, workload, gcov)


def lines_of(
    target: ServerBuild,
    profiles: Collection[ServerProfile],
    template: Path,
    workload: RecordingWorkload | BasicWorkload,
    gcov: Path,
) -> list[Line]:
    """Serve each profile on a build that has counters, and return the lines that ran."""
    launched: set[str] = set()
    with store.scratch_folder("counts") as counts:
        for profile in profiles:
            # No untrained draft is accepted unless the server is told to.
            args = (*profile.args, "--chat-template-file", str(template), "--spec-synth-len", "2")
            case = ServerCase(
                replace(profile, args=args),
                workload,
                flags.ACCESS_AND_LOGGING_OVERRIDES + flags.SCENARIO_OVERRIDES,
                counters.counting_environment(counts),
            )
            with events.step(f"Serve {profile.name}"):
                capture = TapCapture(counts / profile.name)
                launched |= server_run.run_case(
                    target, case, capture, _SECONDS, list_kernels=target.cuda
                ).launched
        counted = counters.read_counted_lines(gcov, target.binary.parents[1], counts)
    lines = {line for line, met in counted.items() if CounterRequirement.LINE in met}
    if target.cuda:
        lines.update(kernel_lines(target.binary.with_name("libggml-cuda.so"), launched))
    return sorted(lines)


def kernel_lines(library: Path, symbols: Collection[str]) -> Iterator[Line]:
    """Yield the lines of ggml-cuda that the PTX of these kernels comes from."""
    wheel_files = metadata.files("nvidia-cuda-cuobjdump") or []
    cuobjdump = next(Path(file.locate()) for file in wheel_files if file.name == "cuobjdump")
    dump = subprocess.check_output([cuobjdump, "--dump-ptx", library], text=True)
    for unit in dump.split("Fatbin ptx code:"):
        files = dict(re.findall(r'(?m)^\.file\s+(\d+) ".*?/(ggml/src/ggml-cuda/.*?)"', unit))
        for symbol, body in re.findall(r"(?ms)\.entry (\w+)\((.*?)(?=\.entry |\.func |\Z)", unit):
            if kernel_code.portable_symbol(symbol) in symbols:
                for file, line in re.findall(r"\.loc\s+(\d+) (\d+)", body):
                    if file in files:
                        yield os.path.normpath(files[file]), int(line)
