startPort: 7300
macros:
  "engine": >
    llama-server
    --port ${PORT}
    --no-webui

models:
  "thinks-hard":
    cmd: |
      ${engine}
      --model ./weights/heron.gguf
      -fa 1
      --samplers "top_k;min_p"
      --chat-template-kwargs '{"reasoning_effort": "high"}'

    ttl: 60

# Search
  "ranks":
    cmd: |
      ${engine}
      --model ./weights/wren.gguf
      --reranking

groups:
  "together": {swap: false, members: [absent]}
