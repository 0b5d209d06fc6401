"""Compiles only the CUDA kernels that a recipe's models call.

A cut build keeps:

- matrix products for the tensor types of the targets, the drafts and any GGUF in `args`, and for the KV types
  unless `-fa on` is given;
- flash attention for the models' head sizes, GQA ratios and KV types, with the tile kernels for arch 70 and older
  and for unusual head sizes;
- attention that is unpadded, unmasked, sparse, soft-capped or with ALiBi, and sums and products of 16-bit
  activations, for any architecture but qwen3, qwen3moe, qwen35, qwen35moe and dflash;
- products of unquantized experts, for those other architectures and for a model or an adapter that has such
  experts;
- state-space, RWKV and indexer layers for models that have such tensors, which a delta net doesn't;
- image, sound and training operations for a profile with a projector, or if the tree's own models call them;
- all of attention for a profile with a projector;
- whatever is not recognised, such as a fork's own types and head sizes, or a launcher that was renamed.

It never keeps AMD's variants, or tile widths that the tree lists for no NVIDIA card. The cut is made after the
patches, and is recorded in kernels.json beside the programs. It has no effect on a CPU build.

Small files are also compiled in groups, and a group that doesn't compile as one unit is split from then on. Code
that no request runs, such as reading flags, gets -O1. So does the library for images and sound, unless a profile
has a projector.
"""
