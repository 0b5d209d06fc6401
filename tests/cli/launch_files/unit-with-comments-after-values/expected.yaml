after: andreasglashauser/dotfiles, llama-server.service
from: [mine.service]
models: {heron: {path: /srv/heron.gguf}}
profiles:
  default: {target: heron, args: --port 7200}
