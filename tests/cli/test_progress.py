"""What a run prints while it works, and how little it prints when it passes."""

import json
import time

import pytest

from buildtool.cli.output import Output
from buildtool.cli.progress import LogDisplay, format_duration
from buildtool.events import StageForecast

CURSOR_UP = "\x1b[1A"


@pytest.fixture
def lines():
    return []


@pytest.fixture
def display(lines, clock, monkeypatch):
    """A log that reports only when the test asks it to."""
    monkeypatch.setattr("buildtool.cli.progress._SECONDS_BETWEEN_LOOKS", None)
    return LogDisplay(lines.append, verbose=False)


def pass_time(display, seconds):
    time.sleep(seconds)
    display.report_if_due()


def test_only_a_step_that_takes_a_while_gets_a_line(display, lines):
    with display.show_step("Brief"):
        pass_time(display, 1)
    with display.show_step("Long"), display.show_step("Inner") as advance:
        pass_time(display, 10)
        pass_time(display, 20)
        assert lines == ["Long"]
        time.sleep(50)
        advance(1, 4)
        display.report_if_due()
    assert lines == ["Long", "  Inner: 25% done, 80 s so far, about 4 min left"]


def test_the_time_left_counts_down_during_a_long_piece_of_work(display, lines):
    with display.show_step("Compare") as advance:
        pass_time(display, 60)
        advance(1, 5)
        for _ in range(3):
            pass_time(display, 100)
            advance(1, 5)
    assert lines[1:] == [
        "  20% done, 3 min so far, about 2 min left",
        "  20% done, 4 min so far, about 40 s left",
        "  20% done, 6 min so far",
    ]


def test_work_that_was_done_at_once_tells_no_time_left(display, lines):
    with display.show_step("Compare") as advance:
        advance(1, 2)
        pass_time(display, 10)
        pass_time(display, 60)
    pass_time(display, 60)
    assert lines == ["Compare", "  50% done, 70 s so far"]


def test_a_stage_tells_the_time_left_of_the_whole_job(display, lines):
    with display.show_step("Build", StageForecast(seconds=600, seconds_after=300)):
        time.sleep(110)
        with display.show_step("Restore") as advance:
            time.sleep(10)
            advance(1, 2)
            display.report_if_due()
        with display.show_step("Compile") as advance:
            time.sleep(70)
            advance(1, 2)
            display.report_if_due()
        pass_time(display, 530)
    assert lines == [
        "Build (about 15 min left in all)",
        "  Restore: 50% done, 2 min so far, about 13 min left in all",
        "  Compile: 50% done, 3 min so far, about 6 min left in all",
        "  12 min so far, longer than estimated",
    ]


def test_verbose_names_every_step(lines):
    display = LogDisplay(lines.append, verbose=True)
    with display.show_step("Outer"), display.show_step("Inner"):
        pass
    assert lines == ["Outer", "Inner"]


def test_durations_have_units():
    assert list(map(format_duration, (0.2, 99, 100, 3599, 3900))) == [
        "1 s",
        "99 s",
        "2 min",
        "1 h 0 min",
        "1 h 5 min",
    ]


@pytest.mark.compile
def test_a_pass_is_short_and_a_failure_has_its_detail(cli, recipe, patches):
    patch_name = patches.harmless()
    verbose = cli("verify", recipe()).exits(0)
    quiet = cli("verify", recipe(), quiet=True).exits(0)
    assert quiet.said.splitlines()[-1] == verbose.said.splitlines()[-1]
    assert quiet.said.splitlines()[-1].startswith("identical: ")
    assert len(quiet.said.splitlines()) <= 5
    assert (
        patch_name in verbose.said and patch_name not in quiet.said and patch_name in json.dumps(quiet.data)
    )

    faulty_name = patches.after_each_row("flip", "((uint32_t *)row)[1] ^= 1;")
    failure = cli("verify", recipe(), quiet=True).exits(7)
    assert faulty_name in failure.said and "differing" in failure.said
    assert any(line.startswith("differs:") for line in failure.said.splitlines())


def test_a_terminal_erases_no_note_that_is_printed_during_a_step(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    output = Output(as_json=False)
    with output.step("Compile"):
        output.note("A note.")
    before_note, _, after_note = capsys.readouterr().err.partition("A note.\n")
    before_next_drawing, next_drawing, _ = after_note.partition("Compile")
    assert "Compile" in before_note and next_drawing
    assert CURSOR_UP not in before_next_drawing
