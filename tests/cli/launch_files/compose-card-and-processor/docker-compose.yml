x-base: &base
  image: ghcr.io/ggml-org/llama.cpp:server-cuda
  volumes: [./store:/root/.cache]
  environment: {TZ: Europe/Oslo}
  ipc: host
  env_file: [.env]

services:
  gateway:
    image: registry.example/gateway
    command: --config /etc/gateway.yaml
  fast:
    <<: *base
    ports: ["7600:7000"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ['1']}
      # --hf-repo acme/Older-GGUF
    command: >
      --port 7000
      --hf-repo acme/Sprout-GGUF
      --hf-file Sprout-Q5_K_M.gguf
      --threads -1
      --dry-sequence-breaker "; \" <s>"
  slow:
    <<: *base
    image: ghcr.io/ggml-org/llama.cpp:server
    command: --hf-repo acme/Sprout-GGUF
