# qwen-3090 with all shipped sets of patches, as docs/performance.md measures them.
schema: 1
extends: qwen-3090.yaml
patches:
  - ../patches/fastfork
  - ../patches/fastdraft
  - ../patches/fastprompt
