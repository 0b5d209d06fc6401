"""Compiling a source tree's own test programs against the libraries of a finished build.

One of these programs also writes tiny models of any architecture.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import buildtool
from buildtool import events
from buildtool.builder import compilers
from buildtool.builder.build_store import StoredBuild
from buildtool.server import environment
from buildtool.source.gitstore import GitStore
from buildtool.state import store
from buildtool.system import diagnosis, process

_OPERATOR_HARNESS = Path(buildtool.__file__).parent / "verify" / "runners" / "operators.cpp"
_OPERATOR_TESTS = "tests/test-backend-ops.cpp"
_ARCHITECTURE_TESTS = "tests/test-llama-archs.cpp"
_INCLUDE_FOLDERS = ("ggml/include", "include", "common", "src", "vendor")
_COMPILE_TIMEOUT_SECONDS = 900


class TreeProgramUnavailable(Exception):
    """A tree's test program is missing, doesn't compile or doesn't work. The message says which."""


def compile_operator_tests(git: GitStore, build: StoredBuild, reference: StoredBuild) -> Path:
    """Compile operators.cpp with a build's headers, unless the store has the program, and return its path.

    The test cases are the reference's, whichever build the program is for.
    """
    test_cases = _read_required_file(git, reference, _OPERATOR_TESTS)
    tree = git.edit_tree(build.record.tree, {_OPERATOR_TESTS: test_cases})
    flags = [f'-DTESTS="{_OPERATOR_TESTS}"', "-I.", str(_OPERATOR_HARNESS), "-lggml", "-lggml-base"]
    harness_hash = store.cached_sha256(_OPERATOR_HARNESS)
    return _compile_program(git, tree, [_OPERATOR_TESTS], ["ggml/include"], flags, build, harness_hash)


def compile_unit_test(
    git: GitStore, build: StoredBuild, reference: StoredBuild, sources: Sequence[str]
) -> Path:
    """Compile one of the reference's unit tests with a build's headers, and return the program's path.

    The first of the `sources` is the test's own file. A program that the store has is not compiled again.
    """
    reference_sources = git.read_files(reference.record.tree, list(sources))
    tree = git.edit_tree(build.record.tree, reference_sources)
    libraries = [f"-l:{path.name}" for path in sorted(build.bin_dir.glob("lib*.so"))]
    include_folders = [*_INCLUDE_FOLDERS, "ggml/src", "tools/server", "tools/mtmd", "tests"]
    flags = [*sources, "-Wl,--as-needed", *libraries]
    return _compile_program(git, tree, sources, include_folders, flags, build)


def obtain_tiny_models(git: GitStore, reference: StoredBuild, architecture: str) -> list[Path]:
    """Return the seeded tiny models that the reference writes for an architecture.

    They are a dense model, a model with experts, or both. They are written once, and then kept in the store.
    """
    _read_required_file(git, reference, _ARCHITECTURE_TESTS)
    folder_name = store.digest_json([reference.files, architecture])[:24]
    folder = store.mark_in_use(store.make_folder("fixtures", "architectures") / folder_name)
    if not folder.exists():
        _write_tiny_models(git, reference, architecture, folder)
    return sorted(folder.glob("*.gguf"))


def _write_tiny_models(git: GitStore, reference: StoredBuild, architecture: str, destination: Path) -> None:
    """Have test-llama-archs write the models of an architecture, and move them to the destination folder."""
    flags = [_ARCHITECTURE_TESTS, "-lllama-common", "-lllama", "-lggml", "-lggml-base"]
    tree = reference.record.tree
    program = _compile_program(git, tree, [_ARCHITECTURE_TESTS], _INCLUDE_FOLDERS, flags, reference)
    with store.scratch_folder("models") as scratch:
        output_folder = scratch / "made"
        output_folder.mkdir()
        # The option takes a pattern in newer trees, and a name in older trees.
        for selector in (f"^{re.escape(architecture)}$", architecture):
            command: process.CommandLine = [program, "-a", selector, "-s", "1", "-o", output_folder]
            env = program_environment(reference.bin_dir, scratch)
            result = process.run_captured(command, env=env, cwd=reference.bin_dir)
            if result.ok:
                break
        if not result.ok:
            raise TreeProgramUnavailable(
                f"test-llama-archs failed: {diagnosis.diagnose(result.output).cause}"
            )

        with store.named_lock(f"fixture-{destination.name}", f"the model of {architecture}"):
            if not destination.exists():
                output_folder.rename(destination)


def program_environment(bin_dir: Path, empty_folder: Path) -> dict[str, str]:
    """Return the environment of a test program: a server's clean one, with `.` first on the library path."""
    env = environment.clean_environment(bin_dir / "llama-server", empty_folder)
    library_path = "."
    if env.get("LD_LIBRARY_PATH"):
        library_path += f":{env['LD_LIBRARY_PATH']}"
    return env | {"LD_LIBRARY_PATH": library_path}


def _read_required_file(git: GitStore, build: StoredBuild, path: str) -> bytes:
    """Return a file of a build's source tree. Raises `TreeProgramUnavailable` if the tree has no such file."""
    if not git.list_files(build.record.tree, path):
        raise TreeProgramUnavailable(f"the tree has no {path}")
    return git.read_files(build.record.tree, [path])[path]


def _compile_program(
    git: GitStore,
    tree: str,
    sources: Sequence[str],
    include_folders: Sequence[str],
    flags: Sequence[str],
    build: StoredBuild,
    harness_hash: str = "",
) -> Path:
    """Compile a program of a tree against a build's libraries, unless the store has it, and return its path.

    The `flags` name the files to compile. The `sources` and the `harness_hash` identify those files in the store.
    """
    compiler = compilers.find_host_compilers().cxx
    included_entries = git.run_for_text("ls-tree", "-r", tree, "--", *include_folders).splitlines()
    header_entries = [
        entry for entry in included_entries if not entry.endswith((".c", ".cpp", ".cu", ".cuh"))
    ]
    source_entries = git.run_for_text("ls-tree", tree, "--", *sources)
    key = [source_entries, header_entries, build.record.links, compiler.identity, harness_hash]
    program = store.mark_in_use(store.make_folder("fixtures", "programs") / store.digest_json(key)[:24])
    if program.exists():
        return program

    main_source = sources[0]
    with (
        events.step(f"Compile {main_source}"),
        store.scratch_folder("tests") as scratch,
        store.atomic_write(program) as partial,
    ):
        checkout = scratch / "tree"
        git.check_out(tree, checkout, scratch / "index")
        command: list[str | Path] = [compiler.path, "-std=c++17", "-w", "-pthread"]
        command += [f"-I{folder}" for folder in include_folders]
        command += [*flags, f"-L{build.bin_dir}", "-Wl,--allow-shlib-undefined", "-o", partial]
        env = compilers.build_environment()
        result = process.run_captured(command, env=env, cwd=checkout, timeout=_COMPILE_TIMEOUT_SECONDS)
        if not result.ok:
            cause = diagnosis.diagnose(result.output).cause
            raise TreeProgramUnavailable(f"{main_source} doesn't compile by itself: {cause}")
    return program
