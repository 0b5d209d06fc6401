from: [assistant.service, assistant-start]
models:
  helper-4b: {path: /opt/gguf/helper-4b.gguf}
profiles:
  default: {target: helper-4b, args: --host 127.0.0.1 --port 8200 --threads 6 --fit off}
