"""Running the tree's own unit tests of the changed files on a build's libraries.

A test checks what its author thought of, and not every bit. It can therefore show a difference, but the lines
that it runs don't count as reached.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch

from buildtool import events
from buildtool.builder.build_store import StoredBuild
from buildtool.source.gitstore import GitStore
from buildtool.state import store
from buildtool.system import diagnosis, process
from buildtool.verify.cases.request_session import Checkpoint, never_stop
from buildtool.verify.runners.operator_tests import SuiteFinding
from buildtool.verify.runners.tree_programs import (
    TreeProgramUnavailable,
    compile_unit_test,
    program_environment,
)

_CHAT_SOURCES = r"common/(chat|parsers/|jinja/|peg-parser|json|trie|unicode)"
_TEMPLATES = "models/templates/*"


@dataclass(frozen=True)
class UnitTest:
    """One of llama.cpp's unit tests, and the files that it needs."""

    name: str
    # A regular expression for the start of the paths whose code it tests.
    tested_paths: str
    # A glob of the other source files that are compiled with it.
    extra_sources: str = ""
    # A glob of the tree's files that it opens.
    data_files: str = ""
    # Whether it is run once on each vocabulary that has a file of expected tokens beside it.
    takes_vocabulary: bool = False


# These tests need no model and no network. Those that compile quickest come first.
_UNIT_TESTS = (
    UnitTest("test-sampling", "src/llama-sampl"),
    UnitTest("test-unicode", "src/unicode"),
    UnitTest(
        "test-tokenizer-0",
        "src/(llama-vocab|unicode)",
        data_files="models/ggml-vocab-*",
        takes_vocabulary=True,
    ),
    UnitTest("test-grammar-parser", "src/llama-grammar"),
    UnitTest("test-llama-grammar", "src/llama-grammar"),
    UnitTest("test-grammar-integration", "src/llama-grammar|common/json"),
    UnitTest("test-reasoning-budget", "common/reasoning-budget"),
    UnitTest("test-batch-alloc", "src/llama-batch"),
    UnitTest("test-kv-cache", "src/llama-kv-c"),
    UnitTest("test-alloc", "ggml/src/ggml-alloc"),
    UnitTest("test-gguf", "ggml/src/gguf"),
    UnitTest("test-json-schema", "common/json"),
    UnitTest("test-json-schema-to-grammar", "common/json"),
    UnitTest("test-server-component", "tools/server/"),
    UnitTest("test-jinja", "common/jinja/", data_files=_TEMPLATES),
    UnitTest(
        "test-chat-peg-parser", "common/(chat-)?peg", extra_sources="tests/peg-parser/simple-tokenize.cpp"
    ),
    UnitTest("test-peg-parser", "common/(peg-parser|trie|unicode)", extra_sources="tests/peg-parser/*.cpp"),
    UnitTest("test-chat-auto-parser", "common/(chat-(auto|diff)|jinja/caps)", data_files=_TEMPLATES),
    UnitTest("test-chat", f"{_CHAT_SOURCES}|tools/server/server-chat", data_files=_TEMPLATES),
)


def find_tests_of_changes(git: GitStore, reference: StoredBuild, changed_paths: Collection[str]) -> list[str]:
    """Return the names of the reference's unit tests that test any of the changed paths.

    A test that is itself changed is left out, since it expects something else now.
    """
    unchanged_tests = set(git.list_files(reference.record.tree, "tests")) - set(changed_paths)
    names = []
    for test in _UNIT_TESTS:
        if f"tests/{test.name}.cpp" not in unchanged_tests:
            continue
        if any(re.match(test.tested_paths, path) for path in changed_paths):
            names.append(test.name)
    return names


@dataclass(frozen=True)
class UnitTestSuite:
    """Some of the reference's unit tests, which are compiled for each build that they check."""

    git: GitStore
    reference: StoredBuild
    names: Sequence[str]
    timeout: float
    checkpoint: Checkpoint = never_stop

    def check_candidate(self, candidate: StoredBuild, env: Mapping[str, str]) -> tuple[SuiteFinding, str]:
        """Run the tests on a candidate until one fails.

        Return the finding, and a remark that says which tests ran and why the others didn't.
        """
        passed_names: list[str] = []
        left_out = []
        for test in _UNIT_TESTS:
            if test.name not in self.names:
                continue
            self.checkpoint()
            try:
                with events.step(f"Run {test.name}"):
                    failure = self._find_confirmed_failure(test, candidate, env)
            except TreeProgramUnavailable as reason:
                left_out.append(f"not {test.name}, since {reason}")
                continue
            if failure:
                return SuiteFinding(len(passed_names) + 1, failure), failure
            passed_names.append(test.name)

        clauses = [", ".join(passed_names)] if passed_names else []
        return SuiteFinding(len(passed_names)), "; ".join(clauses + left_out)

    def compile_for(self, build: StoredBuild) -> None:
        """Compile the tests for a build without running them. Raises `TreeProgramUnavailable`."""
        for test in _UNIT_TESTS:
            if test.name in self.names:
                compile_unit_test(self.git, build, self.reference, self._list_sources(test))

    def _list_sources(self, test: UnitTest) -> list[str]:
        """Return the paths of a test's source files, starting with its own."""
        test_files = self.git.list_files(self.reference.record.tree, "tests")
        return [f"tests/{test.name}.cpp", *(path for path in test_files if fnmatch(path, test.extra_sources))]

    def _find_confirmed_failure(
        self, test: UnitTest, candidate: StoredBuild, env: Mapping[str, str]
    ) -> str | None:
        """Return how the candidate fails a test twice in a row, or None if it passes.

        Raises `TreeProgramUnavailable` unless the reference passes the test after each failure.
        """
        for _ in range(2):
            failure = self._run_test(test, candidate, env)
            if failure is None:
                return None
            if self._run_test(test, self.reference, {}):
                raise TreeProgramUnavailable("the reference fails it too")
        return failure

    def _run_test(self, test: UnitTest, build: StoredBuild, env: Mapping[str, str]) -> str | None:
        """Run a test on a build, and return how it failed, or None if it passed.

        Raises `TreeProgramUnavailable` if the test doesn't compile.
        """
        tree = self.reference.record.tree
        tree_files = self.git.list_files(tree, "tests", "models")
        sources = self._list_sources(test)
        program = compile_unit_test(self.git, build, self.reference, sources)

        data_files = [path for path in tree_files if fnmatch(path, test.data_files)]
        argument_lists: list[list[str]] = [[]]
        if test.takes_vocabulary:
            argument_lists = [[path] for path in data_files if f"{path}.out" in data_files]

        with store.scratch_folder("test") as folder:
            checkout = folder / "tree"
            self.git.check_out_files(tree, [*sources, *data_files], checkout)
            # The program loads its libraries from its working folder.
            for path in build.bin_dir.iterdir():
                (checkout / path.name).symlink_to(path)
            test_env = {**program_environment(build.bin_dir, folder), "CUDA_VISIBLE_DEVICES": "", **env}
            for args in argument_lists:
                result = process.run_captured(
                    [program, *args], env=test_env, cwd=checkout, timeout=self.timeout
                )
                if not result.ok:
                    command_line = " ".join([test.name, *args])
                    cause = diagnosis.diagnose(result.output).cause
                    return f"{command_line} {process.describe_exit(result.code)}: {cause}"
        return None
