import shutil
import tracemalloc
from pathlib import Path

import pytest

pytestmark = pytest.mark.compile

FLIP = "((uint32_t *)row)[1] ^= 1;"


def with_draft(answer):
    return next(result for result in answer["results"] if result["profile"] == "fixture-draft")


def verdicts(answer):
    return [result["verdict"] for result in answer["results"]]


def server(cli, path):
    return Path(cli("build", path).exits(0)["builds"][0]["bin_dir"], "llama-server")


def test_a_harmless_series_is_identical(cli, recipe, patches):
    patches.harmless()
    answer = cli("verify", recipe()).exits(0)
    assert (answer["passed"], answer["verdict"], answer["tokens_equal"]) == (True, "identical", True)
    assert answer["results"][0]["rows_compared"] == 5 * 32
    drafted = with_draft(answer)
    # Each round drafts three tokens and verifies four columns, accepted or not; each request has a prompt row.
    assert drafted["draft_rows_compared"] == drafted["drafted"] > drafted["accepted"] > 0
    assert drafted["rows_compared"] - drafted["draft_rows_compared"] == drafted["drafted"] // 3 * 4 + 5
    assert drafted["long_prompt"] > 3 * 128
    assert drafted["loaded"]["reference"] != drafted["loaded"]["candidate"]
    assert answer["no_effect"] == {"cpu": []}


def test_one_low_bit_is_found_and_blamed(cli, recipe, patches):
    patches.harmless("first")
    planted = patches.after_each_row("bit", FLIP)
    patches.harmless("third")
    answer = cli("verify", recipe()).exits(7)
    assert (answer["verdict"], answer["tokens_equal"], answer["culprit"]) == ("differs", True, planted)
    result = answer["results"][0]
    row = result["first_row"]
    assert result["class"] == "logits only"
    assert (row["step"], row["logits_differing"], row["first_token_id"], row["max_ulps"]) == (0, 1, 1, 1)
    assert row["margin"] == pytest.approx(0.05, abs=1e-5)
    assert planted in answer.error


def test_a_fault_in_the_last_verify_column_alone(cli, recipe, patches):
    planted = patches.after_each_row("last", f"if (column == 3) {FLIP}")
    answer = cli("verify", recipe()).exits(7)
    assert verdicts(answer) == ["identical", "differs"]
    result = with_draft(answer)
    assert (result["first_row"]["column"], result["first_row"]["columns"]) == (3, 4)
    assert result["rows_differing"] == result["drafted"] // 3
    assert answer["culprit"] == planted


def test_a_fault_in_the_draft_alone(cli, recipe, patches):
    patches.after_each_row("draft", f"if (context->is_draft) {FLIP}")
    answer = cli("verify", recipe()).exits(7)
    assert verdicts(answer) == ["identical", "differs"]
    assert with_draft(answer)["first_row"]["model"] == "draft"


def test_other_drafted_tokens_from_the_same_logits(cli, recipe, patches):
    patches.replace("guess", "server/generate.c", "= sample(draft, 0);", "= i == 2 ? 1 : sample(draft, 0);")
    result = with_draft(cli("verify", recipe()).exits(7))
    assert (result["tokens_equal"], result["drafted_equal"]) == (True, False)


def test_a_fault_only_after_a_long_prompt(cli, recipe, patches):
    patches.after_each_row("late", f"if (pos > 300) {FLIP}")
    assert cli("verify", recipe()).exits(7)["results"][0]["first_row"]["request"] == "long"


def test_a_row_that_the_server_changes_after_its_first_look(cli, recipe, patches):
    patches.insert("late", "server/generate.c", "/* before sampling */", FLIP)
    assert cli("verify", recipe()).exits(7)["tokens_equal"]


def test_other_text_from_the_same_tokens(cli, recipe, patches):
    patches.replace("case", "server/main.c", "fputc('a'", "fputc('A'")
    result = cli("verify", recipe(), "--require", "tokens").exits(7)["results"][0]
    assert (result["tokens_equal"], result["text_equal"], result["class"]) == (True, False, "diverged")


@pytest.mark.parametrize(
    ("code", "kind", "codes"),
    [
        (FLIP, "logits only", (7, 0, 0)),
        ("if (state % 16 == 0) row[best + 1] += 0.06f;", "near-tie flip", (7, 7, 0)),
        ("if (state % 16 == 0) row[best + 1] += 3;", "diverged", (7, 7, 7)),
    ],
)
def test_what_each_requirement_lets_pass(cli, recipe, patches, code, kind, codes):
    patches.after_each_row("change", code)
    for require, expected in zip(("bitwise", "tokens", "near-tie"), codes, strict=True):
        answer = cli("verify", recipe(verify={"require": require}), "--profile", "fixture").exits(expected)
        assert (answer["verdict"], answer["passed"]) == ("differs", expected == 0)
        assert answer["results"][0]["class"] == kind


