from: [Dockerfile]
source: {repo: "https://example.org/someone/llama.cpp", commit: 0123456789abcdef0123456789abcdef01234567}
build: {arch: [86+89], cmake: {GGML_CUDA_FA_ALL_QUANTS: "ON"}}
models:
  heron: {path: HERE/heron.gguf}
profiles:
  default: {target: heron, args: -c 8192 --no-webui}
