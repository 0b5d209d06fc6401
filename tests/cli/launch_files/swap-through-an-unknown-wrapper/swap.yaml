models:
  heron_7b:
    aliases: [coder]
    env:
    - LLAMA_ARG_MODEL=/weights/heron.gguf
    - LLAMA_ARG_CTX_SIZE=20000
    cmd: llama-in-a-box heron7 --no-warmup
    proxy: "http://heron7:8080"
