from: [compose.yaml]
models:
  scribe-9b: {path: /tank/gguf/scribe-9b.gguf}
profiles:
  engine:
    target: scribe-9b
    args: --port 9100 --host 0.0.0.0
    env: {LLAMA_API_KEY: "${LLAMA_API_KEY}", LLAMA_ARG_FLASH_ATTN: on, LLAMA_ARG_CTX_SIZE: 2048}
mentions: [networks]
