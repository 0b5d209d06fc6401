services:
  llm:
    build:
      context: ./engine
      args: {RELEASE: b9100}
    network_mode: host
    environment: [LAYERS=40]
    volumes: ["~/gguf:/models"]
