"""Runs of the whole job, on the miniature project, that die or run out of disk at every point."""

import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from editing import files
from support import MINI, Repo, Series, run, write_recipe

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
    while survivors(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not survivors(folder)


def finishes(cli, job):
    """The archive's hash, which covers the tree and every byte of the build."""
    answer = cli(*job).exits(0)
    assert answer["verdict"] == "identical"
    run("sha256sum", "--check", "SHA256SUMS", cwd=job[-1])
    return answer["artifacts"][0]["sha256"]


@pytest.mark.parametrize(
    ("number", "stride"), [(signal.SIGKILL, 13), (signal.SIGTERM, 71), (signal.SIGINT, 67)]
)
def test_a_rerun_carries_on_after_a_kill_at_any_point(cli, job, tmp_path, number, stride):
    expected, state, steps = finishes(cli, job), tmp_path / "state", set()

    def is_signalled_at(point, from_step=""):
        shutil.rmtree(state)
        command = [sys.executable, "-c", DYING, str(point), str(int(number)), *job]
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
        steps.update(line.split()[0] for line in died.stderr.partition("signalled")[0].splitlines()[-1:])
        nothing_outlives(state)
        assert finishes(cli, job) == expected, f"after a signal at point {point} {from_step}"
        return True

    point = 1
    while is_signalled_at(point):
        point += 4 * stride if "Run" in steps else stride  # the runs of the server repeat the same steps
    if number == signal.SIGKILL:
        wanted = {"Fetch", "Configure", "Compile", "Smoke", "Run"}
        for short_step in wanted - steps:  # which the stride has passed over
            assert is_signalled_at(1, short_step)
        assert steps >= wanted


def test_follow_leaves_the_recipe_whole_after_a_kill_at_any_point(cli, job, tmp_path):
    upstream, patches = Repo(tmp_path / "upstream", MINI), Series(tmp_path / "patches")
    patches.write("taken", "notes", "text\n", new=True)
    keys = {"source": {"repo": upstream.path, "commit": upstream.first}, "verify": {"quick": True}}
    path = write_recipe(tmp_path / "recipe.yaml", **yaml.safe_load(Path(job[1]).read_text()) | keys)
    Path(job[1]).unlink()  # or it would share the patches, which would then be left as they are
    cli("lock").exits(0)
    tip, before = upstream.commit({"notes": "text\n"}), files()
    for point in itertools.count(1, 29):  # each run carries on from the one before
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


def test_a_rerun_carries_on_after_the_disk_fills_at_any_point(cli, job, tmp_path, monkeypatch):
    expected, state, failures = finishes(cli, job), tmp_path / "state", 0
    monkeypatch.setattr("buildtool.builder.readiness._LEAST_DISK", 0)  # which would refuse at the start
    for kib in (16, 64, 128, 200, 300, 450, 600, 700, 800, 900, 1000, 1200, 1500):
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
    assert failures >= 6
