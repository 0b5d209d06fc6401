from: [up.sh]
models:
  otter: {path: /mnt/shelf/otter.gguf}
profiles:
  otter: {target: otter, args: -t 4}
