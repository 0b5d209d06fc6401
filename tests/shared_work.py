"""Does once, in a run of pytest, the work that gives the same result in every state folder.

Many tests start from an empty state folder. Each would generate the same models, compile the same tap and templates,
and question and hash the same system compiler. The first test still does all that for real, and so do child processes.
"""

import fcntl
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from jinja2.sandbox import SandboxedEnvironment

import buildtool
from buildtool.builder import compilers
from buildtool.models.fixtures import writer
from buildtool.recipe import editor_schema
from buildtool.state import store
from buildtool.system import process

_PACKAGE = Path(buildtool.__file__).parent
_SYSTEM_FOLDERS = ("/usr/", "/lib/", "/lib64/")

_compile_template = SandboxedEnvironment.compile
_compute_sha256 = store.compute_sha256
_run_captured = process.run_captured
_run_compiler = compilers._run_compiler
_write_fixture = writer.write_fixture


class SharedWork:
    """Keeps the results in memory, and in a folder that all workers of pytest share."""

    def __init__(self, folder):
        self._folder = folder
        self._compiler_answers = {}

    def install(self, monkeypatch):
        monkeypatch.setattr(store, "compute_sha256", _hash_file)
        monkeypatch.setattr(process, "run_captured", self._run)
        monkeypatch.setattr(compilers, "_run_compiler", self._ask_compiler)
        monkeypatch.setattr(writer, "write_fixture", self._write_fixture)
        monkeypatch.setattr(editor_schema, "generate_json_schema", _generate_json_schema)
        monkeypatch.setattr(SandboxedEnvironment, "compile", _compile_template_once)

    def _write_fixture(self, fixture, path):
        with self._locked_file(str(fixture)) as kept:
            if not kept.exists():
                _write_fixture(fixture, path)
                shutil.copyfile(path, kept)
            else:
                shutil.copyfile(kept, path)

    @contextmanager
    def _locked_file(self, name):
        """Yield the path of a kept file, which no other worker uses until the block ends."""
        with (self._folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield self._folder / name

    def _ask_compiler(self, compiler, flags):
        if not _is_of_system(compiler):
            return _run_compiler(compiler, flags)
        question = (compiler, tuple(flags), tuple(compilers.build_environment().items()))
        if question not in self._compiler_answers:
            self._compiler_answers[question] = _run_compiler(compiler, flags)
        return self._compiler_answers[question]

    def _run(self, command, **options):
        """Run a command, unless it compiles one of buildtool's libraries just as an earlier command did."""
        words = [str(word) for word in command]
        has_own_source = any(word.startswith(f"{_PACKAGE}/") for word in words)
        if not ("-shared" in words and has_own_source and _is_of_system(words[0])):
            return _run_captured(command, **options)
        library = words.pop(words.index("-o") + 1)
        with self._locked_file(store.digest_json([words, options.get("env")])) as kept:
            if kept.exists():
                shutil.copy(kept, library)
                return process.ProcessResult(0, "")
            result = _run_captured(command, **options)
            if result.ok:
                shutil.copy(library, kept)
            return result


def _is_of_system(path):
    return str(path).startswith(_SYSTEM_FOLDERS)


def _hash_file(path):
    return _hash_system_file(path) if _is_of_system(path) else _compute_sha256(path)


def _compile_template_once(environment, *source_and_names):
    key = (source_and_names, environment.autoescape, tuple(environment.filters))
    if key not in _compiled_templates:
        _compiled_templates[key] = _compile_template(environment, *source_and_names)
    return _compiled_templates[key]


_compiled_templates = {}
_generate_json_schema = cache(editor_schema.generate_json_schema)
_hash_system_file = cache(_compute_sha256)
