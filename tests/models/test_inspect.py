import gguf
import numpy as np
import pytest
from support import MINI, Repo

NAMES = ("token_embd", "output", "fc", "blk.%d.attn_q")
TABLES = {
    "src/llama-arch.cpp": '{ LLM_ARCH_QWEN3, "qwen3" },\n{ LLM_ARCH_DFLASH, "dflash" },\n'
    + "".join(f'{{ LLM_TENSOR_X, "{name}" }},\n' for name in NAMES),
    "src/llama-model.cpp": 'if (name == "skipped.weight") {}\n',
    "ggml/include/ggml.h": "enum {\n    GGML_TYPE_F32 = 0,\n    GGML_TYPE_COUNT = 142,\n};\n",
}


@pytest.fixture
def model(tmp_path):
    def write(name, arch="qwen3", tensors=(), type_id=0, tokens=range(300), **keys):
        writer = gguf.GGUFWriter(tmp_path / name, arch)
        for key, value in {"embedding_length": 64, "block_count": 4, **keys}.items():
            (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{arch}.{key}", value)
        writer.add_token_list([str(token) for token in tokens])
        for tensor in ("blk.0.attn_q.weight", *tensors):
            writer.add_tensor(tensor, np.ones((2, 8), np.float32), raw_dtype=type_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return name

    return write


@pytest.fixture
def against(recipe, tmp_path):
    repo = Repo(tmp_path / "upstream", MINI)
    source = {"repo": repo.path, "commit": repo.commit(TABLES)}
    return lambda **keys: recipe(source=source, **keys)


def levels(answer):
    return sorted({finding["level"] for finding in answer["findings"]})


def test_what_a_file_is(cli):
    answer = cli("inspect", "fixture:moe", "--draft", "fixture:dflash2").exits(0)
    assert (answer["architecture"], answer["tensors"], answer["shards"], answer["draft_kind"]) == (
        "qwen3moe",
        75,
        1,
        None,
    )
    assert sum(answer["types"].values()) == 75
    assert (answer["draft"]["draft_kind"], answer["draft"]["block_size"]) == ("dflash2", 8)
    assert levels(answer) == ["ok", "unknown"]


@pytest.mark.parametrize(
    ("draft", "args", "words"),
    [
        ({"tokens": range(500)}, "", "vocabulary size is 500, and the target's is 300"),
        ({"tokens": range(1, 301)}, "", "not the same ones"),
        ({"arch": "dflash", "embedding_length": 128}, "", "hidden size is 128, and the target's is 64"),
        ({"arch": "dflash", "target_layers": [1, 9]}, "", "layer 9, and the target has 4 layers"),
        ({"arch": "dflash-draft"}, "", "architecture 'dflash-draft' of d.gguf. Only forks use that name"),
        ({"arch": "qwen9"}, "", "architecture 'qwen9' of d.gguf. The tree is too old"),
        ({"type_id": 142}, "", "no tensor type 142, which d.gguf uses. The tree is too old"),
        (
            {"arch": "dflash", "tensors": ["selector_hidden.weight"]},
            "",
            "claims 1. The 1 unclaimed: selector_hidden.weight These are DFlash2's",
        ),
        (
            {"arch": "dflash", "tensors": ["blk.0.vendor.weight"]},
            "",
            "unclaimed: blk.0.vendor.weight The file has tensors",
        ),
        (None, "--spec-type draft-mtp", "needs at least 1 MTP layer, and t.gguf has 0"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_certain_to_fail_does_so_before_a_build(cli, model, against, fresh_home, draft, args, words):
    models = {"t": {"path": model("t.gguf")}, "d": {"path": model("d.gguf", **(draft or {}))}}
    path = against(models=models, profiles={"p": {"target": "t", "draft": draft and "d", "args": args}})
    for command in ("smoke", "verify"):
        assert words in cli(command, path).exits(6).error
    assert not (fresh_home / "workspaces").exists()
    if draft:
        assert words in cli("inspect", "t.gguf", "--draft", "d.gguf", "--against", path).exits(6).error


def test_the_patched_tree_is_the_one_that_counts(cli, model, against, patches):
    words = ("inspect", model("m.gguf", "qwen9"), "--against")
    cli(*words, against()).exits(6)
    patches._read = TABLES.get
    patches.replace("arch", "src/llama-arch.cpp", '"qwen3"', '"qwen9"')
    assert levels(cli(*words, against()).exits(0)) == ["ok", "unknown"]


def test_what_the_source_cant_settle_is_not_called_certain(cli, model, against, recipe):
    assert levels(
        cli("inspect", model("m.gguf", tensors=["skipped.weight"]), "--against", against()).exits(0)
    ) == ["unknown"]
    assert levels(cli("inspect", model("m.gguf", "qwen9"), "--against", recipe()).exits(0)) == ["unknown"]


@pytest.mark.compile
def test_a_draft_length_that_is_clamped(cli, recipe):
    words = (
        "--target",
        "fixture:dense",
        "--draft",
        "fixture:dflash",
        "--",
        "--spec-type",
        "x",
        "--spec-draft-n-max",
    )
    assert "clamped to 7" in cli("smoke", recipe(), *words, 8).exits(0).said
    assert "clamped" not in cli("smoke", recipe(), *words, 7).exits(0).said
