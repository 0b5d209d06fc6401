"""`deploy --now`, and services that share a prefix, under a real systemd."""

import itertools
import json
import os
import random
import signal
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
import requests
import usermanager
from launches import START, started_by
from support import Series, free_port, run_watched, with_flags
from usermanager import JOB, SECOND_SERVICE, SERVICE, TIMER, command_line, running, show, systemctl, wait_for

from buildtool.errors import UsageError
from buildtool.release.installing import updates
from buildtool.release.installing.installed_service import InstalledService
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.services import systemd, unit_installation
from buildtool.system.systemd_units import SystemdUnit

UNITS = Path("config/systemd/user")


@pytest.fixture
def manager(tmp_path, monkeypatch):
    """A systemd that has no service yet."""
    (tmp_path / "no-units").mkdir()
    monkeypatch.setenv("FAULT", "1")  # which systemd passes on, and no check does
    with usermanager.manager(tmp_path / "no-units", monkeypatch) as log:
        yield log


def answers(port):
    try:
        return requests.get(f"http://127.0.0.1:{port}/health", timeout=30).ok
    except requests.ConnectionError:
        return False


def publish_crash(published, tmp_path):
    """Publishes a release that passes its checks, loads as a service, and then dies of its first request."""
    series = Series(tmp_path / "patches-crash")
    series.insert("crash", "server/main.c", "/* before each request */", 'if (getenv("FAULT"))\nabort();')
    return published("site", "crash", **with_flags("-ub 8"))


@pytest.mark.services
def test_flags_and_code_move_together(cli, recipe, patches, manager):
    port = free_port()
    patches.harmless()
    first = cli("deploy", recipe(**with_flags(f"-ub 64 --port {port}")), "--now").exits(0)
    assert (first["verdict"], first["url"]) == ("identical", f"http://127.0.0.1:{port}")
    assert first["files"] == [str((UNITS / SERVICE).absolute())]
    assert answers(port) and "-ub 64" in command_line()
    assert (UNITS / "default.target.wants" / SERVICE).is_file()

    (second,) = cli("publish", recipe(**with_flags(f"-ub 32 --port {port}"))).exits(0)["artifacts"]
    updated = cli("update", "artifacts").exits(0)
    assert (updated["status"], updated["release"]) == ("updated", second["release"])
    assert answers(port) and "-ub 32" in command_line()
    assert len(updated["versions"]) == 1

    assert cli("rollback").exits(0)["release"] == first["release"]
    assert answers(port) and "-ub 64" in command_line()
    assert cli("install", "artifacts").exits(0)["restarted"]
    assert "-ub 32" in command_line()
    assert not cli("install", "artifacts").exits(0)["restarted"]

    # A service of the same name in another prefix is not this unit's.
    pid = show(SERVICE, "MainPID")
    cli("deploy", "--prefix", "apart", "--kind", "systemd", "--update-from", "artifacts").exits(0)
    assert not cli("install", "artifacts", "--name", first["release"], "--prefix", "apart").exits(0)[
        "restarted"
    ]
    assert show(SERVICE, "MainPID") == pid

    cli("deploy", "demo.yaml", "--now", "--update-from", "artifacts").exits(0)
    assert show(TIMER, "ActiveState") == "active"
    assert (UNITS / "timers.target.wants" / TIMER).is_file()


@pytest.mark.services
def test_a_deployment_that_does_not_answer_is_undone(cli, published, manager, tmp_path, monkeypatch):
    # This systemd has no journal, and writes its units' output to a file.
    monkeypatch.setattr(
        systemd.SystemdService, "read_log", lambda self, invocation: manager.read_text()[-200:]
    )
    port = free_port()
    good = published("good", **with_flags("-ub 64"))
    publish_crash(published, tmp_path)
    refusal = cli("deploy", "--now", "--update-from", "site", "--port", port).exits(9)
    assert "its server dropped the request" in refusal.error and "is stopped" in refusal.error
    assert not list(UNITS.glob("llama-server*")) and not answers(port)

    cli("install", "good").exits(0)
    cli("deploy", "--now", "--port", port, "--", "--no-such-flag", 1).exits(9)
    cli("deploy", "--now", "--port", port).exits(0)
    assert answers(port)
    unit_text = (UNITS / SERVICE).read_text() + "# mine\n"
    (UNITS / SERVICE).write_text(unit_text)
    refusal = cli("deploy", "--now", "--port", free_port(), "--", "--no-such-flag", 1).exits(9)
    assert f"{good['release']} serves again" in refusal.error
    assert "--no-such-flag" in refusal.error
    assert answers(port) and "-ub 64" in command_line()
    assert (UNITS / SERVICE).read_text() == unit_text

    assert cli("install", "site").exits(9).error_id == "update-rolled-back"
    assert answers(port) and running() == good["name"]

    Path("systemd.service.j2").write_text("[Service]\nExecStart={{ command | join(' ') }}\n")
    assert cli("deploy", "--now", "--templates", ".").exits(2).error_id == "unit-template-lacks-start"
    (UNITS / SERVICE).write_text("[Service]\nExecStart=/bin/true\n")
    (UNITS / ".buildtool-deploy").unlink()
    refusal = cli("deploy", "--now").exits(2)
    assert (refusal.error_id, "--replace" in refusal.error) == ("deploy-would-replace-user-files", True)


