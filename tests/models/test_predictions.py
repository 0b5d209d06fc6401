"""What is said of files and pairs with nothing built. tests/e2e/test_predictions.py asks the real server."""

from pathlib import Path

import oddfiles as odd
import pytest
from oddfiles import Raw, model
from support import MINI, Repo

from buildtool.errors import SmokeError
from buildtool.models import draft_compatibility, gguf_header, model_store, tree_support
from buildtool.models.model_loading_code import ModelLoadingCode, TreeTensorType
from buildtool.server.profile import ServerProfile
from buildtool.targets import project_loading
from buildtool.verify.plan import preflight

NAMES = {name.removesuffix(".weight").replace(".0.", ".%d.") for name in model(layers=1).tensors}
FORK = {
    "src/llama-arch.cpp": """
        { LLM_ARCH_A, "qwen3" }, { LLM_ARCH_B, "heir" }, { LLM_ARCH_C, "other" }, { LLM_ARCH_D, "dflash" },
        { LLM_KV_EPS, "%s.eps" }, { LLM_KV_RARE, "%s.rare" }, { LLM_TENSOR_EMBD, "token_embd" },
        { LLM_TENSOR_UP, "blk.%d.ffn_up" }, { LLM_TENSOR_RARE, "rare" }, { LLM_TENSOR_MTP, "blk.%d.nextn.enorm" },
        """
    + " ".join(f'"{name}"' for name in sorted(NAMES)),
    "src/llama-model.cpp": "case LLM_ARCH_A: return new llama_model_a(p);\n"
    "case LLM_ARCH_B: return new llama_model_b(p);",
    "src/models/models.h": "struct llama_model_a : public llama_model_base {\n};\n"
    "struct llama_model_b : public llama_model_a {\n};\n",
    "src/models/a.cpp": """
void llama_model_a::load_arch_hparams(llama_model_loader & ml) {
    ml.get_key(LLM_KV_EPS, hparams.eps);
    ml.get_key(LLM_KV_RARE, hparams.rare, false);
    if (hparams.rare)
    ml.get_key(LLM_KV_RARE, hparams.rare);
}
void llama_model_a::load_arch_tensors(llama_model_loader &) {
    embd = create_tensor(tn(LLM_TENSOR_EMBD, "weight"), {n_embd, n_vocab}, 0);
    // rare = create_tensor(tn(LLM_TENSOR_RARE, "weight"), {n_embd}, 0);
    for (int i = 0; i < n_layer; ++i) {
        layer.up = create_tensor(tn(LLM_TENSOR_UP, "weight", i), {n_embd, n_ff}, 0);
        if (!hparams.rare) { continue; }
        layer.up_b = create_tensor(tn(LLM_TENSOR_UP, "bias", i), {n_ff}, 0);
    }
    if (!hparams.rare) { return; }
    rare = create_tensor(tn(LLM_TENSOR_RARE, "weight"), {n_embd}, 0);
}
""",
    "src/models/c.cpp": "void llama_model_c::load_arch_tensors() { LLM_TENSOR_MTP; res->t_layer_inp[il] = x; }",
    "src/llama-graph.cpp": '"layer input tensor is null"',
    "src/llama-adapter.cpp": "",
    "src/llama-vocab.cpp": '"llama" "gpt2" "qwen2" "unknown tokenizer: %s" "unknown pre-tokenizer type"',
    "common/speculative.cpp": '"draft-simple" "draft-dflash" "draft-ours" "unknown speculative type"',
    "ggml/include/ggml.h": "GGML_TYPE_F32 = 0,\n// GGML_TYPE_OLD = 4,\nGGML_TYPE_Q2_0 = 42,\nGGML_TYPE_OURS,\n"
    "GGML_TYPE_COUNT,\n",
    "ggml/src/gguf.cpp": '"has offset"',
    "ggml/src/ggml.c": "[GGML_TYPE_Q2_0] = { .blck_size = QK2_0, .type_size = sizeof(block_q2_0), },\n"
    "[GGML_TYPE_OURS] = { .blck_size = QK_OURS, .type_size = size_of_ours(), },",
    "ggml/src/ggml-common.h": "#define QK2_0 128 // a group\n#define QK_OURS 32\n#define QK_OURS 64\n"
    'static_assert(sizeof(block_q2_0) == sizeof(ggml_half) + QK2_0 / 4, "size");',
}


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    repo = Repo(tmp_path_factory.mktemp("fork") / "repo", MINI)
    return {"repo": repo.path, "commit": repo.commit(FORK)}


def tree_of(path):
    project = project_loading.open_project(str(path))
    return ModelLoadingCode(project.git, project.series.tree)


@pytest.fixture
def tree(recipe, fork):
    return tree_of(recipe(source=fork))


def said(findings, level="error"):
    return " ".join(found.message for found in findings if found.level == level)


