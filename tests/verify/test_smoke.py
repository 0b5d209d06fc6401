import dataclasses
from pathlib import Path

import psutil
import pytest
from support import run

from buildtool.models import model_store
from buildtool.recipe.schema import Model
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.system import gpu
from buildtool.verify.runners import smoke_test

MODELS = {"big": {"fixture": "dense"}, "small": {"fixture": "draft"}}
LOADING, REQUEST = "/* before loading */", "/* before each request */"


def profile(**keys):
    keys = {"target": "big", "draft": "small", "args": "--spec-type draft-simple", **keys}
    return {"models": MODELS, "profiles": {"default": keys}}


@pytest.mark.compile
def test_a_recipe_with_no_profile_runs_the_fixtures(cli, recipe, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    plain, drafted = cli("smoke", recipe()).exits(0)["results"]
    assert (plain["tokens"], plain["drafted"], drafted["tokens"]) == (64, 0, 64)
    assert drafted["drafted"] > drafted["accepted"] > 0


@pytest.mark.compile
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"args": ""}, "Add --spec-type draft-simple"),
        ({"args": "--draft-max 4"}, "doesn't know the flag --draft-max"),
        ({"expect": {"loader": {"block_size": 16}}}, "reported block_size=4, where the profile expects 16"),
        ({"expect": {"loader": {"n_vocab": 6}}}, "reported n_vocab=64"),
        ({"expect": {"loader": {"n_extract": 8}}}, "reported no n_extract"),
        ({"expect": {"log": "draft-simple"}}, "log lacks 'draft-simple'"),
        ({"expect": {"min_acceptance": 0.95}}, "below the profile's floor of 0.95"),
    ],
)
def test_a_profile_that_fails(cli, recipe, keys, words):
    answer = cli("smoke", recipe(**profile(**keys))).exits(6)
    assert words in answer.error
    assert (answer["passed"], answer["results"][0]["status"]) == (False, "failed")
    assert Path(answer["error"]["log"]).is_file()


@pytest.mark.compile
def test_expectations_that_hold(cli, recipe):
    expect = {"loader": {"block_size": 4, "n_vocab": 64}, "log": "print_info", "min_acceptance": 0.1}
    args = "--spec-type draft-simple --host 0.0.0.0 --port 1 --api-key secret --log-disable"
    assert cli("smoke", recipe(**profile(expect=expect, args=args))).exits(0)["passed"]


@pytest.mark.compile
@pytest.mark.parametrize(
    ("marker", "code", "words"),
    [
        (REQUEST, 'fputs("GGML_ASSERT(x) failed\\n", stderr); abort();', "(Aborted): GGML_ASSERT(x) failed"),
        (REQUEST, "wanted = 0;", "No token was generated"),
        (REQUEST, "sleep(100);", "did not answer /completion within 2 s"),
        (LOADING, "sleep(100);", "was not ready within 2 s"),
    ],
)
def test_a_server_that_fails_is_explained_and_stopped(cli, recipe, patches, marker, code, words):
    patches.insert("fault", "server/main.c", marker, code)
    assert words in cli("smoke", recipe(**profile()), "--timeout", 2).exits(6).error
    assert not [child for child in psutil.Process().children(recursive=True) if "llama" in child.name()]


@pytest.mark.compile
def test_a_server_that_drafts_only_with_the_prompt_cache(cli, recipe, patches):
    uncached = 'if (strstr(request, "\\"cache_prompt\\": false")) draft = NULL;'
    patches.insert("old", "server/main.c", REQUEST, uncached)
    answer = cli("smoke", recipe(**profile())).exits(0)
    assert answer["results"][0]["accepted"] > 0
    assert "accepted none" not in answer.said


@pytest.mark.compile
def test_a_draft_that_is_never_accepted_is_warned_of_unless_it_is_generated(cli, recipe, patches, tmp_path):
    patches.replace("never", "server/main.c", "result.drafted, result.accepted", "result.drafted, 0")
    assert "accepted none" not in cli("smoke", recipe(**profile())).exits(0).said

    own_models = {}
    for name, model in MODELS.items():
        content = Path(cli("fixture", model["fixture"])["path"]).read_bytes()
        (tmp_path / name).write_bytes(content.replace(b"buildtool fixture ", b"a model of my own "))
        own_models[name] = {"path": tmp_path / name}
    answer = cli("smoke", recipe(**profile() | {"models": own_models}), quiet=True).exits(0)
    assert "accepted none of its" in answer.said


@pytest.mark.compile
def test_nan_logits_fail(cli, recipe, patches):
    patches.after_each_row("nan", "row[1] = NAN;")
    assert "NaN" in cli("smoke", recipe()).exits(6).error


