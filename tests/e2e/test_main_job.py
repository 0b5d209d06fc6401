import json
import os
import re
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest
from support import CHECKOUT, Repo, free_port, program, run, service, sha256

from buildtool.models import fixtures
from buildtool.server.client import GenerationRequest, ServerClient

CONTEXT = "src/llama-context.cpp"
# The planted fault goes at the end of a decode, and flips the low bit of one logit of one row.
# WHERE picks the row, so that the tests share their builds.
DECODE = "        case LLAMA_PROCESS_TYPE_DECODE: return ctx->decode(*batch);"
FAULT = """        case LLAMA_PROCESS_TYPE_DECODE: {
            const int status = ctx->decode(*batch);
            ctx->synchronize();
            float * first = status == 0 ? ctx->get_logits() : nullptr;
            float * last = first ? ctx->get_logits_ith(-1) : nullptr;
            const std::string where = getenv("WHERE") ? getenv("WHERE") : "draft";
            const llama_pos position = llama_memory_seq_pos_max(ctx->get_memory(), 0);
            if (last && ((where == "position" && position == 410) || (where == "column" && last != first) ||
                         (where == "draft" && llama_model_n_layer(llama_get_model(ctx)) == 4))) {
                uint32_t bits;
                memcpy(&bits, last + 5, sizeof(bits));
                bits ^= 1;
                memcpy(last + 5, &bits, sizeof(bits));
            }
            return status;
        }"""
OLD_PIN = "4df29be4f4c3673f428170fda944a5b19f743bb8"


def harmless(patches, title):
    """A patch whose code runs at every start and changes no bit."""
    code = f'    if (getenv("never {title}")) abort();'
    return patches.insert(title, "src/llama-impl.cpp", "    ggml_log_set(log_callback, user_data);", code)


def plant(patches):
    harmless(patches, "first")
    planted = patches.replace("planted", CONTEXT, DECODE, FAULT)
    harmless(patches, "third")
    return planted


def speculative(target, draft, kind="draft-dflash", **keys):
    args = f"-c 2048 -ub 128 -fa on --spec-type {kind} --spec-draft-n-max 4 --spec-draft-p-min 0"
    models = {"target": {"fixture": target}, "draft": {"fixture": draft}}
    return {"models": models, "profiles": {"p": {"target": "target", "draft": "draft", "args": args, **keys}}}


@pytest.mark.parametrize(
    "plan", [("--quick",), pytest.param((), marks=pytest.mark.slow)], ids=["quick", "full"]
)
def test_the_default_recipe_is_verified_and_published(cli, home, plan):
    verified = cli("verify", "--arch", "cpu", "--locked", *plan).exits(0)
    assert verified["completed"] == verified["planned"]
    own = [result for result in verified["results"] if not result["profile"].startswith("host-")]
    assert (verified["verdict"], len(own)) == ("identical", 18)
    assert [reach["functions"]["run"] > 0 for reach in verified["reach"][:4]] == [True, True, False, False]
    drafted = next(result for result in verified["results"] if result["profile"] == "q2_0-draft")
    assert 0 < drafted["accepted"] < drafted["drafted"] <= drafted["draft_rows_compared"]
    artifact = cli("publish", "--arch", "cpu", *plan).exits(0)["artifacts"][0]
    cli("install", artifact["path"], "--prefix", "opt").exits(0)
    port = free_port()
    cli(
        "deploy", "--prefix", "opt", "--kind", "systemd", "--port", port, "--alias", "one", "--alias", "two"
    ).exits(0)
    unit = Path("deploy/llama-server.service").read_text().replace("\\\n", "")
    command = shlex.split(re.search(r"ExecStart=(.*)", unit)[1])
    # The state folder is hidden from the server behind an empty one.
    with service([program("bwrap"), "--dev-bind", "/", "/", "--tmpfs", home, *command], port):
        client = ServerClient(port, "", 60)
        assert any(client.is_ready() or time.sleep(0.1) for _ in range(600))
        assert len(client.generate(GenerationRequest("served", "Hello", 8)).tokens) == 8
        assert set(client.call("/v1/models")["data"][0]["aliases"]) == {"one", "two"}


