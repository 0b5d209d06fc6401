from: [Dockerfile]
source: {repo: "https://github.com/ggml-org/llama.cpp", tag: b11800}
models:
  minnow: {url: "https://example.org/releases/v3/minnow.gguf"}
profiles:
  default: {target: minnow, args: --port 8020 -t 2}