def test_an_unsteady_candidate_differs_under_any_requirement(cli, recipe, patches):
    planted = patches.after_each_row("race", "row[1] += getpid() % 4096 / 8192.0f;")
    answer = cli("verify", recipe(), "--require", "near-tie").exits(7)
    assert (answer["results"][0]["steady"], answer["culprit"]) == (False, planted)
    assert "race" in answer.error


def test_a_race_that_spares_the_first_run(cli, recipe, patches, tmp_path):
    # The smoke test and the first run each leave a mark; only the second run goes wrong.
    marks = tmp_path / "marks"
    count = f'FILE *marks = fopen("{marks}", "a"); fputc(0, marks); long runs = ftell(marks); fclose(marks);'
    patches.insert(
        "count", "server/main.c", "/* before loading */", f'{count} if (runs == 3) putenv("BAD=1");'
    )
    patches.after_each_row("race", f'if (getenv("BAD")) {FLIP}')
    result = cli("verify", recipe(), "--profile", "fixture", "--no-blame").exits(7)["results"][0]
    assert (result["steady"], result["first_row"]["max_ulps"]) == (False, 1)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("row[1] += getpid() % 4096 / 8192.0f;", "the reference disagrees with itself"),
        ("row[1] = NAN;", "NaN"),
        ("memset(row, 0, n_vocab * sizeof *row);", "constant"),
        ("for (int t = 0; t < n_vocab; t++) row[t] = t;", "constant from step to step"),
    ],
)
def test_a_worthless_reference_is_inconclusive(cli, recipe, patches, code, words):
    patches.after_each_row("fault", code)
    reference = recipe("reference", patches=sorted(patches.folder.iterdir()))
    patches.harmless()
    answer = cli("verify", recipe(verify={"reference": {"recipe": reference}, "require": "tokens"})).exits(8)
    assert (answer["verdict"], answer["passed"]) == ("inconclusive", False)
    assert words in answer.error


def test_no_rows_is_inconclusive(cli, recipe, patches):
    patches.harmless()
    answer = cli("verify", recipe(build={"cmake": {"BUILD_SHARED_LIBS": "OFF"}})).exits(8)
    assert (answer["rows_compared"], answer["tokens_equal"]) == (0, True)
    assert "no rows" in answer.error


def test_rows_that_a_backend_sampler_replaced_are_inconclusive(cli, recipe, patches):
    getter = "float *llama_get_sampled_logits_ith(struct llama_context *c, int32_t i) { return c->logits; }"
    patches.insert("sampler", "src/llama.c", "static uint32_t mix(", getter)
    assert "backend sampling" in cli("verify", recipe()).exits(8).error


def test_a_patch_that_makes_nan_differs(cli, recipe, patches):
    planted = patches.after_each_row("nan", "row[1] = NAN;")
    answer = cli("verify", recipe(), "--require", "tokens").exits(7)
    assert answer["culprit"] == planted
    assert answer["results"][0]["first_row"]["max_abs"] is None


def test_the_very_same_build_is_skipped(cli, recipe):
    answer = cli("verify", recipe()).exits(0)
    assert (answer["verdict"], answer["passed"]) == ("skipped", True)
    assert all(result["steady"] for result in answer["results"])


def test_variants_reach_the_candidate_alone(cli, recipe, patches, monkeypatch):
    patches.harmless()
    planted = patches.after_each_row("switch", f'if (getenv("GGML_X") && atoi(getenv("GGML_X"))) {FLIP}')
    monkeypatch.setenv("GGML_X", "1")  # the shell's value must not reach any arm
    path = recipe(verify={"variants": [{"GGML_X": 0}, {"GGML_X": 1}]})
    answer = cli("verify", path, "--profile", "fixture").exits(7)
    assert verdicts(answer) == ["identical", "identical", "differs"]
    assert answer["culprit"] == planted
    assert "Servers don't see GGML_X" in answer.said


def test_blame_takes_the_shortest_prefix_that_builds(cli, recipe, patches):
    patches.after_each_row("broken", "int x = ;")
    first = patches.replace("mended", "src/llama.c", "int x = ;", FLIP)
    patches.replace("undone", "src/llama.c", FLIP, "/* gone */")
    patches.after_each_row("again", FLIP)
    answer = cli("verify", recipe()).exits(7)
    assert answer["culprit"] == first
    assert "0001-broken.patch can't be judged" in answer.said


