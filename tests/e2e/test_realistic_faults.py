"""The realistic faults of benchmarks/planted_faults.py, against the default pin."""

import importlib
import sys

import pytest
from support import CHECKOUT, run

from buildtool.recipe import loading
from buildtool.targets.project import Project


def test_every_fault_and_twin_applies_to_the_pin_and_none_overlap(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks")
    catalog = importlib.import_module("fault_catalog")
    write_recipe = importlib.import_module("fault_verification").write_recipe
    faults = catalog.read_faults()
    pin = Project(loading.load_recipe("upstream"))
    sources = pin.git.read_files(pin.series.tree, sorted({fault.file for fault in faults}))

    def patched_tree(name, ordered_faults, version):
        patches = catalog.make_series(ordered_faults, version, sources)
        assert len(patches) == len(faults)
        return Project(loading.load_recipe(write_recipe(tmp_path / name, patches))).series.tree

    twins_tree = patched_tree("twins", faults, catalog.twin_text)
    assert twins_tree == patched_tree("reversed", faults[::-1], catalog.twin_text)
    assert len({pin.series.tree, twins_tree, patched_tree("faults", faults, catalog.faulty_text)}) == 3
    for fault in faults:
        twin = catalog.make_series([fault], catalog.twin_text, sources)
        assert twin != catalog.make_series([fault], catalog.faulty_text, sources)


@pytest.mark.slow
def test_a_fault_is_shown_to_be_real_and_a_second_run_starts_no_server(tmp_path):
    flags = ("--work", "work", "--realistic", "--no-verify", "--only", "second-thought")
    command = (sys.executable, CHECKOUT / "benchmarks/planted_faults.py", *flags)
    assert "1 of 1 faults are shown to be real." in run(*command)
    logs = list(tmp_path.glob("work/demonstrations/*/*.log"))
    assert len(logs) == 3
    for log in logs:
        log.unlink()
    assert "1 of 1 faults are shown to be real." in run(*command)
    assert not any(log.exists() for log in logs)
