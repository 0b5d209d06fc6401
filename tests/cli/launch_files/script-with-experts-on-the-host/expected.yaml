after: aaronbolton/llamacpp-low-vram, run-llama-server.sh
from: [small-card.sh]
models: {Sprout-Q5_K_M: {hf: acme/Sprout-GGUF/Sprout-Q5_K_M.gguf}}
profiles:
  default: {target: Sprout-Q5_K_M, args: --fit off --warmup --load-mode none --n-cpu-moe 30 --ui-mcp-proxy --tools all}
