"""A command that a message suggests works as it is printed."""

import ast
import os
import re
import shlex
import subprocess
from pathlib import Path

import click
import pytest
from support import BUILDTOOL, CHECKOUT, Repo, diff, write_recipe

from buildtool.cli import hints, main
from buildtool.system import diagnosis

LINES = "".join(f"line {number}\n" for number in range(9))


def list_messages():
    """Every string of the product but docstrings, with X for each value that an f-string fills in."""
    for path in sorted((CHECKOUT / "buildtool").rglob("*.py")):
        skipped = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Expr):
                skipped.add(node.value)
            elif isinstance(node, ast.JoinedStr):
                skipped.update(node.values)
                yield "".join(part.value if isinstance(part, ast.Constant) else "1" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
                yield node.value
    yield from (error.fix for error in diagnosis.load_known_errors())


def test_every_suggested_command_parses():
    refused = {}
    count = 0
    for message in set(list_messages()) - {hints.SUGGESTED_COMMAND.pattern}:
        for suggestion in hints.SUGGESTED_COMMAND.finditer(message):
            count += 1
            parsed = hints.parse_command(main._root, shlex.split(suggestion[1]))
            # A message may also name an option only to say where a file comes from.
            is_only_named = re.search(r"from $|file of $", message[: suggestion.start()])
            try:
                parser = parsed.command.make_parser(click.Context(parsed.command))
                values, extra_words, _ = parser.parse_args(parsed.arguments + ["X"] * bool(is_only_named))
                assert parsed.path and not isinstance(parsed.command, click.Group)
                assert is_only_named or not extra_words
                for parameter in parsed.command.params:
                    value = values.get(parameter.name)
                    is_given = bool(value) and isinstance(value, str | list | tuple)
                    assert is_given or is_only_named or not parameter.required, f"{parameter.name} is missing"
                    # The value 1 stands for whatever the message fills in.
                    if isinstance(parameter.type, click.Choice) and isinstance(value, str):
                        assert value in (*parameter.type.choices, "1")
            except (click.UsageError, AssertionError) as error:
                refused[suggestion[0]] = str(error)
    assert count > 30
    assert refused == {}


def type_suggestion(cli, message, words):
    (suggestion,) = (line for line in hints.SUGGESTED_COMMAND.findall(message) if words in line)
    return cli(*shlex.split(suggestion))


@pytest.fixture
def conflict(tmp_path):
    """A recipe in another folder, and a later commit that its patch conflicts with."""
    repo = Repo(tmp_path / "upstream")
    first = repo.commit({"a.txt": LINES})
    later = repo.commit({"a.txt": LINES.replace("line 4", "theirs")})
    write_recipe(Path("my fork/fast.yaml"), source={"repo": repo.path, "commit": first}, patches=["p.patch"])
    Path("my fork/p.patch").write_text(diff("a.txt", LINES, LINES.replace("line 4", "mine")))
    return later


@pytest.mark.compile
def test_a_rebase_goes_on_as_the_hint_says(cli, conflict, monkeypatch):
    stopped = cli("patch", "rebase", "my fork/fast.yaml", "--dir", "work", "--onto", conflict).exits(4)
    monkeypatch.chdir("work")
    Path("a.txt").write_text(LINES.replace("line 4", "both"))
    Repo.at(Path.cwd()).git("add", "a.txt")
    assert type_suggestion(cli, stopped.error, "--continue").exits(0)["commit"] == conflict


def test_a_lock_is_written_for_the_recipe_that_was_named(cli, conflict):
    refusal = cli("patch", "check", "--locked", "my fork/fast.yaml").exits(2)
    type_suggestion(cli, refusal.error, "lock").exits(0)
    cli("patch", "check", "--locked", "my fork/fast.yaml").exits(0)


@pytest.mark.parametrize(
    ("typed", "suggested", "completed"),
    [
        ("bench mine --arch 86 --rounds 2", "smoke", "smoke mine --arch 86"),
        ("deploy --prefix opt", "install", "install --prefix opt"),
        ("verify mine", "lock --update other", "lock --update other"),
        ("verify mine", "gc", "gc"),
        ("patch import mine a.diff", "patch edit", "patch edit mine"),
        ("plan mine", "patch import PATCH", "patch import mine PATCH"),
        ("try start.sh --dir fast --arch 86", "smoke", "smoke ./fast/recipe.yaml --arch 86"),
        ("frobnicate --x", "doctor", "doctor"),
    ],
)
def test_what_is_carried_into_a_suggestion(typed, suggested, completed):
    message = hints.complete_commands(f"Run `buildtool {suggested}`.", main._root, typed.split(), "buildtool")
    assert message == f"Run `buildtool {completed}`."


@pytest.mark.compile
def test_the_program_is_named_so_that_it_starts(tmp_path):
    env = {**os.environ, "PATH": os.defpath}
    listing = subprocess.run(
        [*BUILDTOOL, "init", "a b", "--arch", "cpu"], env=env, capture_output=True, text=True
    )
    (suggestion,) = re.findall("`(.*)`", listing.stdout)
    assert shlex.split(suggestion) == [*BUILDTOOL, "verify", "a b/recipe.yaml"]
