"""Files that commands write among the user's own."""

import resource
import subprocess
from pathlib import Path

import pytest
from support import BUILDTOOL

from buildtool.formats import report_pages


def backed_up(home):
    return sorted(path.read_text() for path in home.glob("backups/*/*"))


@pytest.mark.compile
@pytest.mark.parametrize("room", [0, 4096])
def test_init_that_runs_out_of_room_leaves_no_file_and_can_run_again(cli, room):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    command = [*BUILDTOOL, "init", "mine", "--arch", "86", "--workflow"]
    failed = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert failed.returncode == 2, failed.stderr
    assert [path for path in Path("mine").rglob("*") if path.is_file()] == []
    cli(*command[len(BUILDTOOL) :]).exits(0)


def test_a_report_backs_up_any_file_but_its_own_last_version(fresh_home):
    report = Path("notes.md")
    report.write_text("my notes")
    report_pages.write_report(report, "first report")
    report_pages.write_report(report, "second report")
    report.write_text("second report, with my remarks")
    report_pages.write_report(report, "third report")
    assert backed_up(fresh_home) == ["my notes", "second report, with my remarks"]
    assert report.read_text() == "third report"


def test_a_lock_backs_up_another_programs_file_of_its_name(cli, recipe, fresh_home):
    Path("pixi.lock").write_text("version: 6\n")
    cli("lock", recipe("pixi"), "--update").exits(0)
    assert backed_up(fresh_home) == ["version: 6\n"]


def test_a_report_is_written_through_a_link():
    Path("latest.md").symlink_to("real.md")
    report_pages.write_report(Path("latest.md"), "report")
    assert (Path("latest.md").is_symlink(), Path("real.md").read_text()) == (True, "report")
