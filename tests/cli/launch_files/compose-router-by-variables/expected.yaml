after: GER-NaN/ez-docker-llm, docker-compose.yml and models.ini
from: [docker-compose.yml]
mentions: [the service front]
models: {heron: {path: HERE/weights/heron.gguf}}
profiles:
  heron: {target: heron, args: --reasoning-budget 0 --alias heron --port 7501 --host 127.0.0.1}
