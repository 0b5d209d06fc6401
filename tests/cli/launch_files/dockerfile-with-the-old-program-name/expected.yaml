after: S71Ches/llama-server-docker, Dockerfile
from: [Dockerfile]
mentions: [./server is llama-server, where /weights/heron.gguf]
source: {repo: https://github.com/ggerganov/llama.cpp.git, branch: master}
models: {heron: {path: /weights/heron.gguf}}
profiles:
  default: {target: heron, args: --port 7700}
