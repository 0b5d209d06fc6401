"""`try` on the miniature project, which stands where the default pin does and has shipped patches of its own."""

import os
import re
import shlex
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import requests
import usermanager
from support import MINI, Repo, Series, diff, free_port, run, run_watched, service, write_recipe
from usermanager import SECOND_SERVICE, SERVICE, show, systemctl, wait_for

from buildtool.adopt import running_server
from buildtool.bench import timed_server
from buildtool.recipe import recipe_paths
from buildtool.system import gpu

pytestmark = pytest.mark.usefixtures("no_gpu")

# The server reports a fixed time for each request, so that no test depends on how busy the machine is.
MEASURED_TIME = "double seconds = now() - start;"
STOCK_TIME = "double seconds = 0.5;"


@pytest.fixture(scope="session")
def upstream(tmp_path_factory):
    repo = Repo(tmp_path_factory.mktemp("try") / "upstream", MINI)
    server = (MINI / "server/main.c").read_text().replace(MEASURED_TIME, STOCK_TIME)
    server = server.replace("--host HOST", r"--host HOST\n--api-key KEY")
    repo.first = repo.commit({"server/main.c": server, "server/public/index.html": "<p>chat</p>\n"})
    return repo


@pytest.fixture
def shipped(upstream, tmp_path, monkeypatch):
    """The series of shipped patches, which a test fills."""
    folder = tmp_path / "shipped"
    monkeypatch.setattr(recipe_paths, "SHIPPED", folder)
    source = {"repo": f"file://{upstream.path}", "commit": upstream.first}
    write_recipe(folder / "recipes/upstream.yaml", source=source)
    write_recipe(folder / "recipes/fastfork.yaml", source=source, patches=["../patches/speed"])
    return Series(folder / "patches/speed", lambda name: (upstream.path / name).read_text())


def ship_time(shipped, seconds):
    return shipped.replace("time", "server/main.c", STOCK_TIME, f"double seconds = {seconds};")


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def script(cli, shipped, port, tmp_path):
    """A launch script with a stock binary of its own and a model."""
    (stock,) = cli("build", "upstream", "--arch", "cpu").exits(0)["builds"]
    shutil.copytree(stock["bin_dir"], tmp_path / "stock", symlinks=True)
    shutil.copy(cli("fixture", "draft").exits(0)["path"], tmp_path / "model.gguf")
    path = tmp_path / "start.sh"
    path.write_text(
        f"#!/bin/sh\nexec {tmp_path}/stock/llama-server -m {tmp_path}/model.gguf -c 2048 -ub 64 --port {port}\n"
    )
    path.chmod(0o755)
    return path


@pytest.fixture
def timed_starts(monkeypatch):
    """The names of the arms that are started for a measurement."""
    names = []
    start = timed_server.start
    monkeypatch.setattr(timed_server, "start", lambda arm, *rest: names.append(arm.name) or start(arm, *rest))
    return names


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def type_next_command(cli, answer, *more_words):
    words = shlex.split(answer["next_command"])
    return cli(*words[words.index("deploy") :], *more_words)


@pytest.mark.compile
def test_a_script_gives_a_verdict_and_both_speeds_in_a_few_lines(cli, script, shipped, timed_starts):
    patch_name = ship_time(shipped, 0.25)
    (shipped.folder / "0002-elsewhere.patch").write_text(diff("absent.c", "a\n", "b\n"))
    answer = cli("try", script, "--dir", "my server", "--quick", quiet=True).exits(0)

    assert answer["recipe"] == str(Path("my server/recipe.yaml").resolve())
    assert (answer["verdict"], answer["speed"], answer["patches"]) == ("identical", "faster", [patch_name])
    for figure in ("decode", "prefill"):
        assert answer["after"][figure] == pytest.approx(2 * answer["before"][figure])
    assert (answer["before"]["vram_mib"], answer["after"]["vram_mib"]) == (None, None)
    assert answer["before"]["binary"] == str(Path("stock/llama-server").resolve())
    assert answer["before"]["same_text"] is True
    assert "Left out" in answer.said and "0002-elsewhere.patch" in answer.said
    assert "decodes 100.0% faster" in answer.said
    assert answer.said.splitlines()[-1].strip() == answer["next_command"]
    assert "./my server/recipe.yaml" in shlex.split(answer["next_command"])
    assert len(answer.said.splitlines()) < 30

    # A second run repeats nothing, unless it is asked to.
    timed_starts.clear()
    again = cli("try", script, "--dir", "my server", "--quick").exits(0)
    assert again.data == answer.data
    assert not timed_starts and "Compile" not in again.said and "Run the" not in again.said
    cli("try", script, "--dir", "my server", "--quick", "--fresh").exits(0)
    assert len(timed_starts) == 6


