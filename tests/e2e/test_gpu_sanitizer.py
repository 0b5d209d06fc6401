"""compute-sanitizer on the shipped patches. These compile, and need BUILDTOOL_E2E_GPU=1."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from support import free_port

from buildtool.recipe import loading
from buildtool.server.client import GenerationRequest, ServerClient

pytestmark = [
    pytest.mark.skipif(os.environ.get("BUILDTOOL_E2E_GPU") != "1", reason="set BUILDTOOL_E2E_GPU=1"),
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on PATH"),
]

RECIPE = Path(__file__).parent / "gpu" / "sanitized.yaml"
TIMEOUT_SECONDS = 900
GENERATED_TOKENS = 9


class Watched(NamedTuple):
    """What the sanitizer is to see on a profile."""

    profile: str
    # These are parts of the names of the patches' kernels.
    kernels: tuple[str, ...]
    # These lines of the log show that the patches ran.
    proofs: tuple[str, ...]
    # A prompt has several micro-batches, so that one is laid out while another runs.
    prompt_tokens: int = 150
    tools: tuple[str, ...] = ("memcheck", "racecheck", "initcheck", "synccheck")


EXPERT_KERNELS = (
    "mul_mat_q_experts",
    "mul_mat_vec_q_experts",
    "shared_expert_gate",
    "delta_net_gate",
    "add_rms_norm",
)
EXPERT_KERNEL_PROOFS = ("experts are copied while they are multiplied", "experts are read 16 bytes at a time")

WATCHED = (
    Watched("q2_0", ("q2_soa",), ("kernel launched with gate=1 bias=1",)),
    Watched("q2_0-draft", ("q2_0_mma", "q2_mma"), ("go to the tensor cores",)),
    Watched(
        "hybrid-draft",
        ("flash_attn_ext_f16", "conv_state", "delta_net_gate", "add_rms_norm", "dflash_conv"),
        (
            "is read in place",
            "stored by one kernel",
            "a gate is computed by one kernel",
            "a sum and its norm are computed by one kernel",
            "the draft's convolution is fused",
            "the injection is queued",
            "the block's graph is kept",
            "optional scratch memory is limited",
        ),
    ),
    Watched("hybrid-moe-draft", ("flash_attn_ext_f16", "shared_expert_gate"), ("is read in place",)),
    Watched("hybrid-slots-mtp", ("flash_attn_ext_f16",), ("is read in place",)),
    Watched(
        "experts",
        EXPERT_KERNELS,
        (
            *EXPERT_KERNEL_PROOFS,
            "experts in host memory are pinned",
            "uploaded experts are reused",
            "laid out while the one before it runs",
        ),
        prompt_tokens=1600,
        tools=("memcheck", "initcheck", "synccheck"),
    ),
    # Racecheck looks only inside a kernel, so one whole micro-batch shows it as much as six.
    Watched("experts", EXPERT_KERNELS, EXPERT_KERNEL_PROOFS, prompt_tokens=320, tools=("racecheck",)),
    # This kernel is upstream's, and reads padding with or without the patch. So initcheck can't judge it.
    Watched(
        "wide-tiles",
        ("mul_mat_q",),
        ("the next tile is copied while one is multiplied",),
        prompt_tokens=300,
        tools=("memcheck", "racecheck", "synccheck"),
    ),
)


def sanitizer_options(tool, kernels):
    # Upstream tries graph updates, and handles those that fail.
    options = ["--tool", tool, "--report-api-errors", "no"]
    if tool == "memcheck":
        # It watches every kernel, since the patches also move the tensors of upstream's kernels.
        return options
    if tool == "initcheck":
        # It has to see what the other kernels write. Upstream's products read padding thousands of times.
        return [*options, "--print-limit", "0", "--show-backtrace", "no"]
    for kernel in kernels:
        options += ["--kernel-name", f"kns={kernel}"]
    return options


def server_command(cli, profile_name):
    recipe = loading.load_recipe(RECIPE).recipe
    profile = recipe.profiles[profile_name]
    bin_dir = cli("build", RECIPE).exits(0)["builds"][0]["bin_dir"]
    command = [Path(bin_dir, "llama-server"), "-np", "1", *profile.args, "--verbose", "--fit", "off"]
    for flag, model in (("-m", profile.target), ("-md", profile.draft)):
        if model:
            command += [flag, cli("fixture", recipe.models[model].fixture)["path"]]
    return command


def serve_one_request(command, prompt_tokens, log):
    """Start a server under the sanitizer, generate on each of its slots, and return what both printed."""
    port = free_port()
    env = os.environ | {"GGML_CUDA_Q2_SOA": "1"}
    with log.open("wb") as output:
        child = psutil.Popen(
            [*command, "--port", str(port)], stdout=output, stderr=subprocess.STDOUT, env=env
        )
    try:
        client = ServerClient(port, "", TIMEOUT_SECONDS)
        while not client.is_ready():
            assert child.poll() is None, log.read_text()[-2000:]
            time.sleep(0.2)
        beside = (tuple(range(500, 520)),) * (client.slot_count() - 1)
        prompt = tuple(range(300, 300 + prompt_tokens))
        replies = client.generate_all(GenerationRequest("short", prompt, GENERATED_TOKENS, beside=beside))
        assert {len(reply.tokens) for reply in replies} == {GENERATED_TOKENS}
    finally:
        # A server that has died is reported by the failure above, with the end of its log.
        with suppress(psutil.NoSuchProcess):
            for process in child.children(recursive=True):
                if process.name() == "llama-server":
                    process.send_signal(signal.SIGINT)
        child.wait(60)
    return log.read_text(errors="replace")


@pytest.mark.parametrize(
    ("tool", "watched"),
    [
        pytest.param(tool, watched, id=f"{tool}-{watched.profile}")
        for watched in WATCHED
        for tool in watched.tools
    ],
)
def test_the_sanitizer_finds_nothing_in_the_patches(cli, tool, watched, tmp_path):
    profile_name, kernels, proofs, prompt_tokens, _ = watched
    command = ["compute-sanitizer", *sanitizer_options(tool, kernels), *server_command(cli, profile_name)]
    printed = serve_one_request(command, prompt_tokens, tmp_path / "log")

    assert [proof for proof in proofs if proof not in printed] == []
    findings = [line for line in printed.splitlines() if line.startswith("=========")]
    if tool != "initcheck":
        assert any("SUMMARY: 0 " in line for line in findings), "\n".join(findings[:40])
        return
    (total,) = re.findall(r"ERROR SUMMARY: (\d+) error", printed)
    reads = [line for line in findings if re.match(r"=+\s+at ", line)]
    # A launch reports its first 256 reads, and then a warning that counts as one more error.
    overflows = [line for line in findings if "Some records have been dropped" in line]
    assert len(reads) + len(overflows) == int(total), "\n".join(findings[:40])
    assert sorted({line for line in reads if any(kernel in line for kernel in kernels)}) == []
