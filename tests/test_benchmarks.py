import json
import sys

import pytest
from support import CHECKOUT, program, run

pytestmark = pytest.mark.services


def test_every_row_of_the_build_benchmark_runs(recipe, patches, tmp_path):
    program("redis-server")
    patches.harmless()
    flags = ("--recipe", recipe(), "--arch", "cpu", "--second-arch", "cpu", "--edit", "server/generate.c")
    output = run(sys.executable, CHECKOUT / "benchmarks/build_times.py", "--work", "work", *flags)
    results = json.loads((tmp_path / "work/results.json").read_text())
    assert [results[row]["cache"]["misses"] for row in ("all", "models", "shared")] == [3, 3, 0]
    assert output.count(" s") >= len(results) == 8
    assert results["kernels"]["cut"] == 0
