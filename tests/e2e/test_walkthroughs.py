"""Types the commands of the README and the walk-throughs into a shell, with real llama.cpp.

Each page's own words must be printed; its figures may differ. `pytest -s` prints the sessions, to renew a page from.
The README's `./run publish` is the job of test_main_job.py.
"""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import usermanager
from support import CHECKOUT, Repo, free_port
from transcripts import README, WALKTHROUGHS, find_missing_line, read_commands

from buildtool.recipe import loading

SWIGLU = "void ggml_vec_swiglu_f32(const int n, float * y, const float * x, const float * g) {\n"
LOG_CALL = "    ggml_log_set(log_callback, user_data);\n"


class Terminal:
    """A shell that keeps its folder, its variables and its last exit code from one command to the next."""

    def __init__(self, folder):
        self.folder, self.env, self.exit_code = folder, dict(os.environ), 0
        self.port = str(free_port())

    def type(self, command):
        """Run a command, and return what it printed, with the pages' home folder and port."""
        user_home = os.environ["HOME"]
        saved_env = Path(user_home, ".saved-env")
        script = (
            f"trap 'env -0 >{saved_env}' EXIT\n(exit {self.exit_code})\n{command.replace('8080', self.port)}"
        )
        finished = subprocess.run(
            ["bash", "-c", script],
            cwd=self.folder,
            env=self.env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.env = dict(entry.split("=", 1) for entry in saved_env.read_text().split("\0") if entry)
        self.folder, self.exit_code = self.env["PWD"], finished.returncode
        return finished.stdout.replace(user_home, "~").replace(self.port, "8080")

    def follow(self, commands):
        """Run a page's commands. One may fail only if the page goes on to show its exit code."""
        assert commands
        mismatches = []
        for command, next_command in zip(commands, [*commands[1:], None], strict=True):
            printed = self.type(command.text)
            print(f"$ {command.text}\n{printed}", end="", flush=True)
            if next_command and next_command.text == "echo $?":
                assert [str(self.exit_code)] == next_command.shown_lines, printed
            else:
                assert self.exit_code == 0, printed
            if missing_line := find_missing_line(command.shown_lines, printed):
                mismatches.append((command.text, missing_line))
        assert mismatches == []


@pytest.fixture
def user_home(cli, tmp_path, monkeypatch):
    # Fetching the pin may need the settings in the real home folder.
    cli("patch", "check", "upstream").exits(0)
    path = tmp_path / "home"
    path.mkdir()
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(path / ".config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(path / ".local/share"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the walk-throughs show a machine with no card
    return path


@pytest.fixture
def terminal(user_home):
    """A terminal in the home folder, after the README's two set-up commands."""
    terminal = Terminal(CHECKOUT)
    terminal.follow(read_commands(README)[:2])
    terminal.folder = user_home
    return terminal


@pytest.fixture
def launch_script(cli, terminal, user_home):
    """The stock binary, the model and the script that the walk-through shows."""
    bin_dir = cli("build", "upstream", "--arch", "cpu").exits(0)["builds"][0]["bin_dir"]
    shutil.copytree(bin_dir, user_home / "llama.cpp/bin", symlinks=True)
    (user_home / "models").mkdir()
    shutil.copy(cli("fixture", "draft").exits(0)["path"], user_home / "models/small.gguf")
    shown_script = read_commands(WALKTHROUGHS / "speed-up-my-server.md")[0]
    assert shown_script.text == "cat ~/start.sh"
    (user_home / "start.sh").write_text(
        "\n".join(shown_script.shown_lines).replace("8080", terminal.port) + "\n"
    )


def repo_at_the_pin(path, home):
    """Return a repository with the default pin as its `master`, whose objects are the state folder's."""
    commit = loading.load_recipe("upstream").recipe.source.commit
    repo = Repo(path)
    (path / ".git/objects/info/alternates").write_text(f"{home}/git/objects\n")
    (path / ".git/shallow").write_text(f"{commit}\n")
    repo.git("checkout", "-q", "-b", "master", commit)
    return repo


def insert_after(repo, name, marker, code, message):
    text = (repo.path / name).read_text()
    assert text.count(marker) == 1
    repo.commit({name: text.replace(marker, marker + code)}, message)


@pytest.fixture
def checkout(home, user_home):
    """~/llama.cpp, as a clone of upstream with one commit of the user's."""
    repo = repo_at_the_pin(user_home / "llama.cpp", home)
    repo.git("remote", "add", "origin", loading.load_recipe("upstream").recipe.source.repo)
    repo.git("update-ref", "refs/remotes/origin/master", "HEAD")
    repo.git("checkout", "-q", "-b", "prefetch")
    code = "    __builtin_prefetch(g);\n"
    insert_after(repo, "ggml/src/ggml-cpu/vec.cpp", SWIGLU, code, "Prefetch the gate")
    return repo


@pytest.fixture
def moved_upstream(home, user_home, checkout, tmp_path):
    """A local mirror that answers for upstream's address, and is one commit past the pin."""
    mirror = repo_at_the_pin(tmp_path / "mirror", home)
    code = '    if (getenv("LLAMA_TRACE_LOG_SET")) fputs("log callback set\\n", stderr);\n'
    insert_after(mirror, "src/llama-impl.cpp", LOG_CALL, code, "Trace the log callback")
    address = checkout.git("remote", "get-url", "origin").strip()
    (user_home / ".gitconfig").write_text(f'[url "{mirror.path}"]\ninsteadOf = {address}\n')


@pytest.mark.parametrize(
    "option", [" --quick", pytest.param("", marks=pytest.mark.slow)], ids=["quick", "whole"]
)
def test_the_readme(terminal, launch_script, option):
    (try_command,) = read_commands(README)[2:]
    terminal.follow([replace(try_command, text=try_command.text + option)])


@pytest.mark.slow
def test_speed_up_my_server(terminal, launch_script, tmp_path, monkeypatch):
    (tmp_path / "no-units").mkdir()
    with usermanager.manager(tmp_path / "no-units", monkeypatch):
        terminal.env["XDG_RUNTIME_DIR"] = os.environ["XDG_RUNTIME_DIR"]
        terminal.env.pop("DBUS_SESSION_BUS_ADDRESS", None)
        terminal.follow(read_commands(WALKTHROUGHS / "speed-up-my-server.md"))


@pytest.mark.slow
def test_check_my_patch(terminal, checkout):
    terminal.follow(read_commands(WALKTHROUGHS / "check-my-patch.md"))


@pytest.mark.slow
def test_keep_my_fork(terminal, moved_upstream):
    terminal.follow(read_commands(WALKTHROUGHS / "keep-my-fork.md"))
