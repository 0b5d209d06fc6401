"""`--help` groups the commands by job, cuts nothing short, and has examples that parse."""

import re
import shlex

import click
import pytest

from buildtool.cli import help_pages, hints, main


@pytest.fixture
def read_help(capfd):
    def read(*words):
        assert main.run([*words, "--help"]) == 0
        return capfd.readouterr().out

    return read


def list_commands(group, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield (*path, name), command
        if isinstance(command, click.Group):
            yield from list_commands(command, (*path, name))


def test_the_starters_come_first_and_every_summary_is_whole(read_help):
    page = read_help()
    assert re.findall(r"^(\w.*):$", page, re.MULTILINE)[-len(help_pages.COMMANDS_BY_JOB)] == "Start here"
    assert page.partition("Start here:")[2].split()[0] == "try"
    for path, command in list_commands(main._root):
        summary = command.help.partition("\n\n")[0]
        assert "".join(summary.split()) in "".join(read_help(*path[:-1]).split())


def test_every_command_has_an_example_that_parses(read_help):
    paths = [path for path, _ in list_commands(main._root)]
    assert {" ".join(path) for path in paths} == help_pages.EXAMPLES.keys()
    for path in paths:
        examples = re.findall(r"^ +buildtool (.*)$", read_help(*path).partition("Example")[2], re.MULTILINE)
        assert examples
        for example in examples:
            parsed = hints.parse_command(
                main._root, shlex.split(example.partition(" -- ")[0].removesuffix("--verbose"))
            )
            assert tuple(parsed.path[: len(path)]) == path
            with parsed.command.make_context("buildtool", parsed.arguments):
                pass