def test_blame_names_the_patch_that_breaks_what_is_required(cli, recipe, patches):
    low_bit = patches.after_each_row("low-bit", FLIP)
    harmful = patches.after_each_row(
        "harmful", "if (pos > 300 && context->is_draft == 0) row[best + 1] += 3;"
    )
    patches.harmless()
    assert cli("verify", recipe(verify={"require": "tokens"})).exits(7)["culprit"] == harmful
    assert cli("verify", recipe()).exits(7)["culprit"] == low_bit


def test_no_patch_is_blamed_for_another_reference(cli, recipe, patches):
    patches.after_each_row("bit", FLIP)
    other = server(cli, recipe())
    shutil.rmtree(patches.folder)
    patches = type(patches)(patches.folder)
    patches.harmless()
    answer = cli("verify", recipe(), "--reference", other).exits(7)
    assert answer["culprit"] is None
    assert "before any patch" in answer.said
    assert "was not built here" in answer.said  # so no tensor is named, while the drift needs no source
    assert answer["results"][0]["drift"][0]["max_abs"] == 2**-23


def test_patches_without_effect_are_named(cli, recipe, patches):
    cuda = patches.replace("cuda", "cuda/kernel.cu", "*= 2", "*= 3")
    patches.harmless()
    answer = cli("verify", recipe()).exits(0)
    assert answer["no_effect"] == {"cpu": [cuda]}
    assert f"No effect on the build for cpu: {cuda}" in answer.said


def test_a_copy_that_would_load_the_references_libraries(cli, recipe, patches, tmp_path, monkeypatch):
    reference = server(cli, recipe("reference"))
    patches.after_each_row("bit", FLIP)
    candidate = server(cli, recipe())
    words = ("verify", "--binary", candidate, "--reference", reference, "--target", "fixture:dense")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(reference.parent))
    cli(*words).exits(7)
    answer = cli(*words, "--env", f"LD_LIBRARY_PATH={reference.parent}").exits(6)
    assert answer.error_id == "foreign-libraries-loaded"


def test_a_wrapper_script_is_seen_through(cli, recipe, tmp_path):
    binary = server(cli, recipe())
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\n"{binary}" "$@"\n')
    wrapper.chmod(0o755)
    answer = cli("verify", "--binary", wrapper, "--reference", binary, "--target", "fixture:dense").exits(0)
    assert answer["verdict"] == "skipped"


def test_rows_are_compared_without_being_held(cli, recipe, patches):
    patches.harmless()
    profiles = {"wide": {"target": "dense", "args": "--vocab 248320"}}
    path = recipe(models={"dense": {"fixture": "dense"}}, profiles=profiles, verify={"tokens": 16})
    cli("verify", recipe("warm-up")).exits(0)
    tracemalloc.start()
    try:
        rows = cli("verify", path).exits(0)["rows_compared"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows * 248320 * 4 / 8


def test_speculation_that_drafts_nothing_is_inconclusive(cli, recipe, patches):
    patches.harmless()
    answer = cli("verify", recipe(), "--target", "fixture:dense", "--", "--spec-type", "ngram-mod").exits(8)
    assert "no token was drafted" in answer.error


@pytest.mark.parametrize(
    ("declaration", "variants", "status"),
    [
        ("Proof-Log: fast path\nProof-When: FAST=1", [{"FAST": 1}], "ran"),
        ("Proof-Log: fast path\nProof-When: FAST=1", [], "ran"),
        ("Proof-Log: fast path\nProof-When: SLOW=1", [], "not exercised"),
        ("Proof-Log: fast path\nProof-Backend: cuda", [], "not exercised"),
        ("Proof-Log: fast path", [], "missing"),
        ("", [{"env": {"FAST": 1}, "log": "fast path"}], "ran"),
        ("", [{"env": {"FSAT": 1}, "log": "fast path"}], "missing"),
    ],
)
def test_proof_that_a_patch_ran(cli, recipe, patches, declaration, variants, status):
    code = 'if (getenv("FAST"))\nfputs("fast path taken\\n", stderr);'
    path = patches.folder / patches.insert("fast", "server/main.c", "/* before each request */", code)
    path.write_text(f"Go fast\n\n{declaration}\n{path.read_text()}")
    answer = cli("verify", recipe(verify={"variants": variants}), "--profile", "fixture")
    assert [proof["status"] for proof in answer["proofs"]] == [status]
    assert (answer.code, answer["verdict"]) == (
        (8, "inconclusive") if status == "missing" else (0, "identical")
    )
