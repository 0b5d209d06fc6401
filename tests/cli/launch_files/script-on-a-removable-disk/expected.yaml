after: sheeanit/cli, llama-serv.sh
from: [serve.sh]
mentions: ["${USER}"]
models: {heron: {path: "/run/media/${USER}/disk/heron.gguf"}}
profiles:
  default:
    target: heron
    args: --keep -1 --predict -1 --threads 6 --threads-batch 6 --load-mode mmap+mlock --flash-attn on --no-escape
      --host 0.0.0.0
