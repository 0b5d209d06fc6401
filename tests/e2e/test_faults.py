"""Runs of the whole job, on the miniature project, that die or run out of disk at every point.

CI takes every Nth point, and the commit decides with which one it begins. The slow tier takes them all.
"""

import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import yaml
from editing import files
from support import CHECKOUT, MINI, Repo, Series, run, write_recipe

# Runs buildtool, and sends it a signal shortly after its Nth child process or rename.
# With FROM_STEP set, it starts to count at the first step whose title begins so.
DYING = """
import os, sys, threading
from buildtool.cli.main import main
left, number = int(sys.argv.pop(1)), int(sys.argv.pop(1))
from buildtool.cli.output import Output
awaited, begin = os.environ.get("FROM_STEP", ""), Output.step
def step(self, title):
    global awaited
    if title.startswith(awaited):
        awaited = ""
    return begin(self, title)
Output.step = step
def count(event, args):
    global left
    if not awaited and event in ("subprocess.Popen", "os.rename") and (left := left - 1) == 0:
        print("signalled at", event, file=sys.stderr, flush=True)
        threading.Timer(0.004, os.kill, (os.getpid(), number)).start()
sys.addaudithook(count)
main()
"""

DISK_SIZES_KIB = (16, 64, 128, 200, 300, 450, 600, 700, 800, 900, 1000, 1200, 1500)
SHARES = 4  # The slow tier deals the points out to this many tests, which can run side by side.


def commit_number():
    """Return a number that changes with each commit, or 0 for a copy of the project that has no history."""
    head = subprocess.run(["git", "-C", CHECKOUT, "rev-parse", "HEAD"], capture_output=True, text=True)
    return 0 if head.returncode else int(head.stdout, 16)


def rotating_points(stride, steps):
    """Yield every `stride`th point, and a quarter of those once `steps` has the runs, which repeat each other."""
    turn, offset = divmod(commit_number(), stride)
    point = 1 + offset
    while "Run" not in steps:
        yield point
        point += stride
    yield from itertools.count(point + turn % 4 * stride, 4 * stride)


def kill_plans():
    """Yield each signal with a function that gives its points."""
    for number, stride in {signal.SIGKILL: 13, signal.SIGTERM: 71, signal.SIGINT: 67}.items():
        yield pytest.param(number, partial(rotating_points, stride), id=f"{number.name}-rotating")
        for first in range(1, SHARES + 1):
            yield pytest.param(
                number,
                lambda steps, first=first: itertools.count(first, SHARES),
                id=f"{number.name}-share-{first}",
                marks=pytest.mark.slow,
            )


@pytest.fixture
def job(mini, tmp_path, home, monkeypatch):
    monkeypatch.setenv("BUILDTOOL_HOME", str(tmp_path / "state/home"))
    patches = Series(tmp_path / "patches")
    patches.harmless()
    model = shutil.copy(run(sys.executable, "-m", "buildtool", "fixture", "draft-q2_0").strip(), tmp_path)
    path = write_recipe(
        tmp_path / "job.yaml",
        source={"repo": mini.path, "branch": "main"},
        patches=[patches.folder],
        build={"arch": "cpu"},
        models={"m": {"path": model}},
        profiles={"p": {"target": "m"}},
    )
    shutil.rmtree(tmp_path / "state/home")
    return "publish", str(path), "--to", str(tmp_path / "state/artifacts")


def is_killed(process):
    """Whether SIGKILL is pending. Such a process runs none of its own code again."""
    masks = re.findall(r"(?:Sig|Shd)Pnd:\s+(\w+)", Path(f"/proc/{process.pid}/status").read_text())
    return any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in masks)


