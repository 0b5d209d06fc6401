"""Tiny real models that a test can alter before they are written, as converters and other tools do."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from buildtool.models.fixtures import Fixture, shapes, writer
from buildtool.models.fixtures.vocabulary import add_sentence_pieces

_DENSE = shapes.FixtureShape(
    "qwen3", 3, vocab=400, heads=2, kv_heads=1, head=64, hidden=128, feed_forward=128
)
SHAPES = {
    "dense": _DENSE,
    "llama": replace(_DENSE, architecture="llama"),
    "hybrid": replace(_DENSE, architecture="qwen35", layers=2, hybrid=shapes.HybridShape(2, 1, 1)),
    "dflash": replace(_DENSE, architecture="dflash", layers=1, dflash=shapes.DFlashShape((1, 2))),
    "dflash2": replace(_DENSE, architecture="dflash", layers=1, dflash=shapes.DFlashShape((1, 2), 8, 64, 8)),
}


@dataclass(frozen=True)
class Raw:
    """A tensor of zeros in a type that has `size` bytes for each `block` weights."""

    shape: tuple[int, ...]
    type_id: int
    block: int
    size: int


@dataclass
class File:
    keys: dict
    tensors: dict
    shard_size: int = 0  # in tensors

    def set(self, **values):
        """Set or, for None, remove keys. In a name, __ is a dot, `arch` the architecture and `tok` the tokenizer."""
        for name, value in values.items():
            head, *rest = name.split("__")
            heads = {"arch": self.keys.get("general.architecture"), "tok": "tokenizer.ggml"}
            self.keys[".".join([heads.get(head, head), *rest])] = value
        return self

    def without(self, *parts):
        self.tensors = {
            name: data for name, data in self.tensors.items() if not any(p in name for p in parts)
        }
        return self

    def adding(self, tensors):
        self.tensors |= {
            name: np.ones(data, np.float32) if isinstance(data, tuple) else data
            for name, data in tensors.items()
        }
        return self

    def token(self, number, text):
        self.keys["tokenizer.ggml.tokens"][number] = text
        return self

    def bpe(self, pre, **values):
        """Give it a byte-level vocabulary of the same size."""
        size, letters = len(self.keys["tokenizer.ggml.tokens"]), list(gguf.vocab.bytes_to_unicode().values())
        tokens = ["<unk>", "<s>", "</s>", "<mask>", *letters, "ab", *(f"w{n}" for n in range(size))][:size]
        kinds = [3] * 4 + [1] * (size - 4)
        self.set(tok__model="gpt2", tok__pre=pre, tok__tokens=tokens, tok__token_type=kinds)
        return self.set(tok__merges=["a b"], tok__scores=None).set(**values)

    def padded(self, count):
        """Lengthen the vocabulary with tokens that are never chosen."""
        size = len(self.keys["tokenizer.ggml.tokens"])
        self.keys["tokenizer.ggml.tokens"] += [f"[PAD{size + n}]" for n in range(count)]
        self.keys["tokenizer.ggml.token_type"] += [gguf.TokenType.UNUSED] * count
        self.keys["tokenizer.ggml.scores"] += [-1e4] * count
        for name in self.tensors.keys() & {"token_embd.weight", "output.weight"}:
            self.tensors[name] = np.pad(self.tensors[name], ((0, count), (0, 0)))
        return self

    def tied(self):
        del self.tensors["output.weight"]
        return self

    def split(self, size):
        self.shard_size = size
        return self

    def write(self, path):
        """Write the file, and return its path or its first shard's."""
        keys = {key: value for key, value in self.keys.items() if value is not None}
        out = gguf.GGUFWriter(path, "", split_max_tensors=self.shard_size)
        out.kv_data[0].clear()
        out.data_alignment = keys.get("general.alignment", 32)
        for key, value in keys.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            out.add_key_value(key, value, kind)
        for name, data in self.tensors.items():
            if isinstance(data, Raw):
                zeros = np.zeros(np.prod(data.shape) // data.block * data.size, np.int8)
                out.add_tensor(name, zeros, raw_shape=data.shape, raw_dtype=data.type_id)
            else:
                out.add_tensor(name, data)
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()
        out.close()
        return Path(out.format_shard_names(path)[0])


def model(kind="dense", **dimensions):
    shape = replace(SHAPES[kind], **dimensions)
    described = gguf.GGUFWriter(None, shape.architecture)
    writer.add_metadata(described, Fixture("dense", "F32"), shape)
    add_sentence_pieces(described, shape.vocab)
    tensors = {
        weight.name: writer.draw_values(weight, np.random.default_rng(zlib.crc32(weight.name.encode())))
        for weight in shapes.list_tensors(shape, shape.vocab)
    }
    return File({key: held.value for key, held in described.kv_data[0].items()}, tensors)


def mtp_head(**dimensions):
    """A hybrid's MTP block in a file of its own."""
    return model("hybrid", **dimensions).without("blk.0.", "blk.1.")


def eagle3(target_hidden=128):
    file = model(architecture="eagle3", layers=1).without("_q_norm", "_k_norm", "token_embd", "output.weight")
    file.set(arch__target_layers=[0, 1, 2], arch__target_hidden_size=target_hidden)
    wide = {
        "blk.0.attn_q.weight": (128, 256),
        "blk.0.attn_k.weight": (64, 256),
        "blk.0.attn_v.weight": (64, 256),
    }
    rest = {"blk.0.attn_output.weight": (128, 128), "blk.0.attn_norm_2.weight": (128,)}
    return file.adding({"fc.weight": (128, 3 * target_hidden), **wide, **rest})


def projector():
    keys = {"general.architecture": "clip", "general.type": "mmproj", "clip.has_vision_encoder": True}
    return File(keys, {}).adding({"mm.0.weight": (8, 8), "v.blk.0.attn_q.weight": (8, 8)})


def adapter(architecture="qwen3"):
    keys = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    pair = {"blk.0.attn_q.weight.lora_a": (4, 128), "blk.0.attn_q.weight.lora_b": (128, 4)}
    return File(keys | {"adapter.lora.alpha": 0.001}, {}).adding(pair)


def imatrix():
    keys = {"general.type": "imatrix", "imatrix.chunk_count": 1}
    return File(keys, {}).adding({"blk.0.attn_q.weight.in_sum2": (128,), "blk.0.attn_q.weight.counts": (1,)})


def control_vector():
    keys = {"general.architecture": "controlvector", "controlvector.model_hint": "qwen3"}
    return File(keys, {}).adding({"direction.1": (128,)})


def vocabulary():
    return model().without("")


def diffusion():
    return File({"general.architecture": "flux"}, {}).adding({"img_in.weight": (8, 8)})
