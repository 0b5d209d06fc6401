"""`tune` and depths on the real server. Only the readings of VRAM are a stand-in."""

from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from buildtool.bench import meter
from buildtool.bench.arms import Arm
from buildtool.bench.tuning import estimate
from buildtool.models import model_store
from buildtool.recipe import loading
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server.profile import ServerProfile
from buildtool.system import gpu
from buildtool.targets import resolve

pytestmark = pytest.mark.slow  # many starts of a server, with every other test waiting

RECIPE = """\
extends: upstream
models:
  main: {fixture: moe}
  wrong: {fixture: hybrid_dflash2}  # made for another target
profiles:
  chat: {target: main, args: -c 1024 -t 1 -np 1 -ngl 99 -ub 128}
"""


@pytest.fixture
def binary(cli):
    return Path(cli("build", "upstream", "--arch", "cpu").exits(0)["builds"][0]["bin_dir"]) / "llama-server"


@pytest.fixture
def card(monkeypatch):
    """A server takes about a MiB for each token of context and of micro-batch, less 100 for a layer of experts."""

    def between(self, start, end):
        (server,) = [each for each in psutil.Process().children() if each.name() == "llama-server"]
        flags = ServerFlags.parse(server.cmdline()[1:])
        return meter.ServerGpuUsage(
            flags.number("-c") - 24 + flags.number("-ub") - 100 * (flags.number("-ncmoe") or 0), None, None
        )

    real = resolve.resolve
    monkeypatch.setattr(resolve, "resolve", lambda origin: replace(real(origin), cuda=True))
    monkeypatch.setattr(gpu, "list_cards", lambda: ())
    monkeypatch.setattr(gpu, "read_memory_per_card", lambda: (gpu.CardMemoryUse("card", 2000, 2000, ()),))
    monkeypatch.setattr(meter.GpuMeter, "usage_between", between)


def test_experts_leave_the_card_until_the_request_fits(cli, binary, card):
    Path("r.yaml").write_text(RECIPE)
    load_ = ("--depth", 200, "--tokens", 4, "--vram", "1000M")
    answer = cli("tune", "r.yaml", "--binary", binary, *load_, "--write").exits(0)
    assert (answer["trials"][0]["status"], answer["best"]["vram_mib"] <= 1000) == ("over-limit", True)
    served = {each["name"] for each in answer["trials"] if each["status"] in ("measured", "too-slow")}
    assert {"ngl=99 n-cpu-moe=2 ub=128", "ngl=99 n-cpu-moe=2 load-mode=none ub=128"} <= served
    assert "ngl=99 n-cpu-moe=3 ub=256" in {name.replace(" load-mode=none", "") for name in served}
    assert not [each for each in answer["trials"] if each["draft"]]
    assert list(loading.load_recipe("r.yaml").recipe.profiles["chat-tuned"].args) == answer["best"]["args"]


def test_the_largest_context_is_filled_and_written(cli, binary, card):
    Path("r.yaml").write_text(RECIPE.replace("-c 1024", "-c 512"))
    load_ = ("--depth", 100, "--tokens", 4, "--vram", "900M", "--largest-context", "--write")
    answer = cli("tune", "r.yaml", "--binary", binary, *load_).exits(0)
    assert (answer["verdict"], answer["largest_context"]["context"], answer["best"]["depth"]) == (
        "larger",
        768,
        732,
    )
    assert answer["confirmation"]["change"]["rounds"] >= 3
    assert loading.load_recipe("r.yaml").recipe.profiles["chat-tuned"].flags.number("-c") == 768


def test_the_trees_estimate_grows_with_the_context(binary):
    def mib(context):
        profile = ServerProfile(
            "p", model_store.obtain_named_model("fixture:moe"), args=("-c", context, "--fit", "off")
        )
        return estimate.estimate_memory(Arm("", resolve.resolve(binary), profile)).mib

    assert 0 < mib("512") < mib("16384")


@pytest.mark.parametrize("streams", [1, 2])
def test_a_hybrid_fills_each_depth_once(cli, binary, streams):
    load_ = ("--depth", "150,300", "--prompt-tokens", 30, "--tokens", 4, "--rounds", 1, "--streams", streams)
    model = ("--target", "fixture:hybrid", "--", "-t", "1", "-c", "2048", "-ub", "16")
    samples = cli("bench", "--binary", binary, *load_, *model).exits(0)["groups"][0]["samples"]
    assert [each["depth"] for each in samples] == [150] * 4 + [300] * 4
    for each in samples:
        assert 0 < each["prompt_tokens"] - each["cached_tokens"] < 70 * streams
        assert each["metrics_agree"]
