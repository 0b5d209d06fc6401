"""Runs the tree's operator tests on two builds' own libraries, and compares their outputs bit for bit."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool import events, gpu, process, store
from buildtool.builder.products import Built
from buildtool.coverage import launches
from buildtool.source.gitstore import GitStore
from buildtool.verify import treetools
from buildtool.verify.session import Checkpoint, carry_on

_LINE = re.compile(r"<buildtool (\d+) (\w+)>")
_NAME = re.compile(r"\w+\(.*\)(?=:)")
_ABORTED = "aborted"
_MOST_PROCESSES = 12
_VRAM_FOR_A_PROCESS_MIB = 2048


@dataclass(frozen=True)
class Output:
    case: str  # as in SILU(type=f32,ne_a=[128,2,2,2])
    digest: str

    @property
    def operator(self) -> str:
        return self.case.partition("(")[0]


@dataclass(frozen=True)
class Run:
    outputs: dict[int, Output]  # by the case's number
    slices: int  # the cases were dealt out to this many processes, by the remainder of their number
    crashed: dict[int, int]  # for each slice whose process ended early, the last case that it gave
    launched: frozenset[str]  # the symbols of CUDA kernels

    def crashed_before(self, number: int) -> bool:
        """Return whether the process that had this case ended before it gave an output for it."""
        return number > self.crashed.get(number % self.slices, number)


@dataclass(frozen=True)
class Finding:
    compared: int  # cases, up to the first that differs
    difference: str | None = None
    launched: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Suite:
    """The cases of some operators on one device."""

    git: GitStore
    reference: Built
    device: str
    operators: Sequence[str]
    timeout: float  # a process that prints nothing for this long counts as crashed
    checkpoint: Checkpoint = carry_on

    def run(self, built: Built, env: Mapping[str, str], bin_dir: Path | None = None) -> Run:
        """Run the cases on a build's libraries, or on those of `bin_dir` in their place. Raises `Stopped`."""
        program = treetools.operator_tests(self.git, built, self.reference)
        bin_dir = bin_dir or built.bin_dir
        slices = self._count_processes()
        settings = {
            "BUILDTOOL_OPERATORS": f",{','.join(self.operators)},",
            "BUILDTOOL_SLICES": str(slices),
            "TEST_ARG_HARDWARE_CONCURRENCY": "2",  # one thread fills tensors, and two compute
            "OMP_WAIT_POLICY": "passive",
            "GGML_CUDA_DISABLE_GRAPHS": "1",  # a kernel that was left out would spoil a capture
        }
        with store.scratch("operators") as work:
            with ExitStack() as stack:
                children = {}
                for index in range(slices):
                    variables = {**treetools.variables(bin_dir, work), **settings, **env}
                    variables["BUILDTOOL_SLICE"] = str(index)
                    if self.device != "CPU":
                        variables |= launches.environment(work / f"kernels-{index}")
                    log = work / f"output-{index}"
                    output = stack.enter_context(log.open("wb"))
                    command: process.Command = [program, "-b", self.device]
                    children[log] = stack.enter_context(
                        process.spawn(command, output=output, env=variables, cwd=bin_dir)
                    )
                for log, child in children.items():
                    self._wait(child, log)
            return self._read(work, slices)

    def _count_processes(self) -> int:
        """Return how many processes share the cases. No output depends on it."""
        count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
        if self.device != "CPU":
            free_mib = min((card.free_mib for card in gpu.usage()), default=0)
            count = min(count, free_mib // _VRAM_FOR_A_PROCESS_MIB)
        return max(count, 1)

    def _wait(self, child: subprocess.Popen[bytes], log: Path) -> None:
        """Wait until a process ends, or has been silent for the timeout."""
        size = 0
        silent_seconds = 0
        while child.poll() is None and silent_seconds < self.timeout:
            self.checkpoint()
            with suppress(subprocess.TimeoutExpired):
                child.wait(1)
            silent_seconds = silent_seconds + 1 if log.stat().st_size == size else 0
            size = log.stat().st_size

    def _read(self, work: Path, slices: int) -> Run:
        store.raise_if_full()
        outputs: dict[int, Output] = {}
        crashed = {}
        launched: set[str] = set()
        for index in range(slices):
            log = (work / f"output-{index}").read_text(errors="replace")
            number = 0
            for line in log.splitlines():
                if (digest := _LINE.search(line)) and (name := _NAME.search(line)):
                    number = int(digest[1])
                    outputs[number] = Output(name[0], digest[2])
            if "<buildtool end>" not in log:
                crashed[index] = number
            if self.device != "CPU":
                launched |= launches.read(work / f"kernels-{index}")
        return Run(dict(sorted(outputs.items())), slices, crashed, frozenset(launched))


class Baseline:
    """The reference's outputs. Any number of candidates can be compared with them."""

    def __init__(self, suite: Suite) -> None:
        self.suite = suite
        self.unsteady: set[str] = set()  # operators that are not compared
        self._outputs: dict[int, Output] = {}
        self._is_recorded = False
        self.has_crashed = False

    def check(self, candidate: Built, env: Mapping[str, str]) -> Finding:
        """Compare a candidate. A difference counts once the reference has given the same bits three times."""
        self.record()
        with events.step(f"Run the candidate's operator tests on {self.suite.device}"):
            run = self.suite.run(candidate, env)
        if self._compare(candidate, run).difference:
            with events.step(f"Run the reference's operator tests on {self.suite.device} twice more"):
                self._repeat()
                self._repeat()
        return self._compare(candidate, run)

    def describe(self) -> str:
        """Say which operators were asked for, and what was left out."""
        parts = [", ".join(self.suite.operators)]
        if self.has_crashed:
            parts.append("as far as the reference ran them before it crashed")
        if self.unsteady:
            parts.append(f"but for {', '.join(sorted(self.unsteady))}, which the reference doesn't repeat")
        return "; ".join(parts)

    def record(self) -> None:
        """Run the reference, unless that was done."""
        if self._is_recorded:
            return
        with events.step(f"Run the reference's operator tests on {self.suite.device}"):
            run = self.suite.run(self.suite.reference, {})
        self._outputs = {
            number: output for number, output in run.outputs.items() if output.digest != _ABORTED
        }
        self.has_crashed = bool(run.crashed)
        self._is_recorded = True

    def _repeat(self) -> None:
        """Drop each operator of which a case doesn't repeat: its other cases may just have been lucky."""
        again = replace(self.suite, checkpoint=carry_on).run(self.suite.reference, {})
        for number, output in self._outputs.items():
            if again.outputs.get(number) != output and not again.crashed_before(number):
                self.unsteady.add(output.operator)
        self._outputs = {
            number: output for number, output in self._outputs.items() if output.operator not in self.unsteady
        }

    def _compare(self, candidate: Built, run: Run) -> Finding:
        own, other = candidate.record.kernels, self.suite.reference.record.kernels
        may_lack_kernels = own is not None and (other is None or own.selection != other.selection)
        compared = 0
        for number, expected in self._outputs.items():
            output = run.outputs.get(number)
            if output is None and run.crashed_before(number):
                return Finding(compared + 1, f"the operator tests ended at or before {expected.case}")
            if output is None or (output.digest == _ABORTED and may_lack_kernels):
                continue  # its back end doesn't take this case
            compared += 1
            if output != expected:
                what = "aborts" if output.digest == _ABORTED else "gives other bits"
                return Finding(compared, f"the operator test {expected.case} {what}")
        return Finding(compared, launched=run.launched)
