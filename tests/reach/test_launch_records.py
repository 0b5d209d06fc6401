"""Reading the files that the kernel tracer writes, or fails to write."""

import pytest

from buildtool.coverage import launches
from buildtool.errors import MachineError


def test_only_listed_kernels_count_as_launched(tmp_path):
    listing = tmp_path / "kernels"
    assert launches.read_launched_kernels(listing) == frozenset()
    listing.write_text("_Z4normv\n_Z6matvecv\n")
    assert launches.read_launched_kernels(listing) == {"_Z4normv", "_Z6matvecv"}


def test_a_recording_of_copies_alone_is_refused(tmp_path):
    (tmp_path / "recording").touch()
    with pytest.raises(MachineError) as raised, launches.KernelTimer(tmp_path).record():
        (tmp_path / "launches").write_text("1000 2000 0 copy to the card\n")
    assert raised.value.id == "no-kernel-timed"


def test_a_tracer_that_never_starts_recording_is_given_up(tmp_path, clock):
    with pytest.raises(MachineError) as raised, launches.KernelTimer(tmp_path).record():
        pytest.fail("The block ran without a recording.")
    assert raised.value.id == "cupti-timing-failed"
    assert not (tmp_path / "record").exists()
