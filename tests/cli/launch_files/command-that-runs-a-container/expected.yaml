after: pintar-team/llama-server, README.md
from: [command.txt]
mentions: [engine-vulkan is llama-server, --device]
models: {heron: {path: HERE/engine/weights/heron.gguf}}
profiles:
  default: {target: heron, args: --port 7800}