def test_a_harmless_series_is_identical(cli, recipe, patches):
    harmless(patches, "first")
    cuda = patches.insert("cuda", "ggml/src/ggml-cuda/scale.cu", '#include "scale.cuh"', "// a remark")
    answer = cli("verify", recipe(), "--quick").exits(0)
    assert (answer["verdict"], answer["no_effect"]) == ("identical", {"cpu": [cuda]})
    assert [reach["functions"] for reach in answer["reach"]] == [
        {"changed": 1, "run": 1},
        {"changed": 0, "run": 0},
    ]
    loaded = answer["results"][0]["loaded"]
    assert loaded["reference"] != loaded["candidate"]


def test_one_low_bit_of_one_logit(cli, recipe, patches):
    planted = plant(patches)
    words = ("--target", "fixture:dense", "--env", "WHERE=position", "--", "-c", "2048", "-ub", "128")
    answer = cli("verify", recipe(), "--quick", *words).exits(7)
    assert (answer["tokens_equal"], answer["culprit"]) == (True, planted)
    result = answer["results"][0]
    assert (result["rows_differing"], result["class"]) == (1, "logits only")
    row = result["first_row"]
    assert (row["request"], row["logits_differing"], row["first_token_id"], row["max_ulps"]) == (
        "long",
        1,
        5,
        1,
    )


@pytest.mark.slow  # CI has one planted fault, above
def test_the_last_verify_column_alone(cli, recipe, patches):
    planted = plant(patches)
    # This draft is never accepted, so the server never even looks at that column.
    path = recipe(**speculative("dense", "dflash2", env={"WHERE": "column"}))
    answer = cli("verify", path, "--quick").exits(7)
    assert (answer["tokens_equal"], answer["culprit"]) == (True, planted)
    result = answer["results"][0]
    assert result["accepted"] < 3
    assert (result["first_row"]["model"], result["first_row"]["column"], result["first_row"]["columns"]) == (
        "target",
        4,
        5,
    )


@pytest.mark.slow  # CI has one planted fault, above
def test_the_draft_alone(cli, recipe, patches):
    planted = plant(patches)
    answer = cli("verify", recipe(), "--quick").exits(7)
    assert (answer["tokens_equal"], answer["culprit"]) == (True, planted)
    plain, drafted = answer["results"]
    assert (plain["verdict"], drafted["first_row"]["model"]) == ("identical", "draft")
    assert drafted["rows_differing"] == drafted["draft_rows_compared"]


@pytest.mark.parametrize(("target", "draft"), [("dense-q2_0", "dflash"), ("moe", "dflash2")])
def test_dflash_drafts_on_the_default_pin(cli, recipe, target, draft):
    expect = {"loader": {"block_size": 8, "mask_token_id": 3, "n_extract": 5}}
    assert (
        cli("smoke", recipe(**speculative(target, draft, expect=expect))).exits(0)["results"][0]["drafted"]
        > 0
    )


def test_flags_that_would_hide_the_logits_are_overridden(cli, recipe):
    keys = speculative("dense", "dflash")
    keys["profiles"]["p"]["args"] += " -bs --spec-draft-backend-sampling -np 2 --api-key secret --log-disable"
    result = cli("verify", recipe(**keys), "--quick", "--variant", "UNUSED=1").exits(0)["results"][1]
    assert result["verdict"] == "identical"
    assert result["rows_compared"] > result["draft_rows_compared"] >= result["drafted"] > 0


def test_a_draft_with_another_vocabulary_fails(cli, recipe):
    answer = cli("smoke", recipe(**speculative("dense", "draft+vocab=4001", "draft-simple"))).exits(6)
    assert "vocabulary size is 4001" in answer.error


