from: [docker-compose.yml]
models:
  pocket-2b: {path: HERE/weights/pocket-2b.gguf}
profiles:
  brain:
    target: pocket-2b
    args: -ngl 60 -ot '.ffn_(up|down)_exps.=CPU' --no-context-shift --port 8300 --host 127.0.0.1
    env: {CUDA_DEVICE_ORDER: PCI_BUS_ID, CUDA_VISIBLE_DEVICES: 2}
mentions: [the service notes]
