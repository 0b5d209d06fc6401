from: [switchboard.service, catalogue.ini]
models:
  writer-27b: {path: /mnt/weights/writer-27b.gguf}
profiles:
  house-writer-27b:
    target: writer-27b
    args: >-
      --jinja --ctx-size 49152 --spec-type draft-mtp --port 8091 -ngl 90
      --api-key-file '${HOME}/.config/switchboard/keys' --alias house/writer-27b
mentions: [load-on-startup, LD_LIBRARY_PATH, switching]
