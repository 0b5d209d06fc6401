healthCheckTimeout: 900
groups:
  "resident": {swap: false, persistent: true}

models:
  "sprout-small":   # the default
    cmd: >
      /app/llama-server --port ${PORT}
      -hf acme/Sprout-GGUF:Q4_K_M
      -ngl 99 --flash-attn
      --cache-type-k q8_0
    tags: []
  "sprout-large":
    cmd: |-
      /app/llama-server --port ${PORT}
      -hf acme/Sprout-GGUF:Q5_K_M
  "unlisted-a": {cmd: "/app/llama-server --port ${PORT} -hf acme/Private-GGUF:Q2_K"}
  "unlisted-b": {cmd: "/app/llama-server --port ${PORT} -hf acme/Private-GGUF:Q3_K"}
