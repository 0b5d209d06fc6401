services:
  engine:
    image: registry.example/kim/llamacpp-gpu:latest
    ports: ["7400:7400"]
    volumes:
      - $HOME/weights:/weights
      - ./list.ini:/list.ini:ro
    ulimits:
      memlock: {soft: -1, hard: -1}
    environment:
      - NVIDIA_VISIBLE_DEVICES=all
      - LLAMA_API_KEY=${LLAMA_API_KEY}
    command: ["llama-server", "--host", "0.0.0.0", "--port", "7400", "--models-preset", "/list.ini"]
