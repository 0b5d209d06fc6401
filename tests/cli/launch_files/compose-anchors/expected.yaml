from: [compose.yml]
source: {repo: "https://github.com/ggml-org/llama.cpp", tag: b8700}
models:
  vectors: {path: /mnt/d/gguf/vectors.gguf}
  ranker: {path: /mnt/d/gguf/ranker.gguf}
profiles:
  embed: {target: vectors, args: --embedding --port 8001 --host 0.0.0.0, env: {LLAMA_ARG_THREADS: 5}}
  rank: {target: ranker, args: --reranking -c 4096 --port 8002 --host 127.0.0.1, env: {LLAMA_ARG_THREADS: 5}}
