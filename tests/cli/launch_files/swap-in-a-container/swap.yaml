models:
  otter:
    cmd: /app/llama-server --port ${PORT} -m /models/otter.gguf -t 4
