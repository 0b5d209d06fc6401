# The default recipe: all shipped sets of patches on the default pin, checked on generated models
# with each switch on and off. A profile that sets a patch's switch to 1 must show that the patch ran.
# The patches change no CPU kernel, so each profile has one thread, which lets several run side by side.
schema: 1
extends: upstream.yaml
patches:
  - ../patches/fastfork
  - ../patches/fastdraft
  - ../patches/fastprompt
models:
  dense: {fixture: dense}
  draft: {fixture: draft}
  biased: {fixture: biased}
  biased-draft: {fixture: biased_draft}
  hybrid: {fixture: hybrid}
  hybrid-moe: {fixture: hybrid_moe}
  hybrid-draft: {fixture: hybrid_dflash2}
profiles:
  q2_0:
    target: biased
    args: -c 2048 -t 1 -ub 64 -fa on -ngl 99
  q4_k_m-draft:
    target: dense
    draft: draft
    args: -c 2048 -t 1 -ub 128 -fa on -ngl 99 -ngld 99 --spec-type draft-simple --spec-draft-n-max 4 --spec-draft-p-min 0
  q2_0-draft:
    target: biased
    draft: biased-draft
    args: -c 2048 -t 1 -ub 64 -fa on -ngl 99 -ngld 99 --spec-type draft-simple --spec-draft-n-max 4 --spec-draft-p-min 0
    env: {GGML_CUDA_Q2_MMA: "1"}
  hybrid-draft:
    target: hybrid
    draft: hybrid-draft
    args: >-
      -c 2048 -t 1 -np 1 -ub 64 -fa on -ngl 99 -ngld 99 -ctk q4_0 -ctv q4_0 --presence-penalty 1.5
      --spec-type draft-dflash --spec-draft-n-max 4
    env:
      GGML_CUDA_FA_IN_PLACE: "1"
      LLAMA_SAMPLER_SHORTLIST: "1"
      LLAMA_KV_MASK_FILL: "1"
      LLAMA_DFLASH_GRAPHS: "1"
      GGML_CUDA_SRC1_REUSE: "1"
      GGML_CUDA_CONV_STATE_FUSION: "1"
      LLAMA_DFLASH_RESERVE: "1"
      LLAMA_DFLASH_QUEUE: "1"
      LLAMA_DFLASH_KEEP_GRAPH: "1"
      GGML_SCHED_LIMIT_SCRATCH: "1"
      GGML_SCHED_EARLY_LAYOUT: "1"
      GGML_CUDA_GATE_FUSION: "1"
      GGML_CUDA_ADD_NORM_FUSION: "1"
      GGML_CUDA_DFLASH_CONV_FUSION: "1"
  hybrid-moe-draft:
    target: hybrid-moe
    draft: hybrid-draft
    args: >-
      -c 2048 -t 1 -np 1 -ub 64 -fa on -ngl 99 -ngld 99 -ctk q8_0 -ctv q8_0
      --spec-type draft-dflash --spec-draft-n-max 7
  hybrid-slots-mtp:
    target: hybrid
    args: >-
      -c 2048 -t 1 -np 2 --kv-unified -ub 64 -fa on -ngl 99 -ctk q4_0 -ctv q4_0 -ctkd q8_0 -ctvd q8_0
      --spec-type draft-mtp --spec-draft-n-max 3
verify:
  tokens: 24
  variants:
    - GGML_CUDA_Q2_SOA: "1"
      LLAMA_INPUT_OFFLOAD: "1"
      GGML_SCHED_ASYNC_INPUTS: "1"
      GGML_CUDA_FA_IN_PLACE: "2"
      LLAMA_PIN_EXPERTS: "1"
      GGML_CUDA_MMQ_EXPERTS: "1"
      LLAMA_EXPERT_STASH: "1"
      GGML_CUDA_MMQ_AHEAD: "1"
      GGML_CUDA_MMVQ_EXPERTS: "1"
    - GGML_CUDA_Q2_SOA: "0"
      LLAMA_INPUT_OFFLOAD: "0"
      GGML_SCHED_ASYNC_INPUTS: "0"
      GGML_CUDA_FA_IN_PLACE: "0"
      LLAMA_SAMPLER_SHORTLIST: "0"
      LLAMA_KV_MASK_FILL: "0"
      LLAMA_DFLASH_GRAPHS: "0"
      GGML_CUDA_Q2_MMA: "0"
      GGML_CUDA_SRC1_REUSE: "0"
      GGML_CUDA_CONV_STATE_FUSION: "0"
      LLAMA_PIN_EXPERTS: "0"
      GGML_CUDA_MMQ_EXPERTS: "0"
      LLAMA_DFLASH_RESERVE: "0"
      GGML_SCHED_LIMIT_SCRATCH: "0"
      LLAMA_EXPERT_STASH: "0"
      GGML_SCHED_EARLY_LAYOUT: "0"
      LLAMA_DFLASH_QUEUE: "0"
      LLAMA_DFLASH_KEEP_GRAPH: "0"
      GGML_CUDA_GATE_FUSION: "0"
      GGML_CUDA_ADD_NORM_FUSION: "0"
      GGML_CUDA_DFLASH_CONV_FUSION: "0"
      GGML_CUDA_MMQ_AHEAD: "0"
      GGML_CUDA_MMVQ_EXPERTS: "0"