@pytest.mark.services
def test_a_unit_with_flags_of_its_own_is_not_replaced_blindly(cli, published, manager):
    port = free_port()
    published("site", **with_flags("-ub 64"))
    cli("install", "site").exits(0)
    model = cli("fixture", "draft")["path"]
    UNITS.mkdir(parents=True, exist_ok=True)
    (UNITS / SERVICE).write_text(
        "# After `buildtool install` or `buildtool rollback`, restart it.\n[Service]\nType=exec\n"
        f"ExecStart={Path.cwd()}/data/buildtool/current/llama-server -m {model} -ub 8 --port {port}\n"
    )
    systemctl("daemon-reload")
    assert cli("deploy", "--now").exits(2).error_id == "unit-settings-unknown"
    systemctl("start", SERVICE)
    wait_for(lambda: answers(port))
    assert cli("deploy", "--now").exits(2).error_id == "unit-profile-unknown"
    assert cli("deploy", "--now", "--profile", "chat").exits(0)["verdict"] == "identical"
    assert answers(port) and "-ub 64" in command_line()


@pytest.mark.services
def test_root_gets_a_system_unit(cli, published, manager, tmp_path, monkeypatch):
    """The user manager stands in for the system's, through a systemctl that adds --user."""
    stand_in = tmp_path / "bin/systemctl"
    stand_in.parent.mkdir()
    stand_in.write_text(
        '#!/bin/sh\nfor word; do shift; [ "$word" = --system ] || set -- "$@" "$word"; done\n'
        'exec /usr/bin/systemctl --user "$@"\n'
    )
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{stand_in.parent}:{os.environ['PATH']}")
    monkeypatch.setattr(systemd, "is_manager_running", lambda is_system: is_system)
    monkeypatch.setattr(unit_installation, "_SYSTEM_UNITS", UNITS.absolute())
    monkeypatch.setattr("buildtool.system.pause_guard.keep_pauses_away", nullcontext)
    if os.geteuid() != 0:
        pytest.skip("only root can start a unit with User=root")
    port = free_port()
    published("site", **with_flags("-ub 64"))
    cli("deploy", "--now", "--update-from", "site", "--port", port).exits(0)
    assert answers(port)
    assert {"User=root", "WantedBy=multi-user.target"} <= set((UNITS / SERVICE).read_text().splitlines())
    assert "--system" in (UNITS / "llama-server-update.service").read_text()

    # The prefix's owner, whom sudo allows nothing, can still move the service for its next start.
    systemctl("stop", TIMER, JOB)
    stand_in.with_name("sudo").symlink_to("/bin/false")
    monkeypatch.setattr(os, "geteuid", lambda: 65534)
    published("site", **with_flags("-ub 32"))
    for words, flags in ((("install", "site"), "-ub 32"), (("rollback",), "-ub 64")):
        answer = cli(*words).exits(0)
        assert (answer["restarted"], "sudo systemctl restart" in answer.said) == (False, True)
        assert flags in " ".join(started_by(Path("data/buildtool", START))[0])


@pytest.mark.parametrize(
    ("user_id", "managers", "run_as", "expected"),
    [
        (1000, {"user", "system"}, None, None),
        (1000, {"system"}, None, "systemd-not-running"),
        (1000, {"user", "system"}, "nobody", "system-unit-needs-root"),
        (0, {"system"}, None, "root"),
        (0, {"user"}, None, None),
        (0, set(), None, "systemd-not-running"),
        (0, {"system"}, "no-such-user", "run-as-unknown"),
        (0, {"system"}, "nobody", "prefix-closed-to-user"),
    ],
)
def test_who_runs_the_unit(tmp_path, monkeypatch, user_id, managers, run_as, expected):
    monkeypatch.setattr(os, "geteuid", lambda: user_id)
    monkeypatch.setattr(
        systemd, "is_manager_running", lambda is_system: ("system" if is_system else "user") in managers
    )
    monkeypatch.setattr(SystemdUnit, "read_properties", lambda unit, *names: dict.fromkeys(names, ""))
    tmp_path.chmod(0o700)
    try:
        outcome = unit_installation.choose_unit_user(
            run_as, InstalledService(InstallPrefix(tmp_path / "opt"), "llm")
        )
    except UsageError as error:
        outcome = error.id
    assert outcome == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_what_root_adds_to_a_users_prefix_stays_the_users_to_update(tmp_path):
    prefix = InstallPrefix(tmp_path / "opt")
    (prefix.path / "roots-own").mkdir(parents=True)
    os.chown(prefix.path, 65534, 65534)
    service = InstalledService(prefix, "llm")
    with updates.lock_out_other_moves(service), prefix.lock_for_writing():
        (service.path / "secrets-1.env").touch()
    owners = {str(path.relative_to(prefix.path)): path.stat().st_uid for path in prefix.path.rglob("*")}
    assert {name for name, owner in owners.items() if owner == 0} == {
        "roots-own",
        "services/llm/secrets-1.env",
    }
    assert owners["services/llm/.update.lock"] == owners[".lock"] == 65534


