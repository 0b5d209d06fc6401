"""What is said of odd files before a build, against what the real server then does with them."""

from dataclasses import dataclass
from pathlib import Path

import oddfiles as odd
import pytest
from oddfiles import Raw, model

from buildtool.errors import SmokeError
from buildtool.models import model_store
from buildtool.models.fixtures.shapes import DFlashShape
from buildtool.models.model_loading_code import ModelLoadingCode
from buildtool.server import launch
from buildtool.server.client import GenerationRequest, ServerFailure
from buildtool.server.profile import ServerProfile
from buildtool.targets import project_loading
from buildtool.verify.plan import preflight

OLD_PIN = "4df29be4f4c3673f428170fda944a5b19f743bb8"
SIMPLE, MTP, DFLASH, EAGLE3 = (f"--spec-type draft-{kind}" for kind in ("simple", "mtp", "dflash", "eagle3"))
# `inspect` shares its checks with a build's, so a few cases go through the command too.
INSPECTED = ("plain", "projector-as-target", "forks-type", "simple", "add-bos", "mtp-head", "dflash2")
DOWN = "blk.0.ffn_down.weight"


@dataclass(frozen=True)
class Case:
    target: odd.File
    draft: odd.File | None = None
    args: str = ""
    extra: odd.File | None = None  # whose path follows the flags
    by_load_only: bool = False  # nothing need be said before

    def write(self, folder):
        """Write the files, and return the models' paths and the server's flags."""
        folder.mkdir()
        given = {"target.gguf": self.target, "draft.gguf": self.draft}
        extra = [str(self.extra.write(folder / "extra.gguf"))] if self.extra else []
        return [file.write(folder / name) for name, file in given.items() if file], self.args.split() + extra


def pair(draft, target=None, args=SIMPLE):
    return Case(target or model(), draft, args)


def typed(type_id, block, size):
    return Case(model().adding({DOWN: Raw((128, 128), type_id, block, size)}))


def stripped():
    return model("hybrid").without("blk.2.")


def closed():
    """A model of an architecture whose graph offers no hidden states."""
    return model(architecture="internlm2").without("_q_norm", "_k_norm")


def working():
    return {
        "plain": Case(model()),
        "tied-output": Case(model().tied()),
        "shards": Case(model().split(9)),
        "alignment": Case(model().set(general__alignment=256)),
        "merged-adapter": Case(model().set(general__type="adapter")),
        "q2_0": typed(42, 64, 18),
        "no-pre-tokenizer": Case(model().bpe(None)),
        "pre-tokenizer-ignored": Case(model().set(tok__pre="vendor")),
        "pre-tokenizer-overridden": Case(
            model().bpe("vendor"), None, "--override-kv tokenizer.ggml.pre=str:qwen2"
        ),
        "biases": Case(model("llama")),
        "closed": Case(closed()),
        "adapter": Case(model(), None, "--lora", odd.adapter()),
        "simple": pair(model(layers=1)),
        "simple-of-another-size": pair(model("llama", hidden=64)),
        "simple-with-an-mtp-block": pair(model("hybrid"), model("hybrid")),
        "padded-by-128": pair(model(), model().padded(128)),
        "other-first-tokens": pair(model().token(3, "<pad>")),
        "empty-token": pair(model().token(399, ""), model().token(399, "[EMPTY_399]")),
        "default-stated": pair(model().set(tok__add_bos_token=True, tok__add_eos_token=False)),
        "eos-not-added": pair(model().set(tok__eos_token_id=3)),
        "bos-not-added": pair(model().bpe("qwen2", tok__bos_token_id=3), model().bpe("qwen2")),
        "bos-by-pre-tokenizer": pair(model().bpe("llama-bpe"), model().bpe("qwen2", tok__add_bos_token=True)),
        "bos-out-of-range": pair(model().set(tok__bos_token_id=9999)),
        "add-bos-overridden": pair(
            model().set(tok__add_bos_token=False),
            args=f"{SIMPLE} --override-kv tokenizer.ggml.add_bos_token=bool:true",
        ),
        "mtp": Case(model("hybrid"), None, MTP),
        "mtp-unused": Case(model("hybrid")),
        "mtp-head": pair(odd.mtp_head(), model("hybrid"), MTP),
        "mtp-head-inferred": pair(odd.mtp_head(), model("hybrid"), ""),
        "mtp-head-with-other-bos": pair(odd.mtp_head().set(tok__add_bos_token=False), model("hybrid"), MTP),
        "mtp-head-of-a-padded-target": pair(odd.mtp_head(), model("hybrid").padded(200), MTP),
        "mtp-stripped": Case(stripped(), by_load_only=True),
        "dflash": pair(model("dflash"), args=DFLASH),
        "dflash-inferred": pair(model("dflash"), args=""),
        "dflash-with-other-tokens": pair(model("dflash").bpe("qwen2"), args=DFLASH),
        "dflash-with-more-tokens": Case(model(), model("dflash", vocab=600), DFLASH, by_load_only=True),
        "dflash-of-a-padded-target": pair(model("dflash"), model().padded(200), DFLASH),
        "dflash-as-simple": Case(model(), model("dflash"), SIMPLE, by_load_only=True),
        "dflash2": pair(model("dflash2"), args=DFLASH),
        "dflash2-by-name": pair(model("dflash2"), args="--spec-type draft-dflash2"),
        "eagle3": pair(odd.eagle3(), args=EAGLE3),
    }


