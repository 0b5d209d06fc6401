after: mwhmusic330/llama-server-infra, llama-server.service
from: [tools.service]
mentions: ["User, Group"]
models: {heron: {path: /srv/heron.gguf}}
profiles:
  default: {target: heron, args: --parallel 2 --frequency-penalty 0.02 --chat-template-file /srv/tools.jinja}
