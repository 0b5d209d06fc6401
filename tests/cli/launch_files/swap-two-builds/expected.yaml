from: [swap.yaml]
models:
  sage: {path: /data/gguf/sage.gguf}
  imp: {path: /data/gguf/imp.gguf}
profiles:
  sage:
    target: sage
    args: --host 127.0.0.1 -ot '.ffn_(up|down)_exps.=CPU' --ctx-size 32768
    env: {CUDA_VISIBLE_DEVICES: 0}
  imp: {target: imp, args: --host 127.0.0.1 --ctx-size 8192}
mentions: [--profile giant, /opt/fork/llama-server, the model speech]