@pytest.mark.compile
def test_other_bits_are_neither_measured_nor_offered(cli, script, shipped, timed_starts):
    patch_name = shipped.after_each_row("flip", "if (state % 16 == 0) row[best + 1] += 0.06f;")
    answer = cli("try", script, "--quick", quiet=True).exits(7)
    assert (answer["verdict"], answer["after"], answer["next_command"]) == ("differs", None, None)
    assert patch_name in answer.said
    assert not timed_starts


@pytest.mark.compile
def test_a_slower_build_is_not_offered(cli, script, shipped):
    ship_time(shipped, 1)
    answer = cli("try", script, "--quick").exits(0)
    assert (answer["verdict"], answer["speed"], answer["next_command"]) == ("identical", "slower", None)


@pytest.mark.compile
@pytest.mark.parametrize("content", [None, "\x7fELF, but cut short"])
def test_the_reference_stands_in_for_a_binary_that_does_not_run(cli, script, shipped, content):
    ship_time(shipped, 0.25)
    binary = Path("stock/llama-server")
    binary.write_text(content) if content else binary.unlink()
    answer = cli("try", script, "--quick").exits(0)
    assert answer["before"]["binary"] is None
    assert str(binary) in answer["before"]["why_not_yours"]
    assert "than the reference" in answer.said and "than your binary" not in answer.said


@pytest.mark.compile
def test_a_killed_run_carries_on(cli, script, shipped, timed_starts):
    def kill_at_third_timed_start(event, arguments):
        if event == "subprocess.Popen" and len(timed_starts) == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    ship_time(shipped, 0.25)
    killed = run_watched(["try", str(script), "--quick"], kill_at_third_timed_start)
    assert killed.returncode == -signal.SIGKILL
    answer = cli("try", script, "--quick").exits(0)
    assert (answer["verdict"], answer["speed"]) == ("identical", "faster")
    assert len(timed_starts) == 4
    assert "Compile" not in answer.said and "Run the" not in answer.said


@pytest.mark.compile
def test_the_recipe_follows_the_script_until_it_is_edited(cli, script, shipped):
    ship_time(shipped, 0.25)
    cli("try", script, "--quick").exits(0)
    edit(script, "-ub 64", "-ub 32")
    assert not cli("try", script, "--quick").exits(0)["recipe_kept"]
    edit("recipe.yaml", "-ub 32", "-ub 16")
    edited_recipe = Path("recipe.yaml").read_text()
    assert cli("try", script, "--quick").exits(0)["recipe_kept"]

    shutil.copy(script, "other.sh")
    assert cli("try", "other.sh", "--quick").exits(2).error_id == "try-other-recipe"
    assert Path("recipe.yaml").read_text() == edited_recipe


@pytest.mark.compile
def test_what_cannot_work_is_refused_before_any_compile(cli, script, shipped):
    shipped.harmless("never compiled")
    assert cli("try").exits(2).error_id == "try-needs-source"
    other_card = cli("try", script, "--arch", "86", "--dir", "card").exits(2)
    assert other_card.error_id == "try-needs-card"
    Path("model.gguf").unlink()
    no_model = cli("try", script)
    assert no_model.code and "model.gguf" in no_model.error
    assert "Compile" not in other_card.said + no_model.said


