"""A real fork, ik_llama.cpp, which takes a full build of its own."""

import oddfiles
import pytest
from support import Series, run, write_recipe

pytestmark = pytest.mark.slow

FIX = "0001-common-add-the-script-that-writes-build-info.patch"
ALLOCATE = "    if (ggml_gallocr_needs_realloc(galloc, graph)) {"
COMPUTED = "        if (state->ith == 0 && cplan->abort_callback &&"
ACCEPT = "    if (ctx_sampling->prev.size() > 0) {"
FLIP = 'if (!strcmp(node->name, "result_output")) ((uint32_t *) node->data)[1] ^= 1;'
ARGS = "-t 1 -c 1024 -ub 64"
DRAFTING = "--draft-max 4 --draft-p-min 0 --draft-params '-t 1'"
PROFILES = {
    # Its flash attention for the CPU aborts on a second slot.
    "draft": {"target": "dense", "draft": "draft", "args": f"{ARGS} -np 2 -fa off {DRAFTING}"},
    "hybrid": {"target": "hybrid", "args": f"{ARGS} -fa on -ctk q4_0 -ctv q4_0"},
}


@pytest.fixture
def patches(cli, home, tmp_path):
    tree = cli("patch", "check", "ik").exits(0)["tree"]
    series = Series(
        tmp_path / "patches", lambda name: run("git", "-C", home / "git", "show", f"{tree}:{name}")
    )
    series.insert("harmless", "ggml/src/ggml-alloc.c", ALLOCATE, "GGML_ASSERT(graph->n_nodes >= 0);")
    return series


@pytest.fixture
def recipe(patches, tmp_path):
    hybrid = oddfiles.model("hybrid").without("blk.2.")  # its loader knows no MTP block in this architecture
    hybrid.set(arch__block_count=2, arch__nextn_predict_layers=None).write(tmp_path / "hybrid.gguf")
    models = {"dense": {"fixture": "dense"}, "draft": {"fixture": "draft"}, "hybrid": {"path": "hybrid.gguf"}}
    keys = {
        "patches": ["ik", patches.folder],
        "build": {"arch": "cpu"},
        "models": models,
        "profiles": PROFILES,
    }
    return write_recipe(tmp_path / "fork.yaml", extends="ik", verify={"tokens": 16, "depth": 300}, **keys)


def test_the_shipped_recipe_passes_its_smoke_test(cli):
    plain, drafting = cli("smoke", "ik", "--arch", "cpu").exits(0)["results"]
    assert plain["tokens"] == drafting["tokens"] == 64
    assert drafting["drafted"] > drafting["accepted"] > 0


def test_a_harmless_patch_is_identical(cli, recipe):
    answer = cli("verify", recipe).exits(0)
    assert (answer["verdict"], answer["fixes"]) == ("identical", [FIX])
    assert answer["results"][0]["draft_rows_compared"] > 0
    assert answer["reach"][0]["lines"] == {"changed": 1, "run": 1}
    shown = {case["name"] for case in answer["cases"] if case["verdict"] == "identical"}
    assert {"sampling", "grammar", "second turn", "slots", "drafts", "widths", "depth"} <= shown


def test_the_host_checks_that_it_cannot_serve_are_named(cli, recipe, patches):
    patches.insert("host", "common/sampling.cpp", ACCEPT, "GGML_ASSERT(id >= 0);")
    answer = cli("verify", recipe).exits(0)
    for name in ("host-api", "host-browser", "host-mtp", "host-ngram", "host-draft", "host-dflash"):
        assert f"Profile {name} is not run, since the reference has no -" in answer.said


def test_one_bit_differs_and_is_blamed(cli, recipe, patches):
    planted = patches.insert("bit", "ggml/src/ggml.c", COMPUTED, FLIP)
    answer = cli("verify", recipe, "--quick", "--profile", "draft").exits(7)
    (result,) = answer["results"]
    assert (answer["culprit"], result["class"]) == (planted, "logits only")
    assert (result["first_row"]["logits_differing"], result["first_row"]["max_ulps"]) == (1, 1)
    assert result["first_tensor"]["tensor"]["name"] == "result_output"


def test_it_is_benchmarked_with_its_drafts(cli, recipe):
    words = ("--profile", "draft", "--rounds", "1", "--tokens", "32", "--against", "no-draft", "--no-verify")
    (group,) = cli("bench", recipe, *words).exits(0)["groups"]
    assert all(row["decode_tps"]["median"] > 0 for row in group["rows"])
    assert 0 < min(row["acceptance"]["median"] for row in group["rows"] if row["acceptance"]) < 1
