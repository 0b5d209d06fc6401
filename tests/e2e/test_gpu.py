"""What only a card can show. These run only with BUILDTOOL_E2E_GPU set.

Set to 1, they compile here. Set to a folder, they take the builds that were published into its subfolders
fastfork, cut and reordered, so that a machine with no card can do the compiling.
"""

import os
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
from support import free_port, write_recipe

from buildtool.models import fixtures
from buildtool.recipe import loading
from buildtool.release.services import health
from buildtool.server.client import ServerFailure
from buildtool.system import gpu
from buildtool.system.process import spawn

GIVEN = os.environ.get("BUILDTOOL_E2E_GPU", "")
pytestmark = pytest.mark.skipif(not GIVEN, reason="needs a GPU; set BUILDTOOL_E2E_GPU")

HERE = Path(__file__).parent / "gpu"
RECIPES = {
    "fastfork": "fastfork",
    "whole": "upstream",
    "cut": HERE / "cut.yaml",
    "reordered": HERE / "reordered.yaml",
}
FLAGS = ("-fa", "on", "-ngl", "99")
NO_GPU_LOOKUP = ("TQ1_0", "TQ2_0", "NVFP4")


@pytest.fixture
def server(cli, home):
    """The llama-server of one of RECIPES."""

    def obtain(name):
        if not os.path.isdir(GIVEN):
            return Path(cli("build", RECIPES[name]).exits(0)["builds"][0]["bin_dir"], "llama-server")
        pattern = "fastfork/*.reference.tar.gz" if name == "whole" else f"{name}/*-????????.tar.gz"
        (archive,) = Path(GIVEN).glob(pattern)
        prefix = home / "installed" / archive.name
        if not (prefix / "current").exists():
            cli("install", archive, "--prefix", prefix).exits(0)
        return (prefix / "current/llama-server").resolve()

    return obtain


def test_the_default_recipe_with_a_draft_and_graphs(cli):
    archives = Path(GIVEN).glob("fastfork/*-????????.tar.gz")
    answer = cli("verify", *archives).exits(0)
    assert answer["verdict"] == "identical"
    # The `host-` profiles check host code, and replay no CUDA graph.
    on_the_card = [result for result in answer["results"] if not result["profile"].startswith("host-")]
    assert on_the_card and all(result["graph_replays"] > 0 for result in on_the_card)
    assert any(result["drafted"] for result in answer["results"])
    assert [proof["status"] for proof in answer["proofs"]] == ["ran"] * 22


def test_smoke_fails_with_the_gpu_hidden(cli, server, monkeypatch):
    binary = server("fastfork")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (
        cli("smoke", "fastfork", "--binary", binary, "--profile", "q2_0").exits(6).error_id == "no-gpu-used"
    )


def test_a_reordered_sum_in_the_kernel_is_caught(cli, server):
    arms = ("--binary", server("reordered"), "--reference", server("whole"))
    results = cli("verify", "fastfork", *arms, "--quick", "--profile", "q2_0").exits(7)["results"]
    verdicts = {result["variant"].get("GGML_CUDA_Q2_SOA"): result["verdict"] for result in results}
    assert verdicts == {None: "identical", "1": "differs"}


@pytest.mark.parametrize("profile", loading.load_recipe(RECIPES["cut"]).recipe.profiles)
def test_a_cut_build_is_identical_to_the_whole_one(cli, server, profile):
    arms = ("--binary", server("cut"), "--reference", server("whole"))
    (result,) = cli("verify", RECIPES["cut"], "--quick", *arms, "--profile", profile).exits(0)["results"]
    assert (result["verdict"], result["kernels"]) == (
        "identical",
        {"candidate": "models", "reference": "all"},
    )
    assert result["batch_widths"] == (list(range(1, 10)) if profile.endswith("draft") else [1])
    assert result["long_prompt"] > 8192


def test_a_model_outside_the_cut_is_refused(cli, server, tmp_path):
    words = ("--target", "fixture:dense-q4_0", "--", *FLAGS)
    assert "It lacks: Q4_0 matrices" in cli("smoke", "--binary", server("cut"), *words).exits(6).error
    # Without the list of kernels, as when the server is started by hand, the binary itself stops.
    copy = Path(shutil.copytree(server("cut").parent, tmp_path / "bin", symlinks=True))
    for link in copy.glob("libcu*"):
        link.unlink()
        link.symlink_to((server("cut").parent / link.name).resolve())
    (copy / "kernels.json").unlink()
    error = cli("smoke", "--binary", copy / "llama-server", *words).exits(6).error
    assert "this build leaves out the CUDA kernel" in error
    assert "Q4_0" in error


@pytest.mark.parametrize("hidden", [False, True])
def test_an_update_sees_whether_a_server_is_on_the_gpu(cli, server, hidden):
    binary, idle = server("fastfork"), gpu.read_total_memory()
    words = [binary, "-m", cli("fixture", "dense")["path"], *FLAGS, "-c", 1024, "--port", free_port()]
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if hidden else {})
    with spawn(words, output=subprocess.DEVNULL, env=env) as child:
        health.wait_until_healthy(binary.parent, child.pid, 300)
        with pytest.raises(ServerFailure, match="without the GPU") if hidden else nullcontext():
            health.require_gpu(child.pid, health.RestartMemory(None, idle, idle), gpu.read_total_memory())


@pytest.mark.parametrize("embedding", fixtures.EMBEDDINGS)
def test_input_offload_for_each_embedding_type(cli, server, tmp_path, embedding):
    profile = {
        "target": "m",
        "args": [*FLAGS, "-c", "1024", "-ub", "64"],
        "env": {"LLAMA_INPUT_OFFLOAD": "1"},
    }
    keys = {"models": {"m": {"fixture": f"draft+embedding={embedding}"}}, "verify": {"tokens": 8}}
    path = write_recipe(tmp_path / "on.yaml", extends="upstream", profiles={"p": profile}, **keys)
    off = cli("smoke", path, "--binary", server("whole")).exits(0)
    on = cli("verify", path, "--quick", "--binary", server("fastfork"), "--reference", server("whole")).exits(
        0
    )
    assert on["verdict"] == "identical"
    moved = on["smoke"][0]["gpu_model_mib"] > off["results"][0]["gpu_model_mib"]
    assert moved == (embedding not in NO_GPU_LOOKUP)
