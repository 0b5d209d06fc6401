after: openmtx/docker-llamacpp-cuda, docker-compose.yml and models.ini
from: [docker-compose.yml]
mentions: [ulimits, load-on-startup]
models: {heron: {path: "${HOME}/weights/heron.gguf"}}
profiles:
  heron:
    target: heron
    args: --jinja --no-prefill-assistant --reasoning off --alias heron --port 7400 --host 0.0.0.0
    env: {LLAMA_API_KEY: "${LLAMA_API_KEY}"}
