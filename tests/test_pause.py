"""`--pause`, under a real systemd user manager."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import usermanager
from support import MINI, Repo, program, run
from usermanager import SERVICE, show, systemctl, wait_for

from buildtool import events
from buildtool.cli.output import Output
from buildtool.errors import UsageError
from buildtool.system import pause_guard, pausing, systemd_units
from buildtool.system.systemd_units import SystemdUnit

GUARD, PROXY = f"buildtool-pause-{SERVICE}", "proxy.service"
# A run that pauses the service, starts a server of its own that ignores SIGTERM, and waits for a line.
HOLDER = """
import subprocess, sys
from buildtool.system import pausing, process
with pausing.pause_units(["llama-server"]):
    pausing.stop_units()
    with process.spawn(["sh", "-c", sys.argv[1] + "exec sleep 600"], output=subprocess.DEVNULL) as server:
        print(server.pid, flush=True)
        input()
"""


@pytest.fixture
def history(tmp_path, monkeypatch):
    """Runs a service, which may start twice in ten minutes. Gives the file that lists its starts and stops."""
    path, units = tmp_path / "history", tmp_path / "units"
    units.mkdir()
    (units / SERVICE).write_text(
        "[Unit]\nStartLimitIntervalSec=600\nStartLimitBurst=2\n[Service]\nExecStart=/bin/sleep 600\n"
        f"ExecStartPre=/bin/sh -c 'echo start >> {path}'\nExecStopPost=/bin/sh -c 'echo stop >> {path}'\n"
    )
    (units / PROXY).write_text(f"[Unit]\nRequires={SERVICE}\n[Service]\nExecStart=/bin/sleep 600\n")
    with usermanager.manager(units, monkeypatch):
        group = Path(os.environ["XDG_RUNTIME_DIR"], "groups/app.slice", PROXY)
        group.mkdir()
        (group / "cgroup.procs").symlink_to(os.devnull)
        systemctl("start", SERVICE)
        path.write_text("")
        yield path
        systemctl("stop", PROXY)


def is_active(unit=SERVICE):
    return show(unit, "ActiveState") == "active"


@contextmanager
def paused():
    with pausing.pause_units(["llama-server"]):
        pausing.stop_units()
        yield


@contextmanager
def other_run(server_prelude=""):
    command = [sys.executable, "-c", HOLDER, server_prelude]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        try:
            child.server = psutil.Process(int(child.stdout.readline()))
            yield child
        finally:
            child.kill()


@pytest.mark.services
def test_a_unit_and_its_dependents_come_back_after_each_of_many_pauses(history):
    systemctl("start", PROXY)
    for _ in range(3):
        with suppress(KeyboardInterrupt), paused():
            assert not is_active() and not is_active(PROXY)
            raise KeyboardInterrupt
        wait_for(lambda: is_active() and is_active(PROXY), 20)
    assert history.read_text().split() == ["stop", "start"] * 3


@pytest.mark.services
def test_a_unit_that_was_not_running_is_not_started(history):
    systemctl("stop", SERVICE)
    with paused():
        pass
    assert (show(SERVICE, "ActiveState"), show(SERVICE, "Job"), is_active(GUARD)) == ("inactive", "", False)


@pytest.mark.services
def test_it_comes_back_after_a_kill_of_every_process_of_the_run_or_of_the_guard(history):
    with other_run() as child:
        assert not is_active()
        # This is what killing a control group does. The guard is systemd's child, and so in another group.
        everything = [psutil.Process(child.pid), *psutil.Process(child.pid).children(recursive=True)]
        assert int(show(GUARD, "MainPID")) not in [member.pid for member in everything]
        for member in everything:
            member.kill()
        wait_for(is_active, 20)
    with paused():
        os.kill(int(show(GUARD, "MainPID")), signal.SIGKILL)
        wait_for(is_active, 20)


@pytest.mark.services
def test_after_a_kill_it_waits_until_the_runs_server_has_left_the_card(history):
    with other_run("trap '' TERM; ") as child:
        wait_for(lambda: child.server.name() == "sleep")
        os.killpg(child.pid, signal.SIGKILL)
        wait_for(is_active, 20)
        with suppress(psutil.NoSuchProcess):
            assert child.server.status() == psutil.STATUS_ZOMBIE


@pytest.mark.services
def test_two_runs_do_not_start_it_under_each_other(history):
    with ExitStack() as first_run:
        first_run.enter_context(paused())
        with other_run() as child:
            first_run.close()
            assert is_active(GUARD) and history.read_text().split() == ["stop"]
            child.communicate(b"\n")
    wait_for(is_active, 20)
    assert history.read_text().split() == ["stop", "start"]


@pytest.mark.services
def test_a_restart_waits_for_a_pause_and_a_pause_for_a_restart(history):
    unit, seen, waiting = SystemdUnit(SERVICE, is_system=False), [], threading.Event()

    class Listener(events.ProgressListener):
        def note(self, message):
            if message.startswith("Waiting"):
                waiting.set()

    def start_thread(context):
        def enter():
            with events.reporting_to(Listener()), context:
                seen.append(unit.is_running())

        waiting.clear()
        (thread := threading.Thread(target=enter)).start()
        assert waiting.wait(20)
        return thread

    with pause_guard.keep_stopped(unit):
        thread = start_thread(pausing.restarting(unit))
    thread.join()
    wait_for(is_active)
    with pausing.restarting(unit):
        thread = start_thread(pause_guard.keep_stopped(unit))
        assert is_active()
    thread.join()
    assert seen == [True, False]


@pytest.mark.services
def test_a_system_unit_is_paused_through_the_one_line_of_sudoers_that_the_error_gives(
    history, tmp_path, monkeypatch
):
    """No system manager runs here, so scripts lead `--system` to the user's, and stand in for sudo."""
    scripts = {
        tool: f'case "$*" in *--user*) exit 1;; esac\nexec {program(tool)} "${{@//--system/--user}}"'
        for tool in ("systemctl", "systemd-run")
    }
    scripts["sudo"] = f'shift; [ "$1" = --list ] && exec test -e {tmp_path}/rule; echo "$*" > ran; exec "$@"'
    (tmp_path / "bin").mkdir()
    for name, script in scripts.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    tmp_path.chmod(0o777)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
        patch.setattr(os, "geteuid", lambda: 1000)
        patch.setattr(pause_guard, "_SYSTEM_LOCKS", tmp_path)
        with pytest.raises(UsageError) as refusal, pausing.pause_units(["llama-server"]):
            pass
        rule = refusal.value.hint.partition("`: ")[2]
        Path("rule").write_text(f"{rule}\n")
        with paused():
            assert history.read_text().split() == ["stop"]
    wait_for(is_active, 20)
    run(program("visudo"), "--check", "--file", "rule")
    assert rule.replace("\\", "").endswith(f"bin/{Path('ran').read_text().strip()}")