def judged(target, draft=None, args="", tree=None):
    given = {"t.gguf": target, "d.gguf": draft}
    models = (
        model_store.obtain_named_model(str(file.write(Path(name)))) for name, file in given.items() if file
    )
    return preflight.inspect_profile(ServerProfile("p", *models, args=tuple(args.split())), tree)


def ours(**dimensions):
    return model(**dimensions).set(arch__eps=1.0)


@pytest.mark.parametrize(
    ("make", "role", "words"),
    [
        (odd.projector, "projector", "is a multimodal projector"),
        (odd.adapter, "adapter", "is a LoRA adapter"),
        (odd.imatrix, "imatrix", "is an importance matrix"),
        (odd.control_vector, "control-vector", "is a control vector"),
        (odd.vocabulary, "vocabulary", "is a vocabulary without weights"),
        (odd.diffusion, "other", "is no language model"),
        (odd.mtp_head, "draft", "is a draft (mtp), not a target"),
        (odd.eagle3, "draft", "is a draft (eagle3), not a target"),
    ],
)
def test_a_file_that_is_no_whole_model(cli, recipe, fresh_home, make, role, words):
    file = make().write(Path("m.gguf"))
    alone = cli("inspect", file).exits(0)
    assert (alone["role"], words in alone["findings"][0]["message"]) == (role, True)
    path = recipe(models={"m": {"path": file}}, profiles={"p": {"target": "m"}})
    cli("inspect", file, "--against", path).exits(0 if role == "draft" else 6)
    assert words in cli("smoke", path).exits(6).error
    assert not (fresh_home / "workspaces").exists()


def test_an_mtp_block_is_shown(cli):
    answer = cli("inspect", model("hybrid").write(Path("m.gguf"))).exits(0)
    assert (answer["mtp_layers"], answer["role"], "mtp layers     1" in answer.said) == (1, "model", True)
    assert cli("inspect", model("hybrid").without("blk.2.").write(Path("m.gguf")))["mtp_layers"] == 0


