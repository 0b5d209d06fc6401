"""Runs the tree's own unit tests of the changed files on a build's libraries.

A test checks what its author thought of, and not every bit. So it can show a difference, and adds no reach.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch

from buildtool import diagnosis, events, process, store
from buildtool.builder.products import Built
from buildtool.source.gitstore import GitStore
from buildtool.verify import treetools
from buildtool.verify.operators import Finding
from buildtool.verify.session import Checkpoint, carry_on
from buildtool.verify.treetools import Unavailable

_CHAT = r"common/(chat|parsers/|jinja/|peg-parser|json|trie|unicode)"
_TEMPLATES = "models/templates/*"


@dataclass(frozen=True)
class Test:
    name: str
    concerns: str  # a pattern for the start of the paths that it tests
    sources: str = ""  # a glob of what is compiled with it
    reads: str = ""  # a glob of the tree's files that it opens
    takes_vocabulary: bool = False  # it is run on each vocabulary that has expected tokens beside it


# Those that need no model and no network, the quickest to compile first.
TESTS = (
    Test("test-sampling", "src/llama-sampl"),
    Test("test-unicode", "src/unicode"),
    Test("test-tokenizer-0", "src/(llama-vocab|unicode)", reads="models/ggml-vocab-*", takes_vocabulary=True),
    Test("test-grammar-parser", "src/llama-grammar"),
    Test("test-llama-grammar", "src/llama-grammar"),
    Test("test-grammar-integration", "src/llama-grammar|common/json"),
    Test("test-reasoning-budget", "common/reasoning-budget"),
    Test("test-batch-alloc", "src/llama-batch"),
    Test("test-kv-cache", "src/llama-kv-c"),
    Test("test-alloc", "ggml/src/ggml-alloc"),
    Test("test-gguf", "ggml/src/gguf"),
    Test("test-json-schema", "common/json"),
    Test("test-json-schema-to-grammar", "common/json"),
    Test("test-server-component", "tools/server/"),
    Test("test-jinja", "common/jinja/", reads=_TEMPLATES),
    Test("test-chat-peg-parser", "common/(chat-)?peg", sources="tests/peg-parser/simple-tokenize.cpp"),
    Test("test-peg-parser", "common/(peg-parser|trie|unicode)", sources="tests/peg-parser/*.cpp"),
    Test("test-chat-auto-parser", "common/(chat-(auto|diff)|jinja/caps)", reads=_TEMPLATES),
    Test("test-chat", f"{_CHAT}|tools/server/server-chat", reads=_TEMPLATES),
)


def tests_of_changes(git: GitStore, reference: Built, changed: Collection[str]) -> list[str]:
    """Return the reference's tests of the changed paths. One that is itself changed expects something else now."""
    unchanged = set(git.files(reference.record.tree, "tests")) - set(changed)
    return [
        test.name
        for test in TESTS
        if f"tests/{test.name}.cpp" in unchanged and any(re.match(test.concerns, path) for path in changed)
    ]


@dataclass(frozen=True)
class Suite:
    git: GitStore
    reference: Built
    names: Sequence[str]
    timeout: float
    checkpoint: Checkpoint = carry_on

    def check(self, candidate: Built, env: Mapping[str, str]) -> tuple[Finding, str]:
        """Run the tests until one fails. Also return which tests ran, and why the others didn't."""
        passed: list[str] = []
        left_out = []
        for test in TESTS:
            if test.name not in self.names:
                continue
            self.checkpoint()
            try:
                with events.step(f"Run {test.name}"):
                    if failure := self._confirmed_failure(test, candidate, env):
                        return Finding(len(passed) + 1, failure), failure
                passed.append(test.name)
            except Unavailable as reason:
                left_out.append(f"not {test.name}, since {reason}")
        return Finding(len(passed)), "; ".join(filter(None, [", ".join(passed), *left_out]))

    def _confirmed_failure(self, test: Test, candidate: Built, env: Mapping[str, str]) -> str | None:
        """Say how a test fails. That counts only if it repeats, and the reference passes twice."""
        for _ in range(2):
            failure = self._failure(test, candidate, env)
            if failure is None:
                return None
            if self._failure(test, self.reference, {}):
                raise Unavailable("the reference fails it too")
        return failure

    def _failure(self, test: Test, built: Built, env: Mapping[str, str]) -> str | None:
        """Run a test, and say how it failed; None if it passed. Raises `Unavailable` if it doesn't compile."""
        tree = self.reference.record.tree
        files = self.git.files(tree, "tests", "models")
        sources = [f"tests/{test.name}.cpp", *(path for path in files if fnmatch(path, test.sources))]
        program = treetools.unit_test(self.git, built, self.reference, sources)
        data = [path for path in files if fnmatch(path, test.reads)]
        runs: list[list[str]] = [[]]
        if test.takes_vocabulary:
            runs = [[path] for path in data if f"{path}.out" in data]
        with store.scratch("test") as work:
            self.git.check_out_files(tree, [*sources, *data], work / "tree")
            for path in built.bin_dir.iterdir():
                (work / "tree" / path.name).symlink_to(path)
            full = {**treetools.variables(built.bin_dir, work), "CUDA_VISIBLE_DEVICES": "", **env}
            for args in runs:
                result = process.capture([program, *args], env=full, cwd=work / "tree", timeout=self.timeout)
                if not result.ok:
                    cause = diagnosis.diagnose(result.output).cause
                    return f"{' '.join([test.name, *args])} {process.describe_exit(result.code)}: {cause}"
        return None
