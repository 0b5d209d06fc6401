after: Dizarc/Weathered, llama.dockerfile
from: [engine.dockerfile]
mentions: [where /srv/heron.gguf, listens on 127.0.0.1]
source: {repo: https://github.com/ggml-org/llama.cpp.git, branch: master}
build: {web_ui: "true", cmake: {LLAMA_CURL: "OFF", LLAMA_MPI: "OFF"}}
models: {heron: {path: /srv/heron.gguf}}
profiles:
  default: {target: heron, args: --n-gpu-layers 0}
