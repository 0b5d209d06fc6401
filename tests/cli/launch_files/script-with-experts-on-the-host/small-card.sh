#!/bin/bash
echo "Here we go"
llama-server \
  --fit off \
  --warmup \
  --no-mmap \
  --n-cpu-moe 30 \
  --ui-mcp-proxy \
  --tools all \
  --hf-repo acme/Sprout-GGUF:Q5_K_M

# To try later:
#   --api-key hunter2
echo "Gone"