@pytest.mark.parametrize(
    ("draft", "words"),
    [
        (model(vocab=410).token(399, "<x>"), "token 399 is '<x>' in the draft"),
        (model().set(tok__add_bos_token=False), "add_bos_token is False, and the target's is True"),
        (model().set(tok__bos_token_id=3), "BOS token is 3, and the target's is 1"),
        (model().set(tok__add_eos_token=True), "add_eos_token is True"),
        (model().bpe("llama-bpe"), "kind of vocabulary is BPE"),
        (model().padded(129), "vocabulary size is 529"),
        (model().padded(128).token(4, "<x>").set(tok__eos_token_id=3, tok__add_bos_token=True), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ordinary_drafts_vocabulary(cli, draft, words):
    answer = cli("inspect", model().write(Path("t.gguf")), "--draft", draft.write(Path("d.gguf")))
    assert answer.code == (6 if words else 0)
    assert (words or "d.gguf fits t.gguf") in answer["findings"][0]["message"]


def test_only_the_kind_that_compares_vocabularies_refuses_one():
    draft = model().set(tok__add_bos_token=False)
    assert said(judged(model(), draft, "--spec-type ngram-mod --spec-type draft-simple"))
    assert not said(judged(model(), draft, "--spec-type ngram-mod"))
    assert not said(judged(model(), draft, "--spec-type draft-ours"))
    override = "--override-kv a=int:1,tokenizer.ggml.add_bos_token=bool:true"
    assert not said(judged(model(), draft, f"--spec-type draft-simple {override}"))
    found = judged(model(), model("dflash").bpe("qwen2"), "--spec-type draft-dflash")
    assert (said(found), "not the same ones" in said(found, "warning")) == ("", True)


def test_a_tree_that_translates_between_vocabularies(recipe, tmp_path):
    repo = Repo(tmp_path / "older", MINI)
    commit = repo.commit({"common/arg.cpp": '{"--spec-replace"}'})
    older = tree_of(recipe(source={"repo": repo.path, "commit": commit}))
    found = judged(ours(), ours().bpe("qwen2"), "", older)
    assert (said(found), "translates" in said(found, "warning")) == ("", True)


@pytest.mark.parametrize(
    ("target", "draft", "kind", "words"),
    [
        (model("hybrid"), odd.mtp_head().set(tok__add_bos_token=False), "draft-mtp", ""),
        (model("hybrid").padded(200), odd.mtp_head(), "draft-mtp", ""),
        (model("hybrid", vocab=900), odd.mtp_head(), "draft-mtp", "vocabulary size is 400"),
        (model("hybrid"), odd.mtp_head(hidden=64), "draft-mtp", "hidden size is 64"),
        (model("hybrid"), odd.mtp_head(), "draft-simple", "draft-simple is not for d.gguf"),
        (model("hybrid"), model(), "draft-mtp", "d.gguf has 0"),
        (model("hybrid").without("blk.2."), None, "draft-mtp", "t.gguf has 0"),
        (model("hybrid"), model("dflash").set(arch__target_layers=[3]), "draft-dflash", "has 2 layers"),
        (model(), model(), "draft-dflash", "which is an ordinary model"),
        (model(), odd.projector(), "draft-simple", "is a multimodal projector"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_heads_and_kinds(target, draft, kind, words):
    errors = said(judged(target, draft, f"--spec-type {kind}"))
    assert words in errors if words else not errors


def test_a_dspark_draft_fills_its_whole_block():
    file = model("dflash").adding({"markov_w1.weight": (8,)})
    assert draft_compatibility.max_draft_length(gguf_header.read_header(file.write(Path("d.gguf")))) == 8
    assert (
        draft_compatibility.max_draft_length(
            gguf_header.read_header(file.set(arch__sample_from_anchor=False).write(Path("d.gguf")))
        )
        == 7
    )


def test_a_forks_types_are_read_from_its_source(cli, recipe, fork, tree):
    assert tree.types == {
        0: TreeTensorType("F32", None, None),
        42: TreeTensorType("Q2_0", 128, 34),
        43: TreeTensorType("OURS", None, None),
    }
    file = ours().adding({"blk.0.ffn_up.weight": Raw((128, 128), 43, 32, 9)}).write(Path("m.gguf"))
    path = recipe(source=fork)
    assert cli("inspect", file, "--against", path).exits(0)["types"]["OURS"] == 1


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (ours(), ""),
        (ours(architecture="heir"), ""),
        (ours().adding({"blk.0.ffn_up.weight": Raw((128, 128), 42, 128, 34)}), ""),
        (ours().adding({"blk.0.ffn_up.weight": Raw((128, 128), 42, 64, 18)}), "has 4,608 bytes, not 4,352"),
        (ours().adding({"rare.weight": Raw((128, 128), 42, 128, 17)}), "2,176 bytes before the file ends"),
        (ours().adding({"rare.weight": Raw((128, 64), 42, 64, 18)}), "rows of 64 weights"),
        (ours().bpe("vendor"), "pre-tokenizer 'vendor'"),
        (ours().set(tok__model=None), "has no tokenizer"),
        (model(architecture="heir"), "requires: heir.eps."),
        (ours().without("blk.2."), "requires: blk.2.ffn_up.weight."),
        (ours(vocab=401).adding({"token_embd.weight": (400, 128)}), "401 tokens, but 400 rows"),
        (ours().adding({"blk.2.nextn.enorm.weight": (128,)}), "has an MTP block that"),
        (ours(architecture="other").adding({"blk.2.nextn.enorm.weight": (128,)}), ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_forks_loader_asks(tree, file, words):
    errors = said(tree_support.check_loadable(gguf_header.read_header(file.write(Path("m.gguf"))), tree))
    assert words in errors if words else not errors


def test_what_a_forks_speculation_asks(tree):
    assert not said(judged(ours(), ours(), "--spec-type draft-ours", tree))
    assert "no --spec-type draft-theirs" in said(judged(ours(), ours(), "--spec-type draft-theirs", tree))
    assert "'qwen3' gives none" in said(judged(ours(), model("dflash"), "--spec-type draft-dflash", tree))


def test_adapters_and_projectors(tree):
    for name, file in (
        ("a", odd.adapter()),
        ("b", odd.adapter("llama")),
        ("p", odd.projector()),
    ):
        file.write(Path(name))
    assert not said(judged(ours(), None, "--lora a --mmproj a --mmproj p", tree))
    assert "b is for 'llama'" in said(judged(ours(), None, "--lora-scaled a:1,b:0.5", tree))
    assert "not a LoRA adapter" in said(judged(ours(), None, "--lora p", tree))
    assert "not a multimodal projector" in said(judged(ours(), None, "--mmproj a", tree))


def test_shards_that_do_not_belong_together(tmp_path):
    first = model().split(20).write(tmp_path / "m.gguf")
    second = tmp_path / "m-00002-of-00002.gguf"
    with pytest.raises(SmokeError, check=lambda error: error.id == "shard-not-first"):
        gguf_header.read_header(second)
    model().split(25).write(tmp_path / "other.gguf")
    (tmp_path / "other-00002-of-00002.gguf").rename(second)
    with pytest.raises(SmokeError, check=lambda error: error.id == "shards-mixed"):
        gguf_header.read_header(first)
    second.write_bytes(first.read_bytes())
    with pytest.raises(SmokeError, match="is not shard 2"):
        gguf_header.read_header(first)


def test_a_key_that_an_editor_wrote_twice(tmp_path):
    path = model().set(general__nbme="x").write(tmp_path / "m.gguf")
    path.write_bytes(path.read_bytes().replace(b"general.nbme", b"general.name"))
    with pytest.raises(SmokeError, match=r"the key general\.name 2 times"):
        gguf_header.read_header(path)