def run_and_kill_at(step, words):
    """Run a command, and kill it before its `step`th change of the place or the prefix, or call of systemctl."""
    steps = itertools.count(1)

    def watch(event, args):
        changes = event in ("os.rename", "os.symlink", "os.mkdir", "os.remove", "shutil.rmtree")
        is_step = changes and ("/opt" in str(args) or "/site/" in str(args))
        is_step |= event == "subprocess.Popen" and "systemctl" in str(args[1])
        if is_step and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    return run_watched(list(map(str, words)), watch).returncode


@pytest.mark.parametrize(
    ("seed", "moves"),
    [
        pytest.param(0, 14, marks=pytest.mark.services),
        *(pytest.param(seed, 70, marks=pytest.mark.slow) for seed in (1, 2, 3)),
    ],
)
def test_two_services_always_run_a_whole_verified_release(cli, published, manager, seed, moves):
    # No release has the flag of another build, so a mixture of two releases shows.
    contents = [("harmless", "-ub 64"), ("harmless", "-ub 32"), ("two", "-ub 16")]
    releases = {}
    for title, flags in contents:
        artifact = published(f"made/{title}{flags}", title, **with_flags(flags))
        assert artifact["verified"]
        releases[artifact["release"]] = (artifact["name"], flags, artifact["manifest"])
    ports = {SERVICE: free_port(), SECOND_SERVICE: free_port()}
    # This release has lost its evidence. It is not among `releases`, so no service may ever run it.
    unverified = Path(published("made/unverified", "two")["manifest"])
    unverified.write_text(json.dumps(json.loads(unverified.read_text()) | {"evidence": []}))
    for name in ("index.json", "SHA256SUMS"):
        unverified.with_name(name).unlink()
    publish_unverified = ("publish", "--from", unverified, "--to", "site", "--allow-unverified")

    def publish(release):
        return ("publish", "--from", releases[release][2], "--to", "site")

    def is_held(unit, release):
        service = InstalledService(InstallPrefix(Path("opt")), unit.removesuffix(".service"))
        return bool(updates.read_state(service).why_rejected(release))

    def check(unit):
        """Return the release that the unit's process runs, the one that its next start would run, and its pid."""
        wait_for(lambda: answers(ports[unit]))
        process = psutil.Process(int(show(unit, "MainPID")))
        script = Path("opt/services", unit.removesuffix(".service"), "current/start")
        named_releases = []
        for words, env in ((process.cmdline(), process.environ()), started_by(script)):
            release = env["BUILDTOOL_LAUNCH"].rpartition(".")[0]
            build, flags, _ = releases[release]
            assert (Path(words[0]).parent.name, " ".join(words[3:5])) == (build, flags)
            InstallPrefix(Path("opt")).release(release).check_files()
            named_releases.append(release)
        return *named_releases, process.pid

    chance = random.Random(seed)
    last_published = next(iter(releases))
    cli(*publish(last_published)).exits(0)
    cli("install", "site", "--prefix", "opt").exits(0)
    for unit, port in ports.items():
        cli(
            "deploy", "--now", "--prefix", "opt", "--name", unit.removesuffix(".service"), "--port", port
        ).exits(0)

    states = {unit: check(unit) for unit in ports}
    kills = 0
    for _ in range(moves):
        unit = chance.choice(list(ports))
        release = chance.choice(list(releases))
        where = ("--prefix", "opt", "--service", unit)
        words = chance.choice(
            [
                publish(release),
                publish_unverified,
                ("update", "site", *where),
                ("update", "site", *where, "--retry"),
                ("install", releases[release][2], *where),
                ("rollback", *where),
            ]
        )
        step_count = 8 if words[0] == "publish" else 70
        code = run_and_kill_at(chance.choice([None, chance.randint(1, step_count)]), words)
        kills += code == -signal.SIGKILL
        assert code in (0, -signal.SIGKILL) or (words[0], code) == ("rollback", 9), words
        if words == publish(release):
            # A publisher whose run was killed has not said which release is the newest.
            last_published = release if code == 0 else None
        for other_unit in ports:
            new_state = check(other_unit)
            assert new_state == states[other_unit] or (other_unit == unit and words[0] != "publish")
            states[other_unit] = new_state
        if code == 0 and words[0] != "publish":
            assert states[unit][0] == states[unit][1], words
        if code == 0 and words[0] == "update" and last_published and states[unit][0] != last_published:
            assert "--retry" not in words and is_held(unit, last_published)
    assert kills

    if last_published is None:
        last_published = chance.choice(list(releases))
        cli(*publish(last_published)).exits(0)
    cli(*publish_unverified).exits(0)
    for unit in ports:
        cli("update", "site", "--prefix", "opt", "--service", unit, "--retry").exits(0)
        assert check(unit)[:2] == (last_published, last_published)
