"""Thin models: a fixture with fewer layers, and the thin copy of any GGUF file."""

from pathlib import Path

import gguf
import numpy as np
import oddfiles
import pytest

from buildtool.errors import UsageError
from buildtool.models import fixtures, ggml_types, gguf_header


def predicted(name):
    return fixtures.predict_header(fixtures.parse_fixture(name))


def shapes_and_types(header):
    return {tensor.name: (tensor.shape, tensor.type_id) for tensor in header.tensors}


def type_names(header):
    return {ggml_types.name_of(tensor.type_id) for tensor in header.tensors}


@pytest.fixture
def copy_of(cli):
    def make(path, *words):
        return gguf_header.read_header(Path(cli("fixture", "--like", path, *words).exits(0)["path"]))

    return make


@pytest.mark.parametrize("name", ["27b", "27b-q2_0", "35b_a3b"])
def test_a_thin_model_differs_from_the_real_size_only_in_its_layers(name):
    whole = predicted(name)
    thin = predicted(f"{name}+layers=4")
    changed_keys = {key for key in whole.metadata if thin.metadata[key] != whole.metadata[key]}
    assert changed_keys == {"general.name", f"{whole.architecture}.block_count"}
    assert (thin.trunk_layers, thin.mtp_layers, thin.architecture_value("ssm.group_count")) == (4, 1, 16)
    trunk = {name: value for name, value in shapes_and_types(thin).items() if not name.startswith("blk.4.")}
    assert trunk.items() <= shapes_and_types(whole).items()
    assert type_names(thin) == type_names(whole)
    assert sum(tensor.room for tensor in thin.tensors) < 4e9


@pytest.mark.parametrize(("layers", "own_layers"), [(1, 1), (4, 4), (8, 6)])
def test_a_thin_draft_reads_only_layers_of_a_thin_target_and_none_twice(layers, own_layers):
    draft = predicted(f"35b_a3b_dflash2+layers={layers}")
    target_layers = draft.architecture_value("target_layers")
    assert (len(target_layers), max(target_layers), draft.trunk_layers) == (
        min(8, layers),
        layers - 1,
        own_layers,
    )
    assert target_layers == sorted(set(target_layers))


def test_a_fixture_is_written_as_predicted(cli):
    written = gguf_header.read_header(Path(cli("fixture", "tiny_hybrid", "--layers", 2).exits(0)["path"]))
    expected = predicted("tiny_hybrid+layers=2")
    assert written.path.name == "tiny_hybrid-q4_k_m+layers=2.gguf"
    assert shapes_and_types(written) == shapes_and_types(expected)
    assert written.trunk_layers == expected.trunk_layers == 2


def test_all_its_layers_are_the_fixture_itself():
    assert fixtures.parse_fixture("dense+layers=6") == fixtures.parse_fixture("dense")


@pytest.mark.parametrize(
    "name", ["27b+layers=3", "27b+layers=65", "dense+layers=0", "dense+layers=", "dense+layers=x"]
)
def test_a_number_of_layers_that_the_kind_cannot_have(name):
    with pytest.raises(UsageError, check=lambda error: error.id == "fixture-layers-invalid"):
        fixtures.parse_fixture(name)


def test_a_copy_keeps_one_group_a_layer_more_and_the_mtp_block(copy_of, tmp_path):
    file = oddfiles.model("hybrid", layers=12, hybrid=oddfiles.shapes.HybridShape(6, 1, 1))
    file.set(arch__feed_forward_length=[128] * 12 + [96], arch__fork_only=0.5)
    original = gguf_header.read_header(file.write(tmp_path / "model.gguf"))
    copy = copy_of(original.path)

    changed = {key: value for key, value in copy.metadata.items() if value != original.metadata[key]}
    # The vocabulary has moved within the file.
    del changed["tokenizer.ggml.tokens"]
    assert changed == {"qwen35.block_count": 8, "qwen35.feed_forward_length": [128] * 7 + [96]}
    assert copy.has_tensor(r"blk\.5\.attn_q\.") and copy.has_tensor(r"blk\.7\.nextn\.eh_proj")
    assert not copy.has_tensor(r"blk\.8\.")
    assert list(copy.read_token_texts()) == list(original.read_token_texts())

    weights = {tensor.name: tensor.data for tensor in gguf.GGUFReader(copy.path).tensors}
    assert all(np.isfinite(values).all() and values.any() for values in weights.values())
    assert (weights["blk.0.ssm_a"] < 0).all()


def test_a_copy_has_the_types_of_layers_that_it_leaves_out(copy_of, tmp_path):
    file = oddfiles.model(layers=8)
    late = "blk.7.ffn_up.weight"
    file.tensors[late] = file.tensors[late].astype(np.float16)
    copy = copy_of(file.write(tmp_path / "model.gguf"), "--layers", 2)
    assert (copy.trunk_layers, type_names(copy)) == (2, {"F32", "F16"})


def test_a_header_alone_gives_the_same_copy(cli, copy_of, tmp_path):
    original = gguf_header.read_header(Path(cli("fixture", "dense").exits(0)["path"]))
    (tmp_path / "header.gguf").write_bytes(original.path.read_bytes()[: original.tensors[0].start])
    copy = copy_of(tmp_path / "header.gguf")
    assert copy == copy_of("fixture:dense")
    assert (copy.trunk_layers, type_names(copy)) == (5, {"F32", "Q4_K", "Q6_K"})


def test_a_copy_of_a_draft_fits_the_copy_of_its_target(copy_of, tmp_path):
    file = oddfiles.model("dflash", dflash=oddfiles.shapes.DFlashShape((1, 30, 61)))
    copy = copy_of(file.write(tmp_path / "draft.gguf"))
    assert (copy.trunk_layers, copy.architecture_value("target_layers")) == (1, [0, 2, 4])


@pytest.mark.parametrize("type_id", [142, ggml_types.BY_NAME["Q2_0"].id])
def test_weights_of_a_forks_own_type_are_copied(cli, copy_of, tmp_path, type_id):
    file = oddfiles.model(layers=3)
    name = "blk.1.ffn_up.weight"
    file.tensors[name] = oddfiles.Raw(shape=file.tensors[name].shape, type_id=type_id, block=128, size=34)
    path = file.write(tmp_path / "fork.gguf")
    (tensor,) = (tensor for tensor in gguf_header.read_header(path).tensors if tensor.name == name)
    content = bytearray(path.read_bytes())
    weights = np.random.default_rng(0).bytes(tensor.room)
    content[tensor.start : tensor.start + tensor.room] = weights
    path.write_bytes(content)

    copy = copy_of(path, "--layers", 2)
    (copied,) = (tensor for tensor in copy.tensors if tensor.name == name)
    assert copied.type_id == type_id
    assert copy.path.read_bytes()[copied.start : copied.start + copied.room] == weights

    path.write_bytes(content[: tensor.start])
    assert cli("fixture", "--like", path).exits(2).error_id == "fixture-like-needs-weights"


def test_what_has_no_thin_copy(cli, tmp_path):
    projector = oddfiles.projector().write(tmp_path / "mmproj.gguf")
    assert cli("fixture", "--like", projector).exits(2).error_id == "fixture-like-no-layers"
    assert cli("fixture", "--like", tmp_path / "absent.gguf").exits(6).error_id == "model-unreadable"
    for words in ((), ("dense", "--like", projector)):
        assert cli("fixture", *words).exits(2).error_id == "fixture-needs-name-or-like"
