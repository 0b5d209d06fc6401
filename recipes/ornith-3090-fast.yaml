# ornith-3090 with all shipped sets of patches, as docs/performance.md measures them.
#
# They are written for the default pin, which has DFlash2, so it takes the place of the pull request.
schema: 1
extends: ornith-3090.yaml
source:
  repo: https://github.com/ggml-org/llama.cpp
  commit: f5e6915c28f10330885fcb9243a93ae98d3115ab
build:
  cuda_toolkit: null
patches:
  - ../patches/fastfork
  - ../patches/fastdraft
  - ../patches/fastprompt
