from: [vision.service, vision.conf]
models:
  seer-8b: {path: /data/gguf files/seer-8b.gguf}
profiles:
  default:
    target: seer-8b
    args: |-
      -np 3 -c 6144 -ub 256 --chat-template-kwargs '{"tone": "100% dry"}' --alias 'cost$' -ot 'blk\.3\.ffn=CPU'
    env: {LLAMA_API_KEY: "${LLAMA_API_KEY}", LLAMA_LOG_PREFIX: 1}
mentions: [export it as LLAMA_API_KEY]
