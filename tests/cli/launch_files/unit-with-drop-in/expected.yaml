from: [chat.service]
models:
  new: {path: /var/lib/chat/new.gguf}
profiles:
  default: {target: new, args: -c 2048 -t 12}
mentions: [numactl, /opt/fork/bin/server is llama-server]