@pytest.mark.slow
def test_each_command_pauses_once_and_only_after_all_its_building(
    cli, recipe, patches, history, tmp_path, monkeypatch
):

    def step(output, title):
        titles.append((title, history.read_text().split()[-1:] == ["stop"]))
        return real_step(output, title)

    def check(*words):
        titles.clear()
        history.write_text("")
        cli(*words, "--profile", "fixture", "--pause", "llama-server").exits(0)
        wait_for(is_active, 20)
        assert history.read_text().split() == ["stop", "start"]
        assert any(is_stopped for _, is_stopped in titles)
        return [is_stopped for title, is_stopped in titles if title.startswith(("Build", "Compile"))]

    titles, real_step = [], Output.step
    monkeypatch.setattr(Output, "step", step)
    upstream = Repo(tmp_path / "upstream", MINI)
    patches.harmless("paused")
    path = recipe(source={"repo": upstream.path, "commit": upstream.first}, bench={"rounds": 1, "tokens": 4})
    # The candidate and the side build are new.
    stopped_while_building = check("bench", path)
    assert len(stopped_while_building) >= 2 and not any(stopped_while_building), titles
    upstream.commit({"src/llama.c": (MINI / "src/llama.c").read_text() + "int added;\n"})
    stopped_while_building = check("follow", path)
    assert len(stopped_while_building) >= 3 and not any(stopped_while_building), titles
    check("verify", path)
    check("tune", path, "--depth", 16, "--tokens", 4, "--sweep", "ub=64")

    history.write_text("")
    patches.after_each_row("broken", "not C")
    cli("verify", path, "--pause", "llama-server").exits(5)
    assert history.read_text() == ""
    assert cli("verify", path, "--pause", "lama-server").exits(2).error_id == "pause-unit-unknown"


@pytest.mark.parametrize("name", ["--now", "a b", "a;b", "", "a" * 300])
def test_a_name_that_is_no_unit(cli, name):
    assert cli("verify", f"--pause={name}").exits(2).error_id == "pause-unit-invalid"


USER = "/user.slice/user-1000.slice/user@1000.service"


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("0::/system.slice/llama.service", SystemdUnit("llama.service", True)),
        (f"0::{USER}/app.slice/llama.service", SystemdUnit("llama.service", False)),
        ("4:cpu:/\n1:name=systemd:/system.slice/a@b.service/payload", SystemdUnit("a@b.service", True)),
        ("0::/user.slice/user-7.slice/user@7.service/app.slice/llama.service", None),
        (f"0::{USER}/app.slice/vte-spawn-1.scope", None),
        ("0::/system.slice/docker-1f.scope", None),
        ("0::/", None),
    ],
)
def test_the_service_of_a_process(groups, expected):
    assert systemd_units.parse_control_groups(groups, 1000) == expected


def test_a_full_card_offers_the_pause_that_would_free_it(monkeypatch):
    services = {7: SystemdUnit("llama.service", True), os.getpid(): SystemdUnit("runner.service", True)}
    monkeypatch.setattr(systemd_units, "find_service_of_process", services.get)
    assert "`systemctl --system stop llama.service`" in pausing.suggest_freeing_card([7])
    with pausing.pause_units([]):
        assert "`--pause llama`" in pausing.suggest_freeing_card([7, 7, 8, os.getpid()])
        assert "`--pause UNIT`" in pausing.suggest_freeing_card([])
