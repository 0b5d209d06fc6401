"""The small hybrid fixtures on a real llama-server."""

import json
import math
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import gguf
import pytest
from support import free_port, service

from buildtool.models import fixtures
from buildtool.server.client import ServerClient

pytestmark = pytest.mark.slow  # thirty starts of a server with one thread

PROMPT = [300 + number * number % 1699 for number in range(1500)]


def path_of(name):
    return fixtures.obtain_fixture(fixtures.parse_fixture(name))


@pytest.fixture
def server(cli):
    return Path(cli("build", "upstream", "--arch", "cpu").exits(0)["builds"][0]["bin_dir"], "llama-server")


@contextmanager
def serving(server, model, *args):
    port = free_port()

    def complete(prompt, **more):
        body = {
            "prompt": prompt,
            "temperature": 0,
            "seed": 1,
            "cache_prompt": False,
            "return_tokens": True,
            **more,
        }
        with urlopen(Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())) as answer:
            return json.load(answer)

    command = [server, "-m", model, "--port", port, "-c", "2048", "-np", "1", "-fa", "on", "-t", "1", *args]
    with service(command, port):
        client = ServerClient(port, "", 60)
        while not client.is_ready():
            time.sleep(0.05)
        yield complete


def log_probabilities(complete, prompt):
    top = complete(prompt, n_predict=1, n_probs=20)["completion_probabilities"][0]["top_logprobs"]
    return [token["logprob"] for token in top]


@pytest.mark.parametrize("name", ["hybrid", "hybrid_moe"])
def test_the_first_token_of_a_long_prompt_reaches_the_logits(server, name):
    with serving(server, path_of(name)) as complete:
        first, other = (log_probabilities(complete, [token, *PROMPT]) for token in (400, 401))
        assert log_probabilities(complete, [400, *PROMPT]) == first != other
    assert all(map(math.isfinite, first))
    assert first[-1] > -12  # the distribution has not collapsed onto one token


@pytest.mark.parametrize("name", ["hybrid", "hybrid_moe"])
@pytest.mark.parametrize("kind", ["mtp", "dflash"])
def test_drafts_are_both_accepted_and_rejected(server, name, kind):
    args = ["--spec-type", f"draft-{kind}", "--spec-draft-n-max", "4", "--spec-draft-p-min", "0"]
    if kind == "dflash":
        args += ["-md", path_of("hybrid_dflash2"), "--spec-synth-len", "2"]
    with serving(server, path_of(name), *args) as complete:
        answer = complete(PROMPT[:40], n_predict=64)
    with serving(server, path_of(name), *args) as complete:
        assert complete(PROMPT[:40], n_predict=64)["tokens"] == answer["tokens"]
    assert 0 < answer["timings"]["draft_n_accepted"] < answer["timings"]["draft_n"]
    assert len(set(answer["tokens"])) > 32


def test_every_expert_reaches_the_logits(server, tmp_path):
    with serving(server, path_of("hybrid_moe")) as complete:
        whole = log_probabilities(complete, PROMPT[:40])
    for expert in range(16):
        copy = shutil.copyfile(path_of("hybrid_moe"), tmp_path / "m.gguf")
        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(copy, "r+").tensors}
        tensors["blk.2.ffn_down_exps.weight"].data[expert] = 0
        with serving(server, copy) as complete:
            assert log_probabilities(complete, PROMPT[:40]) != whole, expert
