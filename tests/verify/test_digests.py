"""Rows are kept as digests, and the reference's are stored."""

import hashlib
import struct
from contextlib import contextmanager

import pytest
from support import MINI, run

from buildtool.server import tap
from buildtool.server.layout import BatchLayout
from buildtool.state import store

pytestmark = pytest.mark.compile

FLIP = "((uint32_t *)row)[1] ^= 1;"
RUNS_REFERENCE = "Run the reference"

DRIVER = """
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    int32_t size = atoi(argv[1]), token = 5, position = 0, zero = 0, *sequence = &zero;
    struct llama_context *context = llama_new_context(0, size);
    llama_decode(context, (struct llama_batch){1, &token, 0, &position, 0, &sequence, &(int8_t){1}});
    float *row = llama_get_logits_ith(context, 0);
    fwrite(row, sizeof *row, size, fopen("row", "wb"));
}
"""


@pytest.fixture
def one(recipe):
    """Writes a recipe with one profile. Its vocabulary, and so its stored reference, is the test's own."""

    def write(vocabulary, args="", **keys):
        profiles = {"one": {"target": "m", "args": f"--vocab {vocabulary} {args}"}}
        keys["verify"] = {"quick": False, **keys.get("verify", {})}
        return recipe(models={"m": {"fixture": "draft"}}, profiles=profiles, **keys)

    return write


def test_the_digest_is_blake2b_of_the_row(tmp_path):
    (tmp_path / "driver.c").write_text(DRIVER)
    run("gcc", "-shared", "-fPIC", f"-I{MINI}/src", MINI / "src/llama.c", "-o", tmp_path / "libllama.so")
    run("gcc", f"-I{MINI}/src", "driver.c", tmp_path / "libllama.so", "-o", "driver")
    for size in (5, 31, 32, 33, 64, 248320):  # a block of the hash is 32 floats
        capture = tap.TapCapture(tmp_path / "capture")
        variables = [f"{name}={value}" for name, value in capture.prepare().items()]
        capture.path.touch()
        run(
            "env",
            f"LD_PRELOAD={tap.compile_tap(BatchLayout(0, 8, 40, 48, 24, 24))}",
            *variables,
            "./driver",
            str(size),
        )
        (row,) = capture.read_rows((0, capture.size()))
        floats = (tmp_path / "row").read_bytes()
        values = struct.unpack(f"{size}f", floats)
        assert row.digest == hashlib.blake2b(floats, digest_size=16).hexdigest()
        assert (row.best, row.margin) == (values.index(max(values)), pytest.approx(0.05, abs=1e-5))
        assert capture.read_floats(row) == floats


def test_wide_rows_take_little_disk_and_a_late_difference_is_still_explained(cli, one, patches, monkeypatch):
    patches.after_each_row("late", "if (pos == 420) row[best + 1] += 0.06f;")
    sizes, scratch = [], store.scratch_folder

    def measured(name):
        with scratch(name) as folder:
            yield folder
            sizes.append(sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()))

    monkeypatch.setattr(store, "scratch_folder", contextmanager(measured))
    answer = cli("verify", one(248320, "-ub 128"), "--quick", "--require", "near-tie", "--no-blame").exits(0)
    (result,) = answer["results"]
    assert result["class"] == "near-tie flip"
    assert (result["first_row"]["position"], result["first_row"]["logits_differing"]) == (420, 1)
    assert result["first_row"]["max_abs"] == pytest.approx(0.06, abs=1e-5)
    assert result["rows_compared"] > 140
    assert max(sizes) < 40 * 2**20  # the floats of one run alone are 150 MiB


def test_the_next_version_of_a_patch_runs_one_side_only(cli, one, patches):
    patches.harmless("first")
    first = cli("verify", one(101)).exits(0)
    patches.harmless("second")
    second = cli("verify", one(101)).exits(0)
    assert RUNS_REFERENCE in first.said
    assert RUNS_REFERENCE not in second.said
    assert second["cases"] == first["cases"]
    for other in ({"args": "-ub 64"}, {"verify": {"tokens": 9}}, {"verify": {"depth": 700}}):
        assert RUNS_REFERENCE in cli("verify", one(101, **other)).exits(0).said


def test_a_difference_from_a_stored_reference_is_confirmed_and_explained(cli, one, patches):
    patches.harmless()
    cli("verify", one(102)).exits(0)
    planted = patches.after_each_row("bit", f"if (pos > 1800) {FLIP}")
    answer = cli("verify", one(102)).exits(7)
    assert (answer["results"][0]["first_row"]["max_ulps"], answer["culprit"]) == (1, planted)
    assert RUNS_REFERENCE in answer.said


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [(FLIP, 0, "no longer gives"), ("row[1] += getpid() % 4096 / 8192.0f;", 8, "disagrees with itself")],
)
def test_a_reference_that_has_changed_blames_no_patch(
    cli, one, recipe, patches, tmp_path, change, code, words
):
    patches.after_each_row("machine", f'if (!access("{tmp_path}/changed", 0))\n{change}')
    reference = recipe("reference", patches=sorted(patches.folder.iterdir()))
    patches.harmless()
    path = one(103, verify={"reference": {"recipe": reference}})
    cli("verify", path).exits(0)
    (tmp_path / "changed").touch()
    answer = cli("verify", path).exits(code)
    assert words in answer.said
    assert answer["culprit"] is None


def test_a_stored_reference_does_not_hide_a_race(cli, one, patches, tmp_path):
    # Each start leaves a mark. The sixth is the candidate's second run of the second check.
    count = f'FILE *m = fopen("{tmp_path}/marks", "a"); fputc(0, m); if (ftell(m) == 6)\nputenv("BAD=1"); fclose(m);'
    patches.insert("count", "server/main.c", "/* before loading */", count)
    patches.after_each_row("race", f'if (getenv("BAD"))\n{FLIP}')
    cli("verify", one(104), "--quick").exits(0)
    answer = cli("verify", one(104), "--quick", "--no-blame").exits(7)
    assert "stored run of the reference" in answer.said
    assert answer["results"][0]["steady"] is False


def test_a_damaged_stored_reference_is_run_again_and_gc_takes_it(cli, one, patches, fresh_home):
    patches.harmless()
    cli("verify", one(105), "--quick").exits(0)
    (stored,) = fresh_home.glob("references/*")
    stored.write_bytes(stored.read_bytes()[:-100])
    assert RUNS_REFERENCE in cli("verify", one(105), "--quick").exits(0).said
    cli("gc", "--max-size", "0").exits(0)
    assert not stored.exists()
