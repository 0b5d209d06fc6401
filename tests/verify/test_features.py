"""What a profile's features add to its plan, its identity and the kernels of its build. No server is started."""

import base64
import shutil
import zlib

import pytest

from buildtool.models import model_store, roles
from buildtool.models.fixtures import companions
from buildtool.recipe.schema import Model, Verify
from buildtool.server import kernel_needs
from buildtool.server.profile import ServerProfile
from buildtool.verify.cases import pictures
from buildtool.verify.plan.make import PlanRequest, make_plan
from buildtool.verify.plan.profile_check import ProfileCheck


def model(name, **keys):
    return model_store.obtain_model(Model(fixture=name, **keys))


def profile(args="", target="tiny", **keys):
    return ServerProfile("p", model(target), args=("-c", "512", *args.split()), **keys)


def plan_of(served, **settings):
    check = ProfileCheck.from_profile(served, Verify(**settings), "why")
    return make_plan(PlanRequest("cpu", [check], whole_recipe=True))


def names(plan):
    return [case.name for case in plan.cases]


def test_each_feature_adds_its_scenario_and_a_quick_plan_names_it():
    served = profile("--lora /a.gguf --slot-save-path /s", projector=model("tiny", part="projector"))
    features = ["images", "adapters", "saved slots"]
    assert [name for name in names(plan_of(served)) if name not in names(plan_of(profile()))] == features
    assert plan_of(served).left_out == ()
    assert plan_of(served, quick=True).left_out == tuple(f"{name} of profile p" for name in features)


def test_a_feature_whose_scenario_was_not_shown_is_named():
    plan = plan_of(profile("--slot-save-path /s"))
    ids = [case.id for case in plan.cases if case.name in ("saved slots", "grammar")]
    assert plan.summary(ids).left_out == ("saved slots of profile p",)


def test_only_a_language_model_that_embeds_still_generates():
    assert names(plan_of(profile("--embeddings", "encoder"))) == ["basic", "embeddings"]
    assert names(plan_of(profile("--rerank"))) == ["basic", "reranking"]
    assert {"embeddings", "second turn", "depth"} < set(names(plan_of(profile("--embeddings"))))


@pytest.mark.parametrize(
    ("flag", "kind"),
    [("--mmproj", "projector"), ("--lora", "adapter"), ("--control-vector", "control_vector")],
)
def test_the_content_of_a_named_file_decides_every_id(tmp_path, flag, kind):
    ids = []
    for seed in (0, 1, 0):
        shutil.copy(companions.obtain_companion(model("tiny").header, kind, seed), tmp_path / "file.gguf")
        served = profile(f"{flag} {tmp_path}/file.gguf")
        ids.append({case.id for case in plan_of(served).cases})
    assert ids[0] == ids[2]
    assert ids[0].isdisjoint(ids[1])
    file = model_store.obtain_named_model(f"{tmp_path}/file.gguf").header
    assert roles.find_role(file).name == kind.replace("_", "-")


def test_a_routers_models_decide_its_ids_and_its_kernels(tmp_path):
    (tmp_path / "models").mkdir()
    args = f"-fa on --models-dir {tmp_path}/models"
    ids = []
    for name in ("tiny", "tiny_hybrid"):
        shutil.copy(model(name).header.path, tmp_path / "models" / "m.gguf")
        ids.append([case.id for case in plan_of(profile(args)).cases])
    assert ids[0] != ids[1]
    assert profile(args).serving_args() == []
    needed = kernel_needs.find_needed_kernels(profile(args))
    assert not needed.describe_missing(kernel_needs.find_needed_kernels(profile("-fa on", "tiny_hybrid")))


def test_a_build_for_text_alone_lacks_the_kernels_of_a_projector_and_of_pooling():
    for_text = kernel_needs.find_needed_kernels(profile())
    with_projector = profile(projector=model("tiny", part="projector"))
    assert "media layers" in for_text.describe_missing(kernel_needs.find_needed_kernels(with_projector))
    assert for_text.describe_missing(kernel_needs.find_needed_kernels(profile("--embeddings")))


def test_no_flip_or_swap_of_colours_leaves_a_picture_as_it_was():
    png = base64.b64decode(pictures.make_picture_url(40, 24, 1).partition(",")[2])
    content = zlib.decompress(png[png.index(b"IDAT") + 4 :])
    rows = [content[start + 1 : start + 121] for start in range(0, len(content), 121)]
    assert len(rows) == 24
    assert rows != rows[::-1]
    assert rows[0][0::3] != rows[0][0::3][::-1]
    assert len({rows[5][colour::3] for colour in range(3)}) == 3
