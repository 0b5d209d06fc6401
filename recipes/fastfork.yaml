# The default recipe: the fastfork patches on the default pin, checked on generated models
# with each switch unset, on and off.
schema: 1
extends: upstream.yaml
patches:
  - ../patches/fastfork
models:
  dense: {fixture: dense}
  draft: {fixture: draft}
  biased: {fixture: biased}
  biased-draft: {fixture: biased_draft}
profiles:
  q2_0:
    target: biased
    args: -c 2048 -ub 64 -fa on -ngl 99
  q4_k_m-draft:
    target: dense
    draft: draft
    args: -c 2048 -ub 128 -fa on -ngl 99 -ngld 99 --spec-type draft-simple --spec-draft-n-max 4 --spec-draft-p-min 0
  q2_0-draft:
    target: biased
    draft: biased-draft
    args: -c 2048 -ub 64 -fa on -ngl 99 -ngld 99 --spec-type draft-simple --spec-draft-n-max 4 --spec-draft-p-min 0
verify:
  variants:
    - {GGML_CUDA_Q2_SOA: "1"}
    - {GGML_CUDA_Q2_SOA: "1", LLAMA_INPUT_OFFLOAD: "1", GGML_SCHED_ASYNC_INPUTS: "1"}
    - {GGML_CUDA_Q2_SOA: "0", LLAMA_INPUT_OFFLOAD: "0", GGML_SCHED_ASYNC_INPUTS: "0"}
