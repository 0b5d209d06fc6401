"""Images, adapters, saved slots, embeddings, reranking and routers on real llama.cpp."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from buildtool.models import model_store
from buildtool.models.fixtures import companions
from buildtool.recipe import loading, recipe_paths
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import launch, real_answer
from buildtool.targets import planning, resolve, series_changes
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest, build_pair
from buildtool.verify.execute import execute
from buildtool.verify.plan.make import make_plan
from buildtool.verify.runners.protocol import RunSetup

SMALL = "-c 512 -ub 64 -t 1"
TEXT_ONLY = {"models": {"m": {"fixture": "tiny"}}, "profiles": {"p": {"target": "m", "args": SMALL}}}
SWAPPED_AXES = (
    "tools/mtmd/mtmd.cpp",
    "pos.x = pos_0 + (i % image_tokens->nx);\n                pos.y = pos_0 + (i / image_tokens->nx);",
    "pos.y = pos_0 + (i % image_tokens->nx);\n                pos.x = pos_0 + (i / image_tokens->nx);",
)
STALE_SCALE = (
    "src/llama-context.cpp",
    "if (it == loras->end() || it->second != scales[i]) {",
    "if (it == loras->end()) {",
)
# This is right as long as a batch holds a single text.
MEAN_OVER_THE_BATCH = ("src/llama-graph.cpp", "div[s] = 1.0f/float(sum);", "div[s] = 1.0f/float(n_tokens);")
# The rows are equal, and only the answer differs.
SIGNED_SUM = (
    "common/common.cpp",
    "sum += std::pow(std::abs(inp[i]), embd_norm);",
    "sum += std::pow(inp[i], embd_norm);",
)


def fixture(name):
    return model_store.obtain_named_model(f"fixture:{name}").header


def run_profiles(recipe_path, *names):
    """Make a recipe's whole plan, run only these profiles, and return each case's outcome by profile and name."""
    project = Project(loading.load_recipe(recipe_path))
    request = VerifyRequest.for_project(project, 120)
    (candidate,) = resolve.build_candidates(project)
    pair = build_pair(request, candidate)
    plan = make_plan(planning.gather_plan_request(request, pair, series_changes.find_changes(project, pair)))
    batches = [batch[:1] for batch in plan.batches if batch[0].check.outline.name in names]
    execution = execute(replace(plan, batches=tuple(batches)), RunSetup(pair, 120))
    cases = [case for batch in batches for case in execution.outcome_of(batch[0]).cases]
    return {(case.profile, case.name): case.outcome for case in cases}


@pytest.mark.slow  # a build for each fault
@pytest.mark.parametrize(
    ("fault", "profile", "scenario"),
    [
        (SWAPPED_AXES, "host-images", "images"),
        (STALE_SCALE, "host-adapters", "adapters"),
        (MEAN_OVER_THE_BATCH, "host-encoder", "embeddings"),
        (SIGNED_SUM, "host-encoder", "embeddings"),
    ],
    ids=["swapped-axes", "stale-scale", "pooling", "normalizing"],
)
def test_a_fault_in_a_feature_that_no_profile_has_is_found(recipe, patches, fault, profile, scenario):
    patches.replace("planted", *fault)
    outcomes = run_profiles(recipe(**TEXT_ONLY), profile)
    assert (outcomes[profile, "basic"], outcomes[profile, scenario]) == ("identical", "differs")


@pytest.mark.slow  # seven profiles
def test_every_feature_is_used_and_passes_with_the_shipped_patches(recipe):
    path = recipe(**TEXT_ONLY, patches=[recipe_paths.SHIPPED / "patches" / "fastfork"])
    scenarios_by_profile = {
        "host-images": ("drafts", "images", "saved slots"),
        "host-image-sizes": ("image sizes",),
        "host-adapters": ("drafts", "adapters", "images"),
        "host-vectors": ("embeddings", "images", "adapters"),
        "host-encoder": ("embeddings",),
        "host-reranker": ("reranking",),
        "host-router": (),
    }
    expected = {}
    for profile, scenarios in scenarios_by_profile.items():
        expected |= {(profile, name): "identical" for name in ("basic", *scenarios)}
    assert run_profiles(path, *scenarios_by_profile) == expected


@pytest.fixture
def verify(cli, recipe):
    """Check one profile of a recipe on two bare binaries: the pin, and the pin with the shipped patches."""
    candidate, reference = (
        cli("build", name, "--arch", "cpu").exits(0)["builds"][0]["bin_dir"]
        for name in ("fastfork", "upstream")
    )

    def run(target, args, **more):
        models = {"m": {"fixture": target}, "eyes": {"fixture": target, "part": "projector"}}
        profile = {"target": "m", "args": args, **more}
        path = recipe(models=models, profiles={"p": profile}, verify={"tokens": 8, "depth": 100})
        binaries = ("--binary", f"{candidate}/llama-server", "--reference", f"{reference}/llama-server")
        return cli("verify", path, *binaries).exits(0)

    return run


def identical_cases(answer, profile="p"):
    cases = [case for case in answer["cases"] if case["profile"] == profile]
    return {case["name"] for case in cases if case["outcome"] == "identical" and case["rows_compared"]}


def test_a_profiles_own_features_are_used_and_its_saved_slots_are_left_alone(verify, tmp_path):
    slots = tmp_path / "slots"
    slots.mkdir()
    (slots / "saved").write_text("the user's")
    adapter = companions.obtain_companion(fixture("tiny"), "adapter")
    args = f"{SMALL} -np 1 --lora {adapter} --lora-init-without-apply --slot-save-path {slots}"
    answer = verify("tiny", args, projector="eyes")
    assert {"images", "adapters", "saved slots", "second turn"} <= identical_cases(answer)
    assert "of profile p" not in answer["reached"]
    assert {path.name: path.read_text() for path in slots.iterdir()} == {"saved": "the user's"}


@pytest.mark.slow
def test_images_that_the_context_has_no_room_for_are_named_in_the_verdict(verify):
    answer = verify("tiny", f"{SMALL} -np 1 --image-min-tokens 600", projector="eyes")
    assert "images" not in identical_cases(answer)
    assert "images of profile p" in answer["reached"]


@pytest.mark.slow
def test_images_that_are_never_cached_are_named_in_the_verdict(verify):
    answer = verify("tiny", f"{SMALL} -np 1 --no-cache-prompt", projector="eyes")
    assert "images" in identical_cases(answer)
    assert "cached images of profile p" in answer["reached"]


@pytest.mark.parametrize(("flag", "scenario"), [("--embeddings", "embeddings"), ("--rerank", "reranking")])
def test_an_encoder_passes_smoke_and_its_vectors_are_compared(verify, flag, scenario):
    answer = verify("encoder", f"{SMALL} {flag}")
    assert (answer["verdict"], identical_cases(answer)) == ("identical", {"basic", scenario})


def test_an_encoder_without_its_flag_is_refused_before_it_is_started(cli):
    answer = cli("smoke", "upstream", "--arch", "cpu", "--target", "fixture:encoder").exits(6)
    assert answer.error_id == "encoder-without-embeddings"


@pytest.mark.parametrize("preset", ["", "embeddings = true", "rerank = true"])
def test_a_router_gives_a_real_answer_of_its_models_kind(cli, tmp_path, preset):
    server = Path(cli("build", "upstream", "--arch", "cpu").exits(0)["builds"][0]["bin_dir"], "llama-server")
    model = fixture("encoder" if preset else "tiny").path
    (tmp_path / "models.ini").write_text(f"[only]\nmodel = {model}\n{preset}\n")
    args = [*SMALL.split(), "--models-preset", str(tmp_path / "models.ini"), "--no-models-autoload"]
    with launch.start_server(server, args, {}, None, tmp_path / "log", 60) as running:
        real_answer.ask_for_answer(running.client, ServerFlags.parse(args))
        assert running.client.call("/models")["data"][0]["status"]["value"] == "loaded"


@pytest.mark.slow
def test_each_model_of_a_router_is_checked_through_it_and_alone(verify, tmp_path):
    folder = tmp_path / "models"
    (folder / "sees").mkdir(parents=True)
    shutil.copy(fixture("tiny").path, folder / "sees" / "model.gguf")
    shutil.copy(companions.obtain_companion(fixture("tiny"), "projector"), folder / "sees" / "mmproj.gguf")
    presets = tmp_path / "models.ini"
    presets.write_text(
        f"[*]\nc = 512\n[ranks]\nmodel = {fixture('encoder').path}\nrerank = on\nload-on-startup = true\n"
        "[relative]\nmodel = elsewhere.gguf\n"
    )
    answer = verify(
        "tiny", f"-ub 64 -t 1 -np 1 --models-dir {folder} --models-preset {presets} --models-max 1"
    )
    assert identical_cases(answer) == {"basic"}
    assert identical_cases(answer, "p+ranks") == {"basic", "reranking"}
    assert {"basic", "images", "depth"} <= identical_cases(answer, "p+sees")
    assert "the model relative of profile p" in answer["reached"]


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("BUILDTOOL_E2E_WEIGHTS"), reason="needs torch; set BUILDTOOL_E2E_WEIGHTS"
)
def test_a_real_vision_model_is_converted_and_verified_with_images(cli):
    answer = cli("verify", "smolvlm", "--arch", "cpu", "--profile", "default").exits(0)
    assert answer["verdict"] == "identical"
    assert "images" in identical_cases(answer, "default")
