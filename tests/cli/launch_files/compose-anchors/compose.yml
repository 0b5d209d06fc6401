x-common: &common
  image: ghcr.io/ggml-org/llama.cpp:server-cuda-b8700
  env_file: tuning.env
  volumes:
    - type: bind
      source: /mnt/d/gguf
      target: /models

services:
  embed:
    <<: *common
    ports: ["8001:8080"]
    command: ["-m", "/models/vectors.gguf", "--embedding", "--port", "8080"]
  rank:
    <<: *common
    ports:
      - {target: 8080, published: 8002, host_ip: 127.0.0.1}
    command:
      - -m
      - /models/ranker.gguf
      - --reranking
      - -c
      - "4096"   # enough for a page