def failing():
    others = (
        odd.projector,
        odd.adapter,
        odd.imatrix,
        odd.control_vector,
        odd.vocabulary,
        odd.diffusion,
    )
    return {
        **{f"{make.__name__}-as-target": Case(make()) for make in (*others, odd.mtp_head, odd.eagle3)},
        "dflash-as-target": Case(model("dflash")),
        "projector-as-draft": pair(odd.projector()),
        "adapter-of-another-architecture": Case(model(), None, "--lora", odd.adapter("llama")),
        "model-as-projector": Case(model(), None, "--mmproj", model()),
        "unknown-architecture": Case(model(architecture="qwen9")),
        "unknown-pre-tokenizer": Case(model().bpe("vendor")),
        "unknown-tokenizer": Case(model().set(tok__model="vendor")),
        "no-tokenizer": Case(model().set(tok__model=None)),
        "odd-alignment": Case(model().set(general__alignment=48)),
        "forks-type": typed(142, 128, 34),
        "removed-type": typed(31, 32, 18),
        "q2_0-in-a-forks-blocks": typed(42, 128, 34),
        "row-of-half-a-block": typed(12, 256, 144),
        "added-token": Case(model(vocab=401).adding({"token_embd.weight": (400, 128)})),
        "missing-key": Case(model().set(arch__attention__layer_norm_rms_epsilon=None)),
        "pruned-layer": Case(model().without("blk.2.")),
        "vendors-tensor": Case(model().adding({"blk.0.vendor.weight": (8,)})),
        "grafted-mtp": Case(model().adding({"blk.2.nextn.enorm.weight": (128,)})),
        "wrong-shape": Case(model().adding({DOWN: (128, 64)}), by_load_only=True),
        "padded-by-129": pair(model(), model().padded(129)),
        "other-token": pair(model().token(4, "<a>").token(5, "<b>")),
        "other-token-and-longer": pair(model(vocab=410).token(399, "<x>")),
        "other-kind": pair(model().bpe("llama-bpe")),
        "add-bos": pair(model().set(tok__add_bos_token=False)),
        "add-bos-by-pre-tokenizer": pair(model().bpe("llama-bpe"), model().bpe("qwen2")),
        "added-bos": pair(model().set(tok__bos_token_id=3)),
        "add-eos": pair(model().set(tok__add_eos_token=True)),
        "added-eos": pair(
            model().set(tok__add_eos_token=True, tok__eos_token_id=3), model().set(tok__add_eos_token=True)
        ),
        "unknown-kind": pair(model(), args="--spec-type draft-vendor"),
        "mtp-without-a-block": Case(model(), None, MTP),
        "mtp-stripped-and-used": Case(stripped(), None, MTP),
        "mtp-with-an-ordinary-draft": pair(model(), model("hybrid"), MTP),
        "mtp-and-dflash": pair(
            model("dflash").set(arch__target_layers=[0, 1]), model("hybrid"), f"{MTP},draft-dflash"
        ),
        "mtp-head-of-another-size": pair(odd.mtp_head(hidden=64), model("hybrid"), MTP),
        "mtp-head-as-simple": pair(odd.mtp_head(), model("hybrid")),
        "dflash-as-eagle3": pair(model("dflash", dflash=DFlashShape((0, 1, 2))), args=EAGLE3),
        "dflash-with-fewer-words": pair(model("dflash"), model(vocab=2000), DFLASH),
        "dflash-of-a-closed-target": pair(model("dflash"), closed(), DFLASH),
        "dflash-after-the-last-layer": Case(
            model(), model("dflash").set(arch__target_layers=[1, 3]), DFLASH, by_load_only=True
        ),
        "dflash-as-dflash2": pair(model("dflash"), args="--spec-type draft-dflash2"),
        "ordinary-as-dflash": pair(model(), args=DFLASH),
        "dflash-of-another-size": pair(model("dflash", hidden=64), args=DFLASH),
        "dflash-beyond-the-layers": pair(model("dflash").set(arch__target_layers=[1, 4]), args=DFLASH),
        "dflash-in-the-mtp-block": pair(
            model("dflash").set(arch__target_layers=[1, 3]), model("hybrid"), DFLASH
        ),
        "eagle3-of-another-size": pair(odd.eagle3(64), args=EAGLE3),
    }


