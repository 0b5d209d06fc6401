# The fastfork patches on a real vision model: SmolVLM 256M, with its projector (Hugging Face, Apache 2.0).
# The first run downloads 0.5 GB and converts it, which needs buildtool's `convert` extra.
schema: 1
extends: upstream.yaml
patches:
  - ../patches/fastfork
models:
  target:
    hf: HuggingFaceTB/SmolVLM-256M-Instruct
    revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
    quant: Q8_0
  projector:
    hf: HuggingFaceTB/SmolVLM-256M-Instruct
    revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
    part: projector
profiles:
  default:
    target: target
    projector: projector
    # Without the limit, every image is enlarged to as many as 16 tiles, each of which takes a CPU seconds.
    args: --image-max-tokens 64 -c 2048 -np 1 -ub 128 -ngl 99 -fa on
