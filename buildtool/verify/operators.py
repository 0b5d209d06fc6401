"""Runs the tree's operator tests on two builds' own libraries, and compares their outputs bit for bit."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool import events, process, store
from buildtool.builder.products import Built
from buildtool.coverage import launches
from buildtool.source.gitstore import GitStore
from buildtool.verify import treetools

_LINE = re.compile(r"<buildtool (\d+) (\w+)>")
_NAME = re.compile(r"\w+\(.*\)(?=:)")
_ABORTED = "aborted"


@dataclass(frozen=True)
class Output:
    case: str  # as in SILU(type=f32,ne_a=[128,2,2,2])
    digest: str

    @property
    def operator(self) -> str:
        return self.case.partition("(")[0]


@dataclass(frozen=True)
class Run:
    outputs: dict[int, Output]  # by step
    is_whole: bool  # neither cut short nor crashed
    crashed: bool
    launched: frozenset[str]  # the symbols of CUDA kernels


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
    timeout: float
    steps: int | None = None  # where a run ends; None for the last case

    @property
    def name(self) -> str:
        return f"operators on {self.device}"

    def run(self, built: Built, env: Mapping[str, str], bin_dir: Path | None = None) -> Run:
        """Run the cases on a build's libraries, or on those of `bin_dir` in their place."""
        program = treetools.operator_tests(self.git, built, self.reference)
        bin_dir = bin_dir or built.bin_dir
        settings = {
            "BUILDTOOL_OPERATORS": f",{','.join(self.operators)},",
            "TEST_ARG_HARDWARE_CONCURRENCY": "2",  # one thread fills tensors, and two compute
            "OMP_WAIT_POLICY": "passive",
            "GGML_CUDA_DISABLE_GRAPHS": "1",  # a kernel that was left out would spoil a capture
        }
        if self.steps is not None:
            settings["BUILDTOOL_STEPS"] = str(self.steps)
        with store.scratch("operators") as work, (work / "output").open("wb") as output:
            full = {**treetools.variables(bin_dir, work), **settings, **env}
            if self.device != "CPU":
                full |= launches.environment(work / "kernels")
            with (
                process.spawn([program, "-b", self.device], output=output, env=full, cwd=bin_dir) as child,
                suppress(subprocess.TimeoutExpired),
            ):
                child.wait(self.timeout)
            text = (work / "output").read_text(errors="replace")
            launched = launches.read(work / "kernels") if self.device != "CPU" else frozenset()
        outputs = {}
        for line in text.splitlines():
            if (found := _LINE.search(line)) and (name := _NAME.search(line)):
                outputs[int(found[1])] = Output(name[0], found[2])
        is_whole = "<buildtool end>" in text
        return Run(outputs, is_whole, not is_whole and "<buildtool cut>" not in text, launched)


@dataclass(frozen=True)
class OperatorRun:
    """A candidate's run of a suite, all of whose outputs were compared."""

    suite: Suite
    built: Built
    env: dict[str, str]
    launched: frozenset[str]


class Baseline:
    """The reference's outputs, as many as fit in `seconds`. Any number of candidates can be compared with them."""

    def __init__(self, suite: Suite, seconds: float) -> None:
        treetools.operator_tests(suite.git, suite.reference, suite.reference)
        with events.step(f"Run the reference's operator tests on {suite.device}, twice"):
            first = suite.run(suite.reference, {"BUILDTOOL_SECONDS": str(seconds)})
            self.is_whole = first.is_whole
            self.suite = replace(suite, steps=max(first.outputs, default=0))
            self.unsteady: set[str] = set()  # operators that are not compared
            self._outputs = {step: each for step, each in first.outputs.items() if each.digest != _ABORTED}
            self._repeat()

    def check(self, candidate: Built, env: Mapping[str, str]) -> Finding:
        """Compare a candidate. A difference counts once the reference has given the same bits four times."""
        with events.step(f"Run the candidate's operator tests on {self.suite.device}"):
            run = self.suite.run(candidate, env)
            if self._compare(candidate, run).difference:
                self._repeat()
                self._repeat()
            return self._compare(candidate, run)

    def describe(self) -> str:
        """Say which operators were asked for, and what was left out."""
        parts = [", ".join(self.suite.operators)]
        if not self.is_whole:
            parts.append("as far as the budget allowed")
        if self.unsteady:
            parts.append(f"but for {', '.join(sorted(self.unsteady))}, which the reference doesn't repeat")
        return "; ".join(parts)

    def _repeat(self) -> None:
        """Drop each operator of which a case doesn't repeat: its other cases may just have been lucky."""
        again = self.suite.run(self.suite.reference, {}).outputs
        self.unsteady |= {each.operator for step, each in self._outputs.items() if again.get(step) != each}
        self._outputs = {
            step: each for step, each in self._outputs.items() if each.operator not in self.unsteady
        }

    def _compare(self, candidate: Built, run: Run) -> Finding:
        own, other = candidate.record.kernels, self.suite.reference.record.kernels
        may_lack_kernels = own is not None and (other is None or own.selection != other.selection)
        compared = 0
        for step, expected in self._outputs.items():
            output = run.outputs.get(step)
            if output is None and run.crashed and step > max(run.outputs, default=0):
                return Finding(compared + 1, f"the operator tests ended at or before {expected.case}")
            if output is None or (output.digest == _ABORTED and may_lack_kernels):
                continue  # its back end doesn't take this case
            compared += 1
            if output != expected:
                what = "aborts" if output.digest == _ABORTED else "gives other bits"
                return Finding(compared, f"the operator test {expected.case} {what}")
        return Finding(compared, launched=run.launched)