def server_works(binary, models, args, log):
    """Whether the server loads, generates and, if it was asked to, drafts."""
    words = ["-m", models[0], *(["-md", models[1]] if models[1:] else []), *args]
    small = ["-c", "256", "-t", "1", "-np", "1", "--fit", "off", "--no-warmup", "--spec-draft-p-min", "0"]
    try:
        with launch.start_server(
            binary, [*map(str, words), *small], {"GGML_NO_BACKTRACE": "1"}, None, log, 30
        ) as server:
            reply = server.client.generate(GenerationRequest("short", "ab ab", 8))
    except ServerFailure:
        return False
    return bool(reply.tokens) and (reply.drafted > 0 or not (models[1:] or "--spec-type" in args))


def refusal(tree, models, args):
    """The first error of the checks before a build."""
    try:
        profile = ServerProfile(
            "odd", *(model_store.obtain_named_model(str(path)) for path in models), args=tuple(args)
        )
        errors = [found for found in preflight.inspect_profile(profile, tree) if found.level == "error"]
    except SmokeError as error:
        return error.message
    return errors[0].message if errors else None


@pytest.mark.slow  # a start of the server for each odd file, and a second full build
@pytest.mark.parametrize("commit", [None, OLD_PIN], ids=["pin", "old-pin"])
def test_the_checks_agree_with_the_server(cli, recipe, tmp_path, commit):
    path = recipe(source={"commit": commit}) if commit else recipe()
    binary = Path(cli("build", path).exits(0)["builds"][0]["bin_dir"], "llama-server")
    project = project_loading.open_project(str(path))
    tree, wrong = ModelLoadingCode(project.git, project.series.tree), []
    for works_on_the_pin, cases in ((True, working()), (False, failing())):
        for name, case in cases.items():
            models, args = case.write(tmp_path / name)
            log = tmp_path / name / "server.log"
            works, refused = server_works(binary, models, args, log), refusal(tree, models, args)
            if works and refused:
                wrong.append(f"{name} works, but was refused: {refused}")
            if not works and not refused and not case.by_load_only:
                wrong.append(f"{name} fails, but was not refused; see {log}")
            if not commit and works != works_on_the_pin:
                wrong.append(f"{name} is not the case that it was meant to be; see {log}")
            if name in INSPECTED:
                draft = ["--draft", models[1]] if case.draft else []
                if cli("inspect", models[0], *draft, "--against", path).code != (6 if refused else 0):
                    wrong.append(f"{name}: inspect disagrees with the checks before a build")
    assert not wrong, "\n".join(wrong)
