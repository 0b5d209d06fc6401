# The shipped series with the patches of candidates/ added, or in place of their namesakes. Those are not shipped,
# since none has run on a card. docs/performance.md says what is known of each.
schema: 1
extends: upstream
patches:
  - candidates/0001-input-layer-offload.patch
  - ../patches/fastfork/0002-ggml-stage-graph-inputs-asynchronously.patch
  - candidates/0003-cuda-add-a-structure-of-arrays-q2-0-matvec-kernel.patch
  - ../patches/fastfork/0004-cuda-dispatch-q2-0-matvec-to-the-soa-kernel.patch
  - ../patches/fastdraft/0005-cuda-read-a-quantized-KV-cache-in-place-in-MMA-attention.patch
  - candidates/0006-common-give-top-k-a-shortlist-of-the-vocabulary.patch
  - candidates/0007-kv-cache-fill-the-attention-mask-by-ranges.patch
  - ../patches/fastdraft/0008-llama-keep-separate-graphs-for-DFlash2-blocks-and-injections.patch
  - candidates/0009-cuda-multiply-Q2_0-by-4-to-8-columns-on-tensor-cores.patch
  - ../patches/fastdraft/0010-cuda-quantize-an-activation-once-for-all-its-products.patch
  - ../patches/fastdraft/0011-cuda-store-convolution-states-with-one-kernel.patch
  - candidates/0012-llama-pin-the-experts-that-are-in-host-memory.patch
  - candidates/0013-cuda-copy-experts-while-they-are-multiplied.patch
  - candidates/0014-llama-reserve-a-DFlash2-drafts-buffer-for-a-block.patch
  - candidates/0015-ggml-limit-the-memory-for-attentions-FP16-copy.patch
  - candidates/0016-llama-keep-uploaded-experts-in-idle-compute-memory.patch
  - candidates/0017-ggml-lay-out-a-graph-while-the-one-before-it-runs.patch
  - candidates/0018-llama-queue-a-DFlash-injection-behind-the-target.patch
  - candidates/0019-llama-keep-a-DFlash2-blocks-graph-between-steps.patch
  - candidates/0020-cuda-compute-a-gate-with-one-kernel.patch
  - candidates/0021-cuda-compute-a-sum-and-its-norm-with-one-kernel.patch
  - candidates/0022-cuda-fuse-a-DFlash2-drafts-convolution.patch
models:
  hybrid-moe: {fixture: hybrid_moe}
  hybrid-draft: {fixture: hybrid_dflash2}
profiles:
  # With 56 tokens, the products of these experts fill the waves of cards with 82, 84, 128, 132 or 170 multiprocessors.
  # The long context leaves the compute buffers with idle memory for the experts.
  experts-on-host:
    target: hybrid-moe
    draft: hybrid-draft
    args: >-
      -c 32768 -t 1 -np 2 --kv-unified -ub 56 -fa on -ngl 99 -ngld 99 --n-cpu-moe 2 -ctk q8_0 -ctv q8_0
      --repeat-penalty 1.1 --repeat-last-n 256 --spec-type draft-dflash --spec-draft-n-max 4
    env:
      LLAMA_PIN_EXPERTS: "1"
      GGML_CUDA_MMQ_EXPERTS: "1"
      LLAMA_DFLASH_RESERVE: "1"
      LLAMA_EXPERT_STASH: "1"
      GGML_SCHED_EARLY_LAYOUT: "1"
      LLAMA_DFLASH_QUEUE: "1"
      LLAMA_DFLASH_KEEP_GRAPH: "1"
      GGML_CUDA_GATE_FUSION: "1"
      GGML_CUDA_ADD_NORM_FUSION: "1"
      GGML_CUDA_DFLASH_CONV_FUSION: "1"
  # Attention's FP16 copy of this context is larger than the room for it, so a deep prompt reads the cache in place.
  limited-scratch:
    target: hybrid-moe
    draft: hybrid-draft
    args: >-
      -c 32768 -t 1 -np 1 -ub 40 -fa on -ngl 99 -ngld 99 -ctk q8_0 -ctv q8_0
      --spec-type draft-dflash --spec-draft-n-max 4
    env: {GGML_SCHED_LIMIT_SCRATCH: "1"}
verify:
  reach: any  # the default recipe's profiles reach the rest
