services:
  front:
    build: ./front
    ports: ["127.0.0.1:${FRONT_PORT:-7500}:7500"]
    depends_on:
      engine: {condition: service_healthy}
  engine:
    image: ghcr.io/ggml-org/llama.cpp:server-cuda
    ports: ["127.0.0.1:${ENGINE_PORT:-7501}:8080"]
    volumes:
      - "${WEIGHTS_FOLDER:-./weights}:/weights:ro"
      - "./list.ini:/etc/list.ini:ro"
    environment:
      LLAMA_ARG_MODELS_PRESET: "/etc/list.ini"
      LLAMA_ARG_MODELS_MAX: "${AT_ONCE:-1}"
      LLAMA_ARG_PORT: "8080"
