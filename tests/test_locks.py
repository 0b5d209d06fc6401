"""What a run says while it waits for a lock."""

from contextlib import ExitStack

import pytest

from buildtool.state import locks


@pytest.mark.parametrize(
    ("holder", "expected_notes"),
    [("this run", []), ("another run", ["Waiting for another run that is using the model."])],
)
def test_only_a_wait_for_another_run_is_announced(holder, expected_notes, tmp_path, monkeypatch):
    lock_file = tmp_path / "model.lock"
    notes = []
    monkeypatch.setattr(locks.events, "note", notes.append)
    monkeypatch.setattr(locks, "_SILENT_WAIT_SECONDS", 0)
    with ExitStack() as held:
        if holder == "this run":
            held.enter_context(locks.exclusive_lock(lock_file, "the model"))
        else:
            # An flock on a descriptor of its own is all that this run can see of another.
            assert held.enter_context(locks.try_exclusive_lock(lock_file))
        monkeypatch.setattr(locks.time, "sleep", lambda seconds: held.close())
        with locks.exclusive_lock(lock_file, "the model"):
            assert notes == expected_notes
