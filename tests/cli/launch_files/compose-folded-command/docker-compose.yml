services:
  brain:
    image: ghcr.io/ggml-org/llama.cpp:server-cuda
    container_name: brain
    restart: unless-stopped
    ports:
      - "127.0.0.1:8300:8080"
    volumes:
      - ./weights:/models:ro
    command: >
      -m /models/pocket-2b.gguf
      --host 0.0.0.0
      --port 8080
      -ngl 60
      -ot ".ffn_(up|down)_exps.=CPU"
      --no-context-shift
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["2"]
              capabilities: [gpu]
  notes:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: hunter2-db
