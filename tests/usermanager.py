"""A real systemd user manager that knows only a test's units."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from support import program, run

from buildtool.system import process

SERVICE, JOB, TIMER = "llama-server.service", "llama-server-update.service", "llama-server-update.timer"
SECOND_SERVICE = "second.service"


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def systemctl(*words):
    return run("systemctl", "--user", *words)


def show(unit, name):
    return systemctl("show", "--value", f"--property={name}", unit).strip()


def running(unit=SERVICE):
    """The name of the build that the service's process runs."""
    return Path(os.readlink(f"/proc/{show(unit, 'MainPID')}/exe")).parent.name


def command_line(unit=SERVICE):
    """The flags of the service's process, with spaces between them."""
    return Path(f"/proc/{show(unit, 'MainPID')}/cmdline").read_text().replace("\0", " ")


def run_job():
    """Start what the timer starts, and give its exit code."""
    subprocess.run(["systemctl", "--user", "start", JOB], capture_output=True)
    return int(show(JOB, "ExecMainStatus"))


@contextmanager
def manager(deployed, monkeypatch):
    """Load the units of a folder, and any that the test installs. Gives the file that gets their output."""
    program("systemd-analyze")
    with tempfile.TemporaryDirectory() as name:  # a socket's path must be short
        folder = Path(name)
        units = Path(shutil.copytree(deployed, folder / "units"))
        for target in ("default", "basic", "timers"):
            (units / f"{target}.target").write_text("[Unit]\n")
        # Plain folders stand in for control groups, so that the machine's own stay as they are.
        for group in (
            "",
            "init.scope",
            "app.slice",
            *(f"app.slice/{unit}" for unit in (SERVICE, SECOND_SERVICE, JOB, f"buildtool-pause-{SERVICE}")),
        ):
            (folder / "groups" / group).mkdir()
            (folder / "groups" / group / "cgroup.procs").symlink_to(os.devnull)
        (folder / "own-group").write_text("1:name=systemd:/\n")
        monkeypatch.setenv("XDG_RUNTIME_DIR", name)
        monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)
        env = {"SYSTEMD_UNIT_PATH": f"{os.environ['XDG_CONFIG_HOME']}/systemd/user:{units}"}
        env |= {f"SYSTEMD_{kind}GENERATOR_PATH": str(folder / "none") for kind in ("", "ENVIRONMENT_")}
        mounts = ["--dev-bind", "/", "/", "--tmpfs", "/run", "--dir", "/run/systemd/system"]
        mounts += ["--tmpfs", "/sys/fs/cgroup", "--bind", folder / "groups", "/sys/fs/cgroup/systemd"]
        mounts += ["--ro-bind", folder / "own-group", "/proc/self/cgroup"]
        systemd = ["/lib/systemd/systemd", "--user", "--log-target=console"]
        command = [program("bwrap"), "--die-with-parent", *mounts, *systemd]
        log = deployed.with_name("systemd.log")
        for kind, setting in (("service", f"StandardOutput=append:{log}"), ("timer", "AccuracySec=1ms")):
            (units / f"{kind}.d").mkdir()
            (units / f"{kind}.d/test.conf").write_text(f"[{kind.title()}]\n{setting}\n")
        with log.open("ab") as output, process.spawn(command, output=output, env=os.environ | env) as child:
            wait_for(lambda: (folder / "systemd/private").exists() or child.poll() is not None)
            assert child.poll() is None, log.read_text()
            try:
                yield log
            finally:
                for units in ([TIMER, JOB], [SERVICE], [SECOND_SERVICE]):
                    subprocess.run(["systemctl", "--user", "stop", *units], capture_output=True)
