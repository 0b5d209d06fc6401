import pytest

from buildtool.system import diagnosis


@pytest.mark.parametrize("known", diagnosis.load_known_errors(), ids=lambda known: known.id)
def test_each_entry_is_reached_by_its_example(known):
    found = diagnosis.diagnose(f"some output\n{known.example}\nmore output\n")
    assert found.id == known.id
    assert "\\" not in found.cause + found.fix


def test_an_unknown_failure_shows_the_first_real_error():
    log = (
        "[1/9] Building error.cpp.o\na.c:1: warning: unused\na.c:2:5: error: first\na.c:3:5: error: second\n"
        + "noise\n" * 99
    )
    assert diagnosis.diagnose(log) == diagnosis.Diagnosis("a.c:2:5: error: first", None)


def test_a_crash_beside_a_dflash_draft_is_not_blamed_on_memory_fitting():
    fitting = "0.1 E dflash requires ctx_other to be set (this warning is normal during memory fitting)"
    crash = "0.2 E CUDA error: an illegal memory access was encountered"
    assert diagnosis.diagnose(f"{fitting}\n{crash}\n0.3 E   current device: 0\n").cause == crash


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (
            "-- Trying error: no\nCMake Error at a.txt:1 (message):\n  real",
            "CMake Error at a.txt:1 (message): real",
        ),
        ("a.c:1:1: fatal error: b.h", "a.c:1:1: fatal error: b.h"),
        ("fatal: unable to access 'x'\n-- Done", "fatal: unable to access 'x'"),
        ("Killed by hand", "Killed by hand"),
    ],
)
def test_git_is_not_blamed_for_a_complaint_that_stopped_nothing(rest, cause):
    log = f"fatal: not a git repository (or any of the parent directories): .git\n{rest}\n"
    assert diagnosis.diagnose(log).cause == cause
