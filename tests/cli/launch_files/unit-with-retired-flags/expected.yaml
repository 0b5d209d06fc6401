from: [coder.service]
models:
  coder-16b: {path: /srv/weights/coder-16b.gguf}
  coder-1b: {path: /srv/weights/coder-1b.gguf}
profiles:
  default:
    target: coder-16b
    draft: coder-1b
    args: -c 24576 --spec-draft-n-max 12 --port 5010 --load-mode mmap+mlock
    env: {CUDA_VISIBLE_DEVICES: 1}
mentions: [User, LimitMEMLOCK, ExecStartPre, --mlock, --draft-max]
