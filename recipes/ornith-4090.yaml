# Ornith 1.5 35B with a DFlash2 draft on an RTX 4090, after a public deployment.
#
# We have not built this tag or run these models. Its author gives build 11541 as commit c094ce598, which we
# could not find; other sources give b11541 as f2918cabb. The default pin's server accepts these flags
# except -ctr and -cts.
# You supply: the two GGUF files in ~/models, and the commit if you know a better one.
schema: 1
source:
  repo: https://github.com/ggml-org/llama.cpp
  tag: b11541
build:
  arch: [89]
models:
  target:
    path: ~/models/Ornith-1.5-35B-Q4_K_M.gguf
  draft:
    path: ~/models/ornith-dflash2-q4_0.gguf
    sha256: 0b3bd6726ac1f321df5f3b780c4645a0602c2dbfbf2147f221cb6b10baa47aec
profiles:
  one-stream:
    target: target
    draft: draft
    args: >-
      -c 160000 -ngl 88 -ctk q4_0 -ctv q4_0 -ctr f16 -cts f16 -ub 256
      --spec-type draft-dflash --spec-draft-n-min 4 --spec-draft-n-max 4 -ctkd q8_0 -ctvd q8_0
      --spec-draft-backend-sampling
    expect: &draft
      loader: {block_size: 16, n_extract: 8}
  # No -c here: a shared pool smaller than the two prompts together admits both requests, then fails both.
  two-streams:
    target: target
    draft: draft
    args: >-
      --kv-unified-per-slot 160000 --parallel 2 --kv-unified --n-cpu-moe 4
      -ngl 98 -ctk q4_0 -ctv q4_0 -ctr f16 -cts f16 -ub 256
      --spec-type draft-dflash --spec-draft-n-min 4 --spec-draft-n-max 4 -ctkd q8_0 -ctvd q8_0
      --spec-draft-backend-sampling
    expect: *draft