def test_a_dflash2_draft_on_a_dflash1_tree_is_refused_before_any_build(cli, recipe):
    answer = cli("smoke", recipe(source={"commit": OLD_PIN}, **speculative("dense", "dflash2"))).exits(6)
    assert "holds 81, and this tree's loader claims 58. The 23 unclaimed" in answer.error
    assert "Compile" not in answer.said


@pytest.mark.parametrize(
    ("flag", "from_the_source", "from_the_server"),
    [
        ("--draft-max 4", "--draft-max: Write --spec-draft-n-max", "Write --spec-draft-n-max"),
        ("-fa", "Write -fa on", "-fa takes a value"),
        ("-ctr f16", "-ctr: Remove it", "flag -ctr"),
        ("--no-mmap", "--load-mode none", "--load-mode none"),
    ],
)
def test_flags_that_the_real_server_refuses(cli, flag, from_the_source, from_the_server):
    words = ("--target", "fixture:dense", "--", *flag.split())
    answer = cli("smoke", "upstream", "--arch", "cpu", *words).exits(6)
    assert from_the_source in answer.error and answer["error"]["log"] is None

    bin_dir = cli("build", "upstream", "--arch", "cpu").exits(0)["builds"][0]["bin_dir"]
    answer = cli("smoke", "--binary", Path(bin_dir, "llama-server"), *words).exits(6)
    assert from_the_server in answer.error
    assert "loaded meta data" not in Path(answer["error"]["log"]).read_text()


def test_options_that_the_real_tree_retired(cli, recipe):
    answer = cli("build", recipe(build={"arch": "cpu", "cmake": {"LLAMA_CUBLAS": "ON"}})).exits(5)
    assert "replaced the option LLAMA_CUBLAS with GGML_CUDA" in answer.error


@pytest.mark.skipif(
    not os.environ.get("BUILDTOOL_E2E_WEIGHTS"), reason="needs torch; set BUILDTOOL_E2E_WEIGHTS"
)
def test_real_weights(cli):
    answer = cli("verify", "smollm2", "--quick", "--arch", "cpu").exits(0)
    assert answer["verdict"] == "identical"
    assert all(result["accepted"] > result["drafted"] / 2 for result in answer["results"])


@pytest.mark.parametrize("embedding", ["Q1_0", "Q2_0", "F8_E4M3", "IQ1_M", "NVFP4"])
def test_embedding_types_that_only_llama_cpp_can_judge(cli, embedding):
    assert embedding in fixtures.EMBEDDINGS
    words = ("--target", f"fixture:draft+embedding={embedding}", "--", "-c", "512")
    assert cli("smoke", "upstream", "--arch", "cpu", *words).exits(0)["results"][0]["tokens"] == 64


@pytest.mark.parametrize("how", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_shipped_recipe(how, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    tracked = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).splitlines()
    copy = Repo(tmp_path / "copy")
    copy.commit({name: (CHECKOUT / name).read_bytes() for name in tracked if (CHECKOUT / name).is_file()})
    pip = (sys.executable, "-m", "pip")
    package = f"git+{copy.path.as_uri()}"
    if how == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy.path)
        package = next(tmp_path.glob("*.whl"))
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(*pip, "--python", tmp_path / "venv/bin/python", "install", "--no-compile", package)
    shutil.rmtree(copy.path)
    script = tmp_path / "venv/bin/buildtool"
    answer = json.loads(run(script, "smoke", "--arch", "cpu", "--locked", "--json"))
    assert answer["passed"]
    # These are the trees that the releases themselves gave for their locks.
    for release, tree in {"51f2d25": "26b262c1e59bbc171b7c", "99c145e": "f1297ca1fd39b594cf95"}.items():
        Path("old.yaml").write_text("extends: fastfork\n")
        shutil.copy(CHECKOUT / f"tests/source/released_locks/{release}-fastfork.lock", "old.lock")
        checked = json.loads(run(script, "patch", "check", "old.yaml", "--locked", "--json"))
        assert checked["tree"].startswith(tree)
    run(script, "init", "project", "--workflow")
    assert json.loads(run(script, "plan", "--json"))["recipe"].startswith(str(tmp_path / "venv"))


