# ornith-4090 with all shipped sets of patches, as docs/performance.md measures them.
#
# They are written for the default pin, which takes the place of the tag. It has no -ctr or -cts, so they are
# left out, and the server may take more VRAM.
schema: 1
extends: ornith-4090.yaml
source:
  repo: https://github.com/ggml-org/llama.cpp
  commit: f5e6915c28f10330885fcb9243a93ae98d3115ab
patches:
  - ../patches/fastfork
  - ../patches/fastdraft
  - ../patches/fastprompt
profiles:
  one-stream:
    args: >-
      -c 160000 -ngl 88 -ctk q4_0 -ctv q4_0 -ub 256
      --spec-type draft-dflash --spec-draft-n-min 4 --spec-draft-n-max 4 -ctkd q8_0 -ctvd q8_0
      --spec-draft-backend-sampling
  two-streams:
    args: >-
      --kv-unified-per-slot 160000 --parallel 2 --kv-unified --n-cpu-moe 4
      -ngl 98 -ctk q4_0 -ctv q4_0 -ub 256
      --spec-type draft-dflash --spec-draft-n-min 4 --spec-draft-n-max 4 -ctkd q8_0 -ctvd q8_0
      --spec-draft-backend-sampling
