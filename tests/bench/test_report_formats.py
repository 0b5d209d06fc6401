"""Benchmark results of earlier and of later formats."""

import json

import pytest
from support import CHECKOUT

from buildtool.bench import benchmark_store
from buildtool.errors import UsageError


@pytest.mark.parametrize(
    ("number", "pair_kind", "error_id"),
    [
        (1, "reference", None),
        (1, "profile", None),
        (2, "profile", None),
        (2, "unheard-of", "not-a-benchmark"),
        (3, "unheard-of", "unsupported-format"),
    ],
)
def test_each_format_up_to_the_present_one_is_read(tmp_path, number, pair_kind, error_id):
    document = json.loads((CHECKOUT / "tests/interface/released/99c145e/bench.json").read_text())
    document["format"] = number
    document["groups"][0]["pairs"][0]["kind"] = pair_kind
    path = tmp_path / "bench.json"
    path.write_text(json.dumps(document))
    if error_id is None:
        assert benchmark_store.read_report(path).to_json() == document
    else:
        with pytest.raises(UsageError) as refusal:
            benchmark_store.read_report(path)
        assert refusal.value.id == error_id