def survivors(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_ours = process.pid != os.getpid() and str(folder) in f"{process.cmdline()} {process.cwd()}"
            if is_ours and not is_killed(process):
                found.append((process.status(), process.ppid(), process.cmdline()))
    return found


def nothing_outlives(folder):
    deadline = time.monotonic() + 60
    # A process has no command line for a moment while it starts a program, so a single look can miss it.
    while still_running := survivors(folder) or survivors(folder):
        assert time.monotonic() < deadline, still_running
        time.sleep(0.05)


def finishes(cli, job):
    """The archive's hash, which covers the tree and every byte of the build."""
    answer = cli(*job).exits(0)
    assert answer["verdict"] == "identical"
    run("sha256sum", "--check", "SHA256SUMS", cwd=job[-1])
    return answer["artifacts"][0]["sha256"]


@pytest.mark.parametrize(("number", "points"), list(kill_plans()))
def test_a_rerun_carries_on_after_a_kill_at_any_point(cli, job, tmp_path, number, points):
    expected, state, steps = finishes(cli, job), tmp_path / "state", set()

    def is_signalled_at(point, from_step=""):
        shutil.rmtree(state)
        command = [sys.executable, "-c", DYING, str(point), str(int(number)), "--verbose", *job]
        died = subprocess.run(
            command,
            capture_output=True,
            text=True,
            env=os.environ | {"FROM_STEP": from_step},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        if "signalled" not in died.stderr:
            return False
        assert died.returncode in (-number, 128 + number, 0), died.stderr
        assert "Traceback" not in died.stderr
        last_lines = died.stderr.partition("signalled")[0].splitlines()[-1:]
        steps.update(line.partition(" ")[0] for line in last_lines)
        nothing_outlives(state)
        assert finishes(cli, job) == expected, f"after a signal at point {point} {from_step}"
        return True

    for point in points(steps):
        if not is_signalled_at(point):
            break
    if number == signal.SIGKILL:
        wanted = {"Fetch", "Configure", "Compile", "Smoke", "Run"}
        for short_step in wanted - steps:  # which the stride has passed over
            assert is_signalled_at(1, short_step)
        assert steps >= wanted


@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.slow)])
def test_follow_leaves_the_recipe_whole_after_a_kill_at_any_point(cli, job, tmp_path, stride):
    upstream, patches = Repo(tmp_path / "upstream", MINI), Series(tmp_path / "patches")
    patches.write("taken", "notes", "text\n", new=True)
    keys = {"source": {"repo": upstream.path, "commit": upstream.first}, "verify": {"quick": True}}
    path = write_recipe(tmp_path / "recipe.yaml", **yaml.safe_load(Path(job[1]).read_text()) | keys)
    Path(job[1]).unlink()  # or it would share the patches, which would then be left as they are
    cli("lock").exits(0)
    tip, before = upstream.commit({"notes": "text\n"}), files()
    first = 1 + commit_number() % stride
    for point in itertools.count(first, stride):  # each run carries on from the one before
        command = [sys.executable, "-c", DYING, str(point), str(int(signal.SIGKILL)), "follow", "--write"]
        died = subprocess.run(command, capture_output=True, text=True)
        assert died.returncode in (-signal.SIGKILL, 0), died.stderr
        nothing_outlives(tmp_path / "state")
        if cli("patch", "check", "--locked").exits(0)["commit"] == tip:
            break
        assert died.returncode and files() == before
    assert point > 40 and tip in path.read_text() and len(os.listdir("patches")) == 1


def test_no_compiler_outlives_a_kill(job, tmp_path, monkeypatch, engine):
    slow = tmp_path / "cc"
    slow.write_text(
        f'#!/bin/sh\ncase "$*" in *llama.c*) touch {tmp_path}/compiling; sleep 300 ;; esac\nexec gcc "$@"\n'
    )
    slow.chmod(0o755)
    monkeypatch.setenv("CC", str(slow))
    with subprocess.Popen([sys.executable, "-m", "buildtool", *job]) as process:
        while not (tmp_path / "compiling").exists():
            assert process.poll() is None
            time.sleep(0.05)
        assert survivors(tmp_path / "state/home")
        process.kill()
    nothing_outlives(tmp_path / "state")


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_a_rerun_carries_on_after_the_disk_fills_at_any_point(cli, job, tmp_path, monkeypatch, stride):
    expected, state, failures = finishes(cli, job), tmp_path / "state", 0
    monkeypatch.setattr(
        "buildtool.builder.readiness._MIN_FREE_DISK_BYTES", 0
    )  # which would refuse at the start
    for kib in DISK_SIZES_KIB[commit_number() % stride :: stride]:
        if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={kib}k", "tmpfs", state]).returncode:
            pytest.skip("mounting a small disk needs root")
        try:
            full = cli(*job)
            if full.code:
                failures += 1
                assert full.code in (5, 9), full.said
                assert "disk is full" in full.said or "No space left" in full.said
                assert not list(Path(job[-1]).glob("SHA256SUMS"))
            run("mount", "-o", "remount,size=64m", state)
            assert finishes(cli, job) == expected, f"after {kib} KiB"
        finally:
            run("umount", "--lazy", state)
    assert failures >= 6 // stride
