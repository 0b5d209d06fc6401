# Ornith 1.5 35B A3B with a DFlash2 draft on one RTX 3090, after a public deployment.
#
# We have not built this commit or run these models. The flags are checked only against the default pin's server.
# You supply: the two GGUF files in ~/models, and CUDA 12.0 (or remove cuda_toolkit).
# Its author had 58 MiB of VRAM left. With several cards, choose one with CUDA_VISIBLE_DEVICES.
schema: 1
source:
  repo: https://github.com/ggml-org/llama.cpp
  pr: 27342
  commit: 2f3923bc81346046aa5765dda15fb28497f49ac6
build:
  arch: [86]
  cuda_toolkit: "12.0"
  cmake: {LLAMA_CURL: OFF}
models:
  target:
    path: ~/models/Ornith-1.5-35B-A3B-Abliterated-Q4_K_M.gguf
    sha256: a07f299e83a398b5078c1cb8ab4ec96333c8ea9d10d0cb479cb073056fedd3d0
  draft:
    path: ~/models/Ornith-1.5-35B-A3B-jzinno_DFlash2-BF16.gguf
    sha256: e2713e376ac5e5f1ec06a9d0a57351bb603a3130a84e385c072ffd8dbe307af0
profiles:
  default:
    target: target
    draft: draft
    args: >-
      -c 160000 -np 1 -ngl 99 -fa on -ctk q8_0 -ctv q8_0 -b 1024 -ub 128 -t 1 --threads-http 1
      --fit off --no-mmproj --metrics
      --spec-type draft-dflash -ngld all --spec-draft-n-max 7 --spec-draft-n-min 0 --spec-draft-p-min 0
    expect:
      loader: {block_size: 16, mask_token_id: 248077, n_extract: 8}
