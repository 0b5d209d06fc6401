# The fastfork patches on real weights: SmolLM2 360M, with 135M as its draft (Hugging Face, Apache 2.0).
# The first run downloads 1 GB and converts it, which needs buildtool's `convert` extra.
schema: 1
extends: upstream.yaml
patches:
  - ../patches/fastfork
models:
  target:
    hf: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: a10cc1512eabd3dde888204e902eca88bddb4951
    quant: Q8_0
  draft:
    hf: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    quant: Q8_0
profiles:
  default:
    target: target
    draft: draft
    args: --spec-type draft-simple --spec-draft-n-max 4 --spec-draft-p-min 0.6 -c 2048 -ub 128 -ngl 99 -ngld 99 -fa on
    expect:
      min_acceptance: 0.5
verify:
  variants:
    - {LLAMA_INPUT_OFFLOAD: "1"}
    - {LLAMA_INPUT_OFFLOAD: "0", GGML_SCHED_ASYNC_INPUTS: "0"}
