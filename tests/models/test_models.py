import gguf
import numpy as np
import pytest

from buildtool.errors import UsageError
from buildtool.models import draft_compatibility, fixtures, ggml_types, gguf_header, model_store
from buildtool.models.fixtures import quant_blocks, shapes, writer
from buildtool.recipe.schema import Model


def fixture(name):
    return model_store.obtain_model(Model(fixture=name)).header


@pytest.fixture
def refused(cli, recipe, fresh_home, shared_work, monkeypatch):
    """The error for a model, which must come before anything is compiled."""
    shared_work.install(monkeypatch)

    def call(**model):
        answer = cli("verify", recipe(models={"m": model}, profiles={"p": {"target": "m"}})).exits(6)
        assert not (fresh_home / "workspaces").exists()
        return f"[{answer.error_id}] {answer.error}"

    return call


def test_the_header_agrees_with_the_gguf_package():
    ours = fixture("moe")
    theirs = gguf.GGUFReader(ours.path).tensors
    assert [(t.name, t.shape, t.type_id) for t in ours.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type) for t in theirs
    ]
    assert (
        ours.architecture,
        ours.architecture_value("attention.key_length"),
        ours.architecture_value("expert_count"),
    ) == (
        "qwen3moe",
        256,
        8,
    )


def test_type_sizes_agree_with_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind.name != "Q8_1":  # never in a file, and the package has its size wrong
            assert ggml_types.BY_ID[kind][1:] == (kind.name, *sizes)


def test_dflash_drafts():
    first, second = fixture("dflash"), fixture("dflash2")
    assert (len(first.tensors), first.draft_kind) == (58, "dflash")
    assert (len(second.tensors), second.draft_kind) == (81, "dflash2")


@pytest.mark.parametrize(
    ("name", "count", "gigabytes"),
    [
        ("27b", 866, 17),
        ("27b-q2_0", 866, 8),
        ("35b_a3b", 753, 21),
        ("27b_dflash2", 81, 2),
        ("35b_a3b_dflash2", 96, 1),
    ],
)
def test_full_size_fixtures_have_the_real_models_tensors(name, count, gigabytes):
    parsed = fixtures.parse_fixture(name)
    weights = list(shapes.list_tensors(shapes.SHAPES[parsed.kind], parsed.vocab))
    kinds = [ggml_types.BY_NAME[writer.choose_type(weight, parsed)] for weight in weights]
    size = sum(np.prod(w.shape) // kind.block * kind.size for w, kind in zip(weights, kinds, strict=True))
    assert (parsed.vocab, len(weights), round(size / 1e9)) == (248320, count, gigabytes)
    assert "+" not in str(parsed)


@pytest.mark.parametrize("name", ["hybrid", "hybrid_moe"])
def test_a_hybrid_has_the_types_of_a_real_file_and_no_tied_logits(name):
    model = fixture(name)
    assert {ggml_types.name_of(t.type_id) for t in model.tensors} == {"F32", "Q4_K", "Q5_K", "Q6_K", "Q8_0"}
    assert (
        model.architecture_value("attention.key_length"),
        model.architecture_value("nextn_predict_layers"),
    ) == (256, 1)
    assert [
        found.level
        for found in draft_compatibility.check_with_usual_spec_type(model, fixture("hybrid_dflash2"), None)
    ] == [
        "ok",
        "unknown",
    ]
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model.path).tensors}
    assert len({row.tobytes() for row in tensors["output.weight"].data}) == 2001
    mixing = tensors["blk.0.attn_qkv.weight"]  # Q5_K, whose blocks are random
    assert 0.5 < gguf.quants.dequantize(mixing.data, mixing.tensor_type).std() * 2048**0.5 < 2


def test_a_fixture_depends_on_its_seed_alone(tmp_path):
    for name, seed in (("a", 0), ("b", 1)):
        writer.write_fixture(fixtures.Fixture("draft", "Q2_0", seed=seed), tmp_path / name)
    stored = fixture("draft-q2_0").path.read_bytes()
    assert stored == (tmp_path / "a").read_bytes()
    assert stored[-4096:] != (tmp_path / "b").read_bytes()[-4096:]


@pytest.mark.parametrize("name", sorted(set(fixtures.EMBEDDINGS) - {"Q1_0", "Q2_0", "F8_E4M3"}))
def test_blocks_decode_to_sane_weights(name):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((16, 256), dtype=np.float32)
    data = quant_blocks.encode_weights(weights, name, rng).reshape(16, -1)
    decoded = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name])
    assert 0.2 < decoded.std() < 5
    if name in ("Q4_K", "Q6_K"):
        assert np.abs(decoded - weights).mean() < {"Q4_K": 0.08, "Q6_K": 0.02}[name]


def test_q2_0_uses_all_four_codes():
    rng = np.random.default_rng(0)
    data = quant_blocks.encode_weights(rng.standard_normal((16, 256), dtype=np.float32), "Q2_0", rng).reshape(
        -1, 18
    )
    assert set((data[:, 2:] & 3).flat) == {0, 1, 2, 3}


@pytest.mark.parametrize("name", ["huge", "dense-q9", "dense+seed=x", "dense+vocab=5", "dense+colour=1"])
def test_unknown_fixtures(name):
    with pytest.raises(UsageError, check=lambda error: error.id == "fixture-unknown"):
        fixtures.parse_fixture(name)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "[model-empty]"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "[model-is-lfs-pointer]"),
        (lambda data: b"<!doctype html>", "[model-is-html]"),
        (lambda data: data[:1000], "[model-header-truncated]"),
        (lambda data: data[:-1], "[model-truncated]"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "past the limit"),
    ],
)
def test_files_that_are_no_model(refused, tmp_path, damage, words):
    (tmp_path / "m.gguf").write_bytes(damage(fixture("draft").path.read_bytes()))
    assert words in refused(path="m.gguf")


def test_a_wrong_checksum(refused):
    assert "[model-checksum-mismatch]" in refused(fixture="draft", sha256="0" * 64)


def test_shards(refused, tmp_path):
    split = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=1)
    for name in "ab":
        split.add_tensor(name, np.ones(8, np.float32))
    split.write_header_to_file()
    split.write_kv_data_to_file()
    split.write_tensors_to_file()
    split.close()
    first, second = sorted(tmp_path.glob("*.gguf"))
    assert [tensor.name for tensor in gguf_header.read_header(first).tensors] == ["a", "b"]
    (tmp_path / "joined.gguf").write_bytes(first.read_bytes() + second.read_bytes())
    assert "[shards-concatenated]" in refused(path="joined.gguf")
    second.unlink()
    assert "Shard 2 of 2 is missing" in refused(path=first)
