after: thr3a/llama-cpp-docker-compose, docker-compose.yml
from: [docker-compose.yml]
mentions: [the service gateway, the variables in .env, --profile slow]
models: {Sprout-Q5_K_M: {hf: acme/Sprout-GGUF/Sprout-Q5_K_M.gguf}}
profiles:
  fast:
    target: Sprout-Q5_K_M
    args: >-
      --threads -1 --dry-sequence-breaker '; " <s>' --port 7600 --host 0.0.0.0
    env: {CUDA_DEVICE_ORDER: PCI_BUS_ID, CUDA_VISIBLE_DEVICES: "1"}
