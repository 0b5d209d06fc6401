# Upstream llama.cpp at the default pin, with no patch.
schema: 1
source:
  repo: https://github.com/ggml-org/llama.cpp
  commit: f5e6915c28f10330885fcb9243a93ae98d3115ab
