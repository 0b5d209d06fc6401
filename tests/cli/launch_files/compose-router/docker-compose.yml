services:
  hub:
    image: ghcr.io/ggml-org/llama.cpp:server-cuda
    command:
      - --models-preset
      - /etc/hub/list.ini
      - --models-max
      - "2"
    ports:
      - "12400:8080"
    volumes:
      - ./list.ini:/etc/hub/list.ini:ro
      - /srv/gguf:/gguf
