"""Real git repositories, patches and command lines for the tests."""

import difflib
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tiers
import yaml

from buildtool.cli import main
from buildtool.system import process

MINI = Path(__file__).parent / "mini"
CHECKOUT = Path(__file__).parent.parent
BUILDTOOL = [sys.executable, "-m", "buildtool"]

_GIT_ENV = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    **{f"GIT_{who}_NAME": "test" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "test@localhost" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_DATE": "2026-01-01T00:00:00Z" for who in ("AUTHOR", "COMMITTER")},
}


def run(*command, cwd=None, env=None):
    result = subprocess.run([str(word) for word in command], cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_watched(words, audit_hook):
    """Run a command of buildtool in a fork of this process, which is quicker than starting Python again."""
    if child := os.fork():
        return subprocess.CompletedProcess(words, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    try:
        sys.addaudithook(audit_hook)
        os._exit(main.run(words))
    finally:
        os._exit(1)


class Repo:
    def __init__(self, path, template=None):
        self.path = path
        shutil.copytree(template, path) if template else path.mkdir()
        self.git("init", "-q", "-b", "main")
        self.first = self.commit({}) if template else None

    def git(self, *args):
        return run("git", *args, cwd=self.path, env={"PATH": os.environ["PATH"], **_GIT_ENV})

    def commit(self, files, message="change"):
        """Write files (None deletes one) and commit them."""
        for name, content in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink()
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD").strip()

    @classmethod
    def at(cls, path):
        repo = cls.__new__(cls)
        repo.path = path
        return repo

    def pull(self, number, start, changes):
        """Open a pull request, or force-push it, as a forge records that."""
        self.git("checkout", "-q", "--detach", start)
        for files in changes:
            self.commit(files)
        self.git("update-ref", f"refs/pull/{number}/head", "HEAD")
        self.git("checkout", "-q", "main")

    def tree(self, commit="HEAD"):
        return self.git("rev-parse", f"{commit}^{{tree}}").strip()


def diff(name, before, after):
    """A unified diff; None is a missing file."""
    old, new = (None if text is None else text.splitlines(keepends=True) for text in (before, after))
    names = ("/dev/null" if old is None else f"a/{name}", "/dev/null" if new is None else f"b/{name}")
    return "".join(difflib.unified_diff(old or [], new or [], *names))


class Series:
    """Writes patches to a folder, each on top of those before."""

    def __init__(self, folder, read=lambda name: (MINI / name).read_text()):
        self.folder, self._read, self._files = folder, read, {}
        folder.mkdir(parents=True, exist_ok=True)

    def read(self, name):
        return self._files.get(name) or self._read(name)

    def write(self, title, name, after, *, new=False):
        before = None if new else self.read(name)
        self._files[name] = after
        path = self.folder / f"{len(list(self.folder.glob('*.patch'))) + 1:04}-{title}.patch"
        path.write_text(diff(name, before, after))
        return path.name

    def replace(self, title, name, old, new):
        before = self.read(name)
        assert before.count(old) == 1
        return self.write(title, name, before.replace(old, new))

    def insert(self, title, name, marker, code):
        return self.replace(title, name, marker, f"{code}\n{marker}")

    def after_each_row(self, title, code):
        return self.insert(title, "src/llama.c", "/* after each row */", code)

    def harmless(self, title="harmless"):
        """A patch whose code runs in every decode and changes no bit."""
        return self.after_each_row(title, f'if (getenv("never {title}")) abort();')


def write_recipe(path, **keys):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(json.loads(json.dumps(keys, default=str))))
    return path


def with_flags(args):
    """The keys of a recipe whose only profile, `chat`, runs a small model with these flags."""
    return {
        "models": {"small": {"fixture": "draft"}},
        "profiles": {"chat": {"target": "small", "args": args}},
    }


@dataclass
class Answer:
    code: int
    data: dict
    said: str  # standard error, which with --json holds all that is meant for people

    def __getitem__(self, key):
        return self.data[key]

    @property
    def error(self):
        return f"{self.data['error']['message']} {self.data['error']['hint']}"

    @property
    def error_id(self):
        return self.data["error"]["id"]

    def exits(self, code):
        assert self.code == code, self.said
        assert "Traceback" not in self.said
        return self


def program(name):
    """A program that a test needs. CI must have it; elsewhere the test is skipped without it."""
    tiers.require_services(name)
    path = shutil.which(name)
    if path is None and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    assert path, f"{name} is not installed"
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def service(command, port, **env):
    """A server on loopback, from when it accepts connections until the block ends."""
    with (
        tempfile.TemporaryFile() as log,
        process.spawn(command, output=log, env={**os.environ, **env}) as child,
    ):
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert child.poll() is None, (log.seek(0), log.read())[1]
            time.sleep(0.05)
        yield


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Web(ThreadingHTTPServer):
    """Serves `files` with ranges. Each entry of `cuts` drops one connection after that many bytes.

    A name in `files` may have a query. `etags` and `if_range` say whether the server knows those headers.
    Each entry of `busy` is the status and the Retry-After, if any, with which one request is turned away.
    The names in `declared_gzip` are sent as they are, with `Content-Encoding: gzip`.
    """

    etags = if_range = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Files)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.cuts, self.requests, self.busy = {}, [], [], []
        self.declared_gzip = set()


class _Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(dict(self.headers))
        if self.server.busy:
            status, wait = self.server.busy.pop(0)
            self.send_response(status)
            if wait:
                self.send_header("Retry-After", wait)
            self.end_headers()
            return
        files = self.server.files
        if (
            content := files.get(self.path, files.get(self.path.partition("?")[0].replace("1" * 40, "main")))
        ) is None:
            self.send_error(404)
            return
        tag = f'"{hashlib.sha256(content).hexdigest()}"'
        resumed = "Range" in self.headers and (
            self.headers.get("If-Range", tag) == tag or not self.server.if_range
        )
        start = int(self.headers["Range"][6:-1]) if resumed else 0
        if resumed and start >= len(content):
            self.send_response(416)
            self.send_header("Content-Range", f"bytes */{len(content)}")
            self.end_headers()
            return
        self.send_response(206 if resumed else 200)
        if self.path in self.server.declared_gzip:
            self.send_header("Content-Encoding", "gzip")
        if self.server.etags:
            self.send_header("ETag", tag)
        self.send_header("X-Repo-Commit", "1" * 40)  # as the Hugging Face Hub does
        self.send_header("Content-Length", str(len(content) - start))
        self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[start:][: self.server.cuts.pop(0) if self.server.cuts else None])

    do_HEAD = do_GET

    def log_message(self, *args):
        pass