@pytest.mark.services
def test_the_printed_command_replaces_the_users_own_service(
    cli, script, shipped, port, tmp_path, monkeypatch
):
    def read_program(unit):
        with suppress(OSError):
            return Path(os.readlink(f"/proc/{show(unit, 'MainPID')}/exe"))

    def wait_for_stock_server():
        wait_for(lambda: read_program(SERVICE) == tmp_path / "stock/llama-server", 20)

    ship_time(shipped, 0.25)
    unit_file = tmp_path / SERVICE
    unit_text = f"[Service]\nExecStart={script}\n[Install]\nWantedBy=default.target\n"
    unit_file.write_text(unit_text)
    (tmp_path / "no-units").mkdir()
    with usermanager.manager(tmp_path / "no-units", monkeypatch):
        systemctl("enable", "--now", unit_file)
        wait_for_stock_server()
        first_pid = show(SERVICE, "MainPID")
        answer = cli("try", unit_file, "--dir", "new", "--quick", "--pause", "llama-server").exits(0)
        wait_for_stock_server()
        assert show(SERVICE, "MainPID") != first_pid
        assert answer["next_command"].endswith("--name llama-server-2 --replace llama-server")

        # The test's systemd has a control group only for certain names.
        failed = type_next_command(cli, answer, "--name", "second", "--", "--no-such-flag", 1).exits(9)
        assert failed.error_id == "update-rolled-back"
        assert "Compile" not in failed.said and "Run the reference" not in failed.said
        wait_for_stock_server()
        assert systemctl("is-enabled", SERVICE).strip() == "enabled"
        assert (
            type_next_command(cli, answer, "--name", "llama-server").exits(2).error_id == "replace-same-name"
        )

        # The flag that failed above is not kept.
        deployed = type_next_command(cli, answer, "--name", "second").exits(0)
        assert (deployed["verdict"], deployed["url"]) == ("identical", f"http://127.0.0.1:{port}")
        assert read_program(SECOND_SERVICE).is_relative_to(tmp_path / "data")
        assert requests.get(f"{deployed['url']}/health", timeout=30).ok
        assert (show(SERVICE, "ActiveState"), show(SERVICE, "UnitFileState")) == ("inactive", "linked")
        assert unit_file.read_text() == unit_text

        # A later try offers the service that it made, and the way back works as it is printed.
        assert "--name second" in cli("try", unit_file, "--dir", "new", "--quick").exits(0)["next_command"]
        run("sh", "-c", re.search("To go back, run `(.*)`", deployed.said)[1])
        wait_for_stock_server()


@pytest.mark.compile
def test_a_server_that_was_started_by_hand_is_named(cli, script, shipped, port):
    ship_time(shipped, 0.25)
    with service([script], port):
        answer = cli("try", script, "--quick").exits(0)
    assert "First stop your server, which runs as process" in answer.said


@pytest.mark.compile
def test_a_key_reaches_only_the_next_command_and_an_open_server_is_named(cli, script, shipped):
    ship_time(shipped, 0.25)
    # No server listens there: the checks use loopback, and the next command is not run.
    edit(script, "-ub 64", "-ub 64 --host 0.0.0.0")
    assert "--no-key" in cli("try", script, "--quick").exits(0)["next_command"]

    edit(script, "-ub 64", "-ub 64 --api-key 'hunter2 $x'")
    answer = cli("try", script, "--quick").exits(0)
    assert "--no-key" not in answer["next_command"]
    assert "hunter2" not in answer.said + str(answer.data) + Path("recipe.yaml").read_text()
    assert Path("recipe.secrets.env").stat().st_mode & 0o077 == 0
    assert "/recipe.secrets.env" in Path(".gitignore").read_text().splitlines()
    before_buildtool = answer["next_command"].partition("&&")[0]
    assert "=hunter2 $x\n" in run("sh", "-c", f"{before_buildtool} && env)")


@pytest.mark.parametrize(
    ("free_mib", "mib_by_pid", "is_full"),
    [
        (1000, {7: 23000}, True),
        (16000, {7: 8000}, False),
        # Under WSL2 the driver names no process.
        (1000, {}, True),
        (23500, {}, False),
    ],
)
def test_whether_a_running_server_leaves_room_for_a_second(monkeypatch, free_mib, mib_by_pid, is_full):
    card = gpu.CardMemoryUse("RTX 3090", free_mib, 24000, ())
    monkeypatch.setattr(gpu, "read_memory_of_visible_cards", lambda env: (card,))
    monkeypatch.setattr(gpu, "read_total_memory", lambda: gpu.TotalGpuMemoryUse(24000 - free_mib, mib_by_pid))
    assert running_server.fills_card(running_server.ServerActivity(pid=7), {}, 17000) is is_full
    assert not running_server.fills_card(running_server.ServerActivity(), {}, 17000)