@pytest.mark.slow  # a second full build
def test_a_dflash2_draft_on_a_dflash1_tree(cli, recipe):
    path = recipe(source={"commit": OLD_PIN}, **speculative("dense", "dflash2"))
    binary = Path(cli("build", path).exits(0)["builds"][0]["bin_dir"], "llama-server")
    models = ("--target", "fixture:dense", "--draft", "fixture:dflash2")
    answer = cli("smoke", "--binary", binary, *models, "--", "--spec-type", "draft-dflash").exits(6)
    mismatch = answer["results"][0]["tensor_mismatch"]
    assert (
        mismatch == cli("smoke", path).exits(6)["results"][0]["tensor_mismatch"]
    )  # as foretold from the source
    assert (mismatch["tensors_in_file"], mismatch["tensors_claimed"], len(mismatch["unclaimed"])) == (
        81,
        58,
        23,
    )
    assert all(name in answer.error for name in mismatch["unclaimed"])
    assert "27342" in answer.error
    # The same tree decodes through llama_decode, and the tap must see every column there too.
    old = cli(
        "verify", recipe(source={"commit": OLD_PIN}, **speculative("dense", "dflash")), "--quick"
    ).exits(0)["results"][0]
    assert old["rows_compared"] > old["drafted"] > 0


@pytest.mark.skipif(
    not os.environ.get("BUILDTOOL_E2E_REFERENCE"), reason="set BUILDTOOL_E2E_REFERENCE to a llama-server"
)
def test_a_reference_built_elsewhere(cli):
    """The servers' own probabilities, asked for without the tap, say what the verdict has to be."""
    reference = Path(os.environ["BUILDTOOL_E2E_REFERENCE"])
    ours = Path(cli("build", "upstream", "--arch", "cpu").exits(0)["builds"][0]["bin_dir"], "llama-server")
    model = cli("fixture", "dense").exits(0)["path"]

    def probabilities(server):
        client = ServerClient(port := free_port(), "", 60)
        with service([server, "-m", model, "-c", "2048", "--port", str(port)], port):
            assert any(client.is_ready() or time.sleep(0.1) for _ in range(600))
            body = {"prompt": "The ferry left", "n_predict": 32, "temperature": 0, "n_probs": 50}
            steps = client.call("/completion", body)["completion_probabilities"]
        return [[top["logprob"] for top in step["top_logprobs"]] for step in steps]

    expected = "identical" if probabilities(ours) == probabilities(reference) else "differs"
    answer = cli(
        "verify", "upstream", "--arch", "cpu", "--reference", reference, "--target", model, "--", "-c", 2048
    )
    (result,) = answer["results"]
    assert (answer["verdict"], result["steady"]) == (expected, True)
    assert sha256(reference) in result["loaded"]["reference"].values()
    assert sha256(reference) not in result["loaded"]["candidate"].values()


@pytest.mark.parametrize("commit", ["f5e6915c2", "0c1e57098", OLD_PIN])
def test_the_kernel_cut_recognises_each_known_tree(cli, recipe, commit):
    path = recipe(source={"commit": commit}, build={"arch": 86, "kernels": "models"})
    kernels = cli("plan", path).exits(0)["builds"][0]["kernels"]
    left_out = "\n".join(kernels["left_out"])
    for launcher in (
        "mul_mat_q_case",
        "mul_mat_vec_q_switch",
        "mul_mat_f_cuda",
        "mma_f16_case",
        "tile_case",
        "vec_case",
    ):
        assert launcher in left_out
    if commit == "f5e6915c2":
        assert "launch_mul_mat_q: J in" in left_out and "AMD's tiling" in left_out
    assert ("Q3_K" in left_out, "Q4_K" in left_out, kernels["units_saved"] > 40) == (True, False, True)
