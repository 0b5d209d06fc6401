"""The entry point: finds the command, and turns every failure into a message and an exit code."""

import errno
import gc
import importlib
import itertools
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import click

from buildtool import __version__, events
from buildtool.cli import help_pages, hints
from buildtool.cli.output import Output
from buildtool.cli.usage_errors import OptionsError
from buildtool.errors import BuildError, BuildtoolError, DamagedStoreError, UsageError
from buildtool.privacy.redaction import redact
from buildtool.state import store

_COMMAND_NAMES = tuple(itertools.chain(*help_pages.COMMANDS_BY_JOB.values()))
# Each command is the `command` of this package's module of the same name, unless Python reserves that name.
_MODULE_NAMES = {"try": "tryout"}
_COMMANDS_WITH_SERVER_FLAGS = ("try", "smoke", "verify", "bench", "tune", "serve", "deploy")


class _LazyCommandGroup(click.Group):
    """Imports a command's module only when that command runs, which keeps the quick commands quick."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_NAMES:
            return None
        module = importlib.import_module(f"buildtool.cli.{_MODULE_NAMES.get(cmd_name, cmd_name)}")
        command: click.Command = module.command
        help_pages.add_examples(command, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        help_pages.write_commands_by_job(self, ctx, formatter)


@click.group(
    cls=_LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=(
        "Every command takes --json (one JSON object on standard output), --verbose (more detail) "
        "and --debug (tracebacks). The --help of each command has its options and an example."
    ),
)
@click.version_option(__version__, prog_name="buildtool")
def _root() -> None:
    """Build patched llama.cpp from a recipe, and prove its logits bit-identical to a reference.

    To see what it gains you, give `try` the script that starts your server.

    RECIPE is a path or a shipped name; by default ./recipe.yaml, or else fastfork.
    """


class _StoppedBySignal(BaseException):
    """A signal arrived. This unwinds like Ctrl-C, so that children are stopped and scratch files removed."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


# A library may turn an exception that passes through it into one of its own, so the signals are also kept here.
_received_signals: list[_StoppedBySignal] = []


def _raise_on_signal(signal_number: int, frame: object) -> NoReturn:
    _received_signals.append(_StoppedBySignal(signal_number))
    raise _received_signals[-1]


@contextmanager
def _raising_on_signals() -> Iterator[None]:
    """Turn the signals that stop a program into `_StoppedBySignal`. Afterwards they end the process at once."""
    # A signal that is ignored, as under nohup, stays ignored.
    signal_numbers = [
        number
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    ]
    for number in signal_numbers:
        signal.signal(number, _raise_on_signal)
    try:
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)


def main() -> NoReturn:
    """Set up the process, run the command of `sys.argv`, and exit with its code."""
    # Imports make many objects and little garbage, so collecting less often speeds up the start.
    gc.set_threshold(100_000)
    # Pydantic would otherwise search every installed package for plugins.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
    try:
        with _raising_on_signals():
            exit_code = run(sys.argv[1:], hints.find_program_name())
    except _StoppedBySignal as stopped:
        # The signal arrived while the command was already ending, so there is nothing more to say.
        exit_code = stopped.exit_code
    # This spares the garbage collections at exit.
    gc.freeze()
    sys.exit(exit_code)


def run(argv: Sequence[str], program: str = "buildtool") -> int:
    """Run a command line, print its result or its failure, and return the exit code.

    `program` is what the commands that messages suggest start with.
    """
    own_words, server_flags = _split_off_server_flags(list(argv))
    arguments = [word for word in own_words if word not in ("--json", "--verbose", "--debug")]
    output = Output(
        as_json="--json" in own_words,
        server_flags=tuple(server_flags),
        verbose="--verbose" in own_words,
        program=program,
        complete_hints=lambda message: hints.complete_commands(message, _root, arguments, program),
    )
    try:
        with events.reporting_to(output):
            return _invoke_with_repair(arguments, output)
    except (Exception, _StoppedBySignal) as error:
        if "--debug" in own_words:
            click.echo(redact(traceback.format_exc()), err=True)
        failure = _as_buildtool_error(_received_signals[0] if _received_signals else error)
        _print_failure(output, failure)
        return failure.exit_code
    finally:
        store.end_command()


def _print_failure(output: Output, failure: BuildtoolError) -> None:
    """Print a failure, as far as anything reads it. Ctrl-C also ends the reader in `buildtool --json ... | jq`."""
    try:
        output.print_failure(failure)
    except BrokenPipeError:
        # Python would otherwise try to write the rest as it exits, and fail with another exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _split_off_server_flags(words: list[str]) -> tuple[list[str], list[str]]:
    """Return buildtool's own words, and the words after `--` if the command passes those to llama-server."""
    command_name = next((word for word in words if not word.startswith("-")), None)
    if "--" in words and command_name in _COMMANDS_WITH_SERVER_FLAGS:
        separator = words.index("--")
        return words[:separator], words[separator + 1 :]
    return words, []


def _invoke_with_repair(arguments: list[str], output: Output) -> int:
    """Run a command. If it finds the git store damaged, repair the store and run the command once more."""

    def invoke() -> int:
        return int(_root.main(arguments, "buildtool", standalone_mode=False, obj=output) or 0)

    try:
        return invoke()
    except DamagedStoreError as error:
        from buildtool.source import repair

        events.note(f"{error.message} The command starts again once it is repaired.")
        repair.repair_git_store()
        return invoke()


def _as_buildtool_error(error: BaseException) -> BuildtoolError:
    """Return any exception as an error with a message, a hint and an exit code."""
    if isinstance(error, BuildtoolError):
        return error
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        click.echo(error.format_message(), err=True)
        return UsageError(
            "No command was given.",
            "Start with `buildtool try SCRIPT`, for the script that starts your server.",
            id="no-command",
        )
    if isinstance(error, click.ClickException):
        context = getattr(error, "ctx", None)
        command_path = context.command_path if context else "buildtool"
        error_id = error.id if isinstance(error, OptionsError) else "invalid-command-line"
        return UsageError(error.format_message(), f"See `{command_path} --help`.", id=error_id)
    if isinstance(error, _StoppedBySignal):
        stopped = BuildtoolError(
            "Stopped by a signal.", "Run the command again to carry on from here.", id="stopped-by-signal"
        )
        stopped.exit_code = error.exit_code
        return stopped
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return BuildError(
            f"The disk is full: {error}",
            "Free some space with `buildtool gc`, or move BUILDTOOL_HOME.",
            id="disk-full",
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENAMETOOLONG):
        return UsageError(
            f"Can't use {error.filename}: {error.strerror}.",
            "Check the path and its permissions.",
            id="path-not-usable",
        )
    return BuildtoolError(
        f"A bug in buildtool: {type(error).__name__}: {error}",
        "Run again with --debug, and report the traceback.",
        id="internal-error",
    )
