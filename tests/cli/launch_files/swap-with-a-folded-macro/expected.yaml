after: BalanceBalls/llama-swap, llama-swap.yaml
from: [swap.yaml]
mentions: ["startPort, groups, ttl"]
build: {}
models: {heron: {path: HERE/weights/heron.gguf}, wren: {path: HERE/weights/wren.gguf}}
profiles:
  thinks-hard:
    target: heron
    args: >-
      --no-webui -fa 1 --samplers 'top_k;min_p' --chat-template-kwargs '{"reasoning_effort": "high"}'
  ranks: {target: wren, args: --no-webui --reranking}
