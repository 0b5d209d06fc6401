"""Running the tree's operator tests on two builds' own libraries, and comparing their outputs bit for bit."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool import events
from buildtool.builder.build_store import StoredBuild
from buildtool.coverage import launches
from buildtool.source.gitstore import GitStore
from buildtool.state import store
from buildtool.system import diagnosis, gpu, process
from buildtool.verify.cases.request_session import Checkpoint, never_stop
from buildtool.verify.runners.tree_programs import compile_operator_tests, program_environment

# operators.cpp prints a case's number, ticket and digest on the line on which the tests print the case's name.
_CASE_RESULT = re.compile(r"<buildtool (?P<number>\d+) (?P<ticket>\d+) (?P<digest>\w+)>")
_CASE_NAME = re.compile(r"\w+\(.*\)(?=:)")
# It prints this word in place of the digest if ggml aborts.
_ABORTED = "aborted"
_END_MARK = "<buildtool end>"

_MOST_PROCESSES = 16
_VRAM_FOR_A_PROCESS_MIB = 2048


def ample_vram_mib() -> int:
    """Return the free VRAM that is ample for as many processes as this machine ever runs the tests in."""
    return _count_processes_for_cores() * _VRAM_FOR_A_PROCESS_MIB


def _count_processes_for_cores() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)


@dataclass(frozen=True)
class OperatorOutput:
    """The digest of what one case of the operator tests computed."""

    # An example is SILU(type=f32,ne_a=[128,2,2,2]).
    case_name: str
    digest: str
    # The case runs in the process whose index is this number modulo the number of processes.
    ticket: int

    @property
    def operator(self) -> str:
        """Return the name of the operator that the case tests."""
        return self.case_name.partition("(")[0]


@dataclass(frozen=True)
class OperatorRun:
    """The outputs of one build in one run of the operator tests."""

    outputs_by_number: dict[int, OperatorOutput]
    # The cases were dealt out to this many processes.
    process_count: int
    # For each process that ended early, this has the number of the last case for which it gave an output.
    last_case_by_crashed_process: dict[int, int]
    # The symbols of the CUDA kernels that ran.
    launched: frozenset[str]
    # Whether a process ran out of VRAM on a card that has less free than one process may need.
    lacked_vram: bool = False

    def has_crashed_before(self, case_number: int, ticket: int) -> bool:
        """Return whether the process that had this case ended before it gave an output for the case."""
        last_case = self.last_case_by_crashed_process.get(ticket % self.process_count)
        return last_case is not None and case_number > last_case


@dataclass(frozen=True)
class SuiteFinding:
    """What a suite of operator tests or unit tests found in a candidate."""

    # The number of cases that were compared, up to and including the first that differs.
    compared: int
    difference: str | None = None
    # The symbols of the CUDA kernels that ran.
    launched: frozenset[str] = frozenset()


@dataclass(frozen=True)
class OperatorSuite:
    """The reference's test cases for some operators on one device."""

    git: GitStore
    reference: StoredBuild
    device: str
    operators: Sequence[str]
    # A process that prints nothing for this many seconds counts as crashed.
    timeout: float
    checkpoint: Checkpoint = never_stop
    # The cases with these numbers are passed over.
    skipped_cases: frozenset[int] = frozenset()

    def run(self, build: StoredBuild, env: Mapping[str, str], bin_dir: Path | None = None) -> OperatorRun:
        """Run the cases on a build's libraries, or else on those in `bin_dir`, and return their outputs.

        Raises `WorkStopped` or `TreeProgramUnavailable`.
        """
        program = compile_operator_tests(self.git, build, self.reference)
        command: process.CommandLine = [program, "-b", self.device]
        if bin_dir is None:
            bin_dir = build.bin_dir
        process_count = self._count_processes()
        suite_env = {
            "BUILDTOOL_OPERATORS": f",{','.join(self.operators)},",
            "BUILDTOOL_SLICES": str(process_count),
            # One thread fills tensors, and two compute.
            "TEST_ARG_HARDWARE_CONCURRENCY": "2",
            "OMP_WAIT_POLICY": "passive",
            # A kernel that the build left out would spoil the capture of a CUDA graph.
            "GGML_CUDA_DISABLE_GRAPHS": "1",
        }
        with store.scratch_folder("operators") as folder:
            skipped_file = folder / "skipped"
            skipped_file.write_text(" ".join(map(str, self.skipped_cases)))
            suite_env["BUILDTOOL_SKIPPED"] = str(skipped_file)
            with ExitStack() as cleanup:
                children_by_log = {}
                for index in range(process_count):
                    child_env = {**program_environment(bin_dir, folder), **suite_env, **env}
                    child_env["BUILDTOOL_SLICE"] = str(index)
                    if self.device != "CPU":
                        child_env |= launches.tracer_environment(folder / f"kernels-{index}")
                    log = folder / f"output-{index}"
                    output = cleanup.enter_context(log.open("wb"))
                    children_by_log[log] = cleanup.enter_context(
                        process.spawn(command, output=output, env=child_env, cwd=bin_dir)
                    )
                for log, child in children_by_log.items():
                    self._wait_for_child(child, log)
            return self._read_outputs(folder, process_count)

    def _count_processes(self) -> int:
        """Return how many processes share the cases. No output depends on this number."""
        count = _count_processes_for_cores()
        if self.device != "CPU":
            count = min(count, gpu.read_least_free_mib({}) // _VRAM_FOR_A_PROCESS_MIB)
        return max(count, 1)

    def _wait_for_child(self, child: subprocess.Popen[bytes], log: Path) -> None:
        """Wait until a process ends, or has been silent for the timeout."""
        log_size = 0
        silent_seconds = 0
        while child.poll() is None and silent_seconds < self.timeout:
            self.checkpoint()
            with suppress(subprocess.TimeoutExpired):
                child.wait(1)
            if log.stat().st_size == log_size:
                silent_seconds += 1
            else:
                silent_seconds = 0
            log_size = log.stat().st_size

    def _read_outputs(self, folder: Path, process_count: int) -> OperatorRun:
        """Return the run that the processes' logs and lists of kernels in a folder describe."""
        # A full disk would cut the logs short, which would look like a crash.
        store.raise_if_disk_full()
        outputs_by_number: dict[int, OperatorOutput] = {}
        last_case_by_crashed_process = {}
        launched: set[str] = set()
        lacked_vram = False
        for index in range(process_count):
            log_text = (folder / f"output-{index}").read_text(errors="replace")
            case_number = 0
            for line in log_text.splitlines():
                result = _CASE_RESULT.search(line)
                if result is None:
                    continue
                case_name = _CASE_NAME.search(line)
                if case_name:
                    case_number = int(result["number"])
                    outputs_by_number[case_number] = OperatorOutput(
                        case_name[0], result["digest"], int(result["ticket"])
                    )
            if _END_MARK not in log_text:
                last_case_by_crashed_process[index] = case_number
            if self.device != "CPU":
                launched |= launches.read_launched_kernels(folder / f"kernels-{index}")
                if gpu.read_least_free_mib({}) < _VRAM_FOR_A_PROCESS_MIB:
                    lacked_vram |= diagnosis.diagnose(log_text).cause == diagnosis.describe_vram_shortage()
        return OperatorRun(
            outputs_by_number=dict(sorted(outputs_by_number.items())),
            process_count=process_count,
            last_case_by_crashed_process=last_case_by_crashed_process,
            launched=frozenset(launched),
            lacked_vram=lacked_vram,
        )


class OperatorBaseline:
    """The reference's outputs for a suite. Any number of candidates can be compared with them."""

    def __init__(self, suite: OperatorSuite) -> None:
        # These operators are not compared, since the reference does not repeat its own outputs for them.
        self.unsteady_operators: set[str] = set()
        self.has_crashed = False
        # Whether either arm lost cases for lack of VRAM. Only the outputs that both gave are compared then.
        self.lacked_vram = False
        # Once the reference has run, the suite passes over the cases that aborted there.
        self.suite = suite
        self._expected_outputs: dict[int, OperatorOutput] = {}
        self._is_recorded = False

    def check_candidate(self, candidate: StoredBuild, env: Mapping[str, str]) -> SuiteFinding:
        """Run the suite on a candidate, and return how its outputs compare with the reference's.

        A difference counts only after the reference has given the same bits three times.
        """
        self.record()
        with events.step(f"Run the candidate's operator tests on {self.suite.device}"):
            candidate_run = self.suite.run(candidate, env)
        self.lacked_vram |= candidate_run.lacked_vram
        if self._compare(candidate, candidate_run).difference:
            with events.step(f"Run the reference's operator tests on {self.suite.device} twice more"):
                self._drop_unsteady_operators(candidate_run)
                self._drop_unsteady_operators(candidate_run)
        return self._compare(candidate, candidate_run)

    def describe(self) -> str:
        """Return a text that says which operators were asked for, and what was left out."""
        clauses = [", ".join(self.suite.operators)]
        if self.lacked_vram:
            clauses.append(f"but for cases in which {diagnosis.describe_vram_shortage()}")
        if self.has_crashed:
            clauses.append("as far as the reference ran them before it crashed")
        if self.unsteady_operators:
            names = ", ".join(sorted(self.unsteady_operators))
            clauses.append(f"but for {names}, which the reference doesn't repeat")
        return "; ".join(clauses)

    def record(self) -> None:
        """Run the reference and keep its outputs, unless that was done already."""
        if self._is_recorded:
            return
        with events.step(f"Run the reference's operator tests on {self.suite.device}"):
            reference_run = self.suite.run(self.suite.reference, {})
        aborted_cases = set()
        for number, output in reference_run.outputs_by_number.items():
            if output.digest == _ABORTED:
                aborted_cases.add(number)
            else:
                self._expected_outputs[number] = output
        # These cases have no output to compare with, so what they run must not count as reached.
        # On a cut build they are most of the suite, and making their inputs takes most of its time.
        self.suite = replace(self.suite, skipped_cases=self.suite.skipped_cases | aborted_cases)
        self.has_crashed = bool(reference_run.last_case_by_crashed_process)
        self.lacked_vram = reference_run.lacked_vram
        self._is_recorded = True

    def _drop_unsteady_operators(self, candidate_run: OperatorRun) -> None:
        """Run the reference again, and stop comparing each operator for which any case gives other bits.

        Only the operators for which a candidate's run differs are run. The whole operator is dropped, since its
        other cases may have repeated their bits only by luck.
        """
        doubtful_operators = {
            expected.operator
            for number, expected in self._expected_outputs.items()
            if candidate_run.outputs_by_number.get(number) != expected
        }
        if not doubtful_operators:
            return
        doubtful_outputs = {
            number: expected
            for number, expected in self._expected_outputs.items()
            if expected.operator in doubtful_operators
        }
        agreed_cases = self._expected_outputs.keys() - doubtful_outputs.keys()
        # A deadline must not stop the confirmation of a difference that was seen.
        unstoppable_suite = replace(
            self.suite, checkpoint=never_stop, skipped_cases=self.suite.skipped_cases | agreed_cases
        )
        repeated_run = unstoppable_suite.run(self.suite.reference, {})
        for number, expected in doubtful_outputs.items():
            is_repeated = repeated_run.outputs_by_number.get(number) == expected
            if not is_repeated and not repeated_run.has_crashed_before(number, expected.ticket):
                self.unsteady_operators.add(expected.operator)

        for number, expected in list(self._expected_outputs.items()):
            if expected.operator in self.unsteady_operators:
                del self._expected_outputs[number]

    def _compare(self, candidate: StoredBuild, candidate_run: OperatorRun) -> SuiteFinding:
        """Compare a candidate's outputs with the reference's up to the first difference, and return the finding."""
        may_lack_kernels = self._may_lack_kernels(candidate)
        compared = 0
        for number, expected in self._expected_outputs.items():
            output = candidate_run.outputs_by_number.get(number)
            if candidate_run.lacked_vram and (output is None or output.digest == _ABORTED):
                continue
            if output is None and candidate_run.has_crashed_before(number, expected.ticket):
                return SuiteFinding(
                    compared + 1, f"the operator tests ended at or before {expected.case_name}"
                )
            # The candidate's back end doesn't take this case.
            if output is None or (output.digest == _ABORTED and may_lack_kernels):
                continue
            compared += 1
            if output != expected:
                failure = "aborts" if output.digest == _ABORTED else "gives other bits"
                return SuiteFinding(compared, f"the operator test {expected.case_name} {failure}")
        return SuiteFinding(compared, launched=candidate_run.launched)

    def _may_lack_kernels(self, candidate: StoredBuild) -> bool:
        """Return whether the candidate was built with a selection of CUDA kernels that is not the reference's."""
        candidate_kernels = candidate.record.kernels
        reference_kernels = self.suite.reference.record.kernels
        if candidate_kernels is None:
            return False
        return reference_kernels is None or candidate_kernels.selection != reference_kernels.selection