@pytest.mark.compile
@pytest.mark.parametrize(("draft", "blamed"), [("dflash2", True), ("dflash", False)])
def test_a_tensor_count_mismatch_names_the_unclaimed(cli, recipe, patches, draft, blamed):
    names = [tensor.name for tensor in model_store.obtain_model(Model(fixture=draft)).header.tensors]
    unclaimed = [name for name in names if "conv" in name or "selector" in name] or names[-2:]
    claimed = [name for name in names if name not in unclaimed]
    lines = [f"create_tensor: loading tensor {name}" for name in claimed]
    lines.append(f"wrong number of tensors; expected {len(names)}, got {len(claimed)}")
    log = "\\n".join(lines)
    patches.insert("old", "server/main.c", LOADING, f'fputs("{log}", stderr); return 1;')
    keys = profile() | {"models": MODELS | {"small": {"fixture": draft}}}
    answer = cli("smoke", recipe(**keys)).exits(6)
    assert answer["results"][0]["tensor_mismatch"]["unclaimed"] == unclaimed
    assert ("PR 27342" in answer.error) == blamed


def test_a_binary_that_is_none(cli, tmp_path):
    words = ("smoke", "--target", "fixture:dense", "--binary")
    assert cli(*words, tmp_path / "missing").exits(6).error_id == "server-not-executable"
    assert cli(*words, "/bin/true").exits(6).error_id == "not-a-llama-server"


class TestCudaChecks:
    """The miniature server plays a CUDA one: it logs a buffer and calls a stand-in for the runtime."""

    @pytest.fixture
    def check(self, cli, recipe, patches, tmp_path, monkeypatch):
        monkeypatch.setattr(gpu, "list_cards", lambda: (gpu.Card("Card", 86, "580", 13),))
        runtime = tmp_path / "runtime.so"
        (tmp_path / "runtime.c").write_text(
            "int cudaGraphLaunch() { return 0; } int cudaStreamEndCapture() { return 0; }"
        )
        run("gcc", "-shared", "-fPIC", "-o", runtime, tmp_path / "runtime.c")
        weak = "int cudaGraphLaunch() __attribute__((weak)), cudaStreamEndCapture() __attribute__((weak));"
        calls = 'cudaStreamEndCapture(); for (int n = atoi(getenv("LAUNCHES")); n; n--) cudaGraphLaunch();'
        patches.insert("graphs", "server/main.c", REQUEST, f"{weak} {calls}")
        patches.insert("buffer", "server/main.c", LOADING, 'fprintf(stderr, "%s\\n", getenv("SAY"));')
        subject = ServerBuild(Path(cli("build", recipe())["builds"][0]["bin_dir"], "llama-server"), cuda=True)

        def call(say, launches, *, graphs=True, graphs_from=None, **env):
            env |= {"SAY": say, "LAUNCHES": str(launches), "LD_PRELOAD": str(runtime)}
            setup = ServerProfile("gpu", model_store.obtain_model(Model(fixture="dense")), env=env)
            return smoke_test.run_smoke_test(
                dataclasses.replace(subject, graphs=graphs, graphs_from=graphs_from), setup, 30
            )

        return call

    @pytest.mark.compile
    def test_offloaded_layers_are_no_proof(self, check):
        assert (
            check("offloaded 7/7 layers to GPU\n CUDA_Host model buffer size = 9.0 MiB", 3).error_id
            == "no-gpu-used"
        )

    @pytest.mark.compile
    def test_graphs_are_due_by_the_tree_and_the_cards_in_use(self, check, monkeypatch):
        cards = tuple(gpu.Card(name, sm, "580", 13) for name, sm in (("P40", 61), ("T4", 75), ("A10", 86)))
        monkeypatch.setattr(gpu, "list_cards", lambda: cards)

        def status(name, graphs_from):
            said = (
                f"using device CUDA0 ({name}) (0000:01:00.0) - 9 MiB free\nCUDA0 model buffer size = 1.0 MiB"
            )
            return check(said, 1, graphs_from=graphs_from).status

        assert (status("A10", None), status("T4", 70)) == ("failed", "failed")
        assert (status("T4", 80), status("P40", 70)) == ("passed", "passed")

    @pytest.mark.compile
    def test_a_graph_must_be_replayed_not_just_captured(self, check):
        buffer = "load_tensors:   CUDA0 model buffer size =  12.50 MiB"
        result = check(buffer, 3)
        assert (result.gpu_model_mib, result.graph_replays) == (12.5, 4)
        assert check(buffer, 1).error_id == "no-cuda-graph-replayed"
        assert check(buffer, 1, graphs=False).graph_replays == 0
        assert check(buffer, 1, GGML_CUDA_DISABLE_GRAPHS="0").graph_replays == 0
