from: [docker-compose.yml]
models:
  quick: {path: /srv/gguf/quick.gguf}
profiles:
  quick: {target: quick, args: --poll 0 --alias quick --port 12400 --host 0.0.0.0, env: {GGML_CUDA_NO_PINNED: 1}}
