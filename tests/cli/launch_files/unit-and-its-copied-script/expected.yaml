after: hanxiao/Qwen3.6-35B-A3B-MTP-L4, llama-server.service and start-llama.sh
from: [heron.service, go.sh]
mentions: [LD_LIBRARY_PATH]
models: {heron: {path: /home/kim/heron.gguf}}
profiles:
  default: {target: heron, args: --alias heron-mtp --spec-type draft-mtp --spec-draft-n-max 3}
