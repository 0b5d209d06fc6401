"""What only a card can show. These need a full CUDA build, so they run only with BUILDTOOL_E2E_GPU set."""

import os
import shutil
from pathlib import Path

import pytest
from support import write_recipe

from buildtool.models import fixtures

pytestmark = pytest.mark.skipif(
    not os.environ.get("BUILDTOOL_E2E_GPU"), reason="needs a GPU; set BUILDTOOL_E2E_GPU"
)

FLAGS = "-fa on -ngl 99"
NO_GPU_LOOKUP = ("TQ1_0", "TQ2_0", "NVFP4")
# A draft that is never right. The server shortens it near the end, so each request has every width from 2 to 9.
DRAFTING = "--spec-type draft-simple --spec-draft-n-max 8 --spec-draft-p-min 0 -ngld 99"
TARGETS = [f"{kind}-{quant}" for kind in ("dense", "moe") for quant in ("q4_k_m", "q2_0")]
PROFILES = {
    f"{target}.{kv}.{'draft' if draft else 'alone'}": {
        "target": target,
        "draft": draft,
        "args": f"{FLAGS} -c 10240 -ctk {kv} -ctv {kv} {DRAFTING if draft else ''}",
    }
    for target in TARGETS
    for kv in ("f16", "q8_0")
    for draft in (None, "draft+seed=1")
}


@pytest.fixture
def cut_recipe(tmp_path):
    return write_recipe(
        tmp_path / "cut.yaml",
        extends="upstream",
        build={"arch": "native", "kernels": "models"},
        models={name: {"fixture": name} for name in TARGETS} | {"stranger": {"fixture": "draft+seed=1"}},
        profiles={name: keys | {"draft": keys["draft"] and "stranger"} for name, keys in PROFILES.items()},
        verify={"reference": {"recipe": "upstream"}, "tokens": 12, "long_prompt": 8500},
    )


def test_the_default_recipe_with_a_draft_and_graphs(cli):
    answer = cli("verify").exits(0)
    assert answer["verdict"] == "identical"
    assert all(result["graph_replays"] > 0 for result in answer["results"])
    assert answer["results"][-1]["drafted"] > 0


def test_smoke_fails_with_the_gpu_hidden(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "No GPU used" in cli("smoke", "--profile", "fixture").exits(6).error


@pytest.mark.parametrize("embedding", fixtures.EMBEDDINGS)
def test_input_offload_for_each_embedding_type(cli, tmp_path, embedding):
    profile = {"target": "m", "args": f"{FLAGS} -c 1024 -ub 64"}
    keys = {"extends": "fastfork", "models": {"m": {"fixture": f"draft+embedding={embedding}"}}}
    off = cli("smoke", write_recipe(tmp_path / "off.yaml", profiles={"p": profile}, **keys)).exits(0)
    profile |= {"env": {"LLAMA_INPUT_OFFLOAD": "1"}, "expect": {"log": "input layer offloaded to CUDA0"}}
    on = cli(
        "verify",
        write_recipe(
            tmp_path / "on.yaml", profiles={"p": profile}, verify={"variants": [], "tokens": 8}, **keys
        ),
    )
    assert on.exits(0)["verdict"] == "identical"
    moved = on["smoke"][0]["gpu_model_mib"] > off["results"][0]["gpu_model_mib"]
    assert moved == (embedding not in NO_GPU_LOOKUP)


@pytest.mark.parametrize("profile", PROFILES)
def test_a_cut_build_is_identical_to_the_whole_one(cli, cut_recipe, profile):
    (result,) = cli("verify", cut_recipe, "--profile", profile).exits(0)["results"]
    assert (result["verdict"], result["kernels"]) == (
        "identical",
        {"candidate": "models", "reference": "all"},
    )
    assert result["batch_widths"] == (list(range(1, 10)) if PROFILES[profile]["draft"] else [1])
    assert result["long_prompt"] > 8192


def test_a_model_outside_the_cut_is_refused(cli, cut_recipe, tmp_path):
    words = ("--target", "fixture:dense-q4_0", "--", *FLAGS.split())
    assert "It lacks: Q4_0 matrices" in cli("smoke", cut_recipe, *words).exits(6).error
    # Without the list of kernels, as when the server is started by hand, the binary itself stops.
    copy = Path(
        shutil.copytree(cli("build", cut_recipe)["builds"][0]["bin_dir"], tmp_path / "bin", symlinks=True)
    )
    (copy / "kernels.json").unlink()
    error = cli("smoke", "--binary", copy / "llama-server", *words).exits(6).error
    assert "this build leaves out the CUDA kernel" in error
    assert "Q4_0" in error
