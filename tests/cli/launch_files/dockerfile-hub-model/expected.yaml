from: [Dockerfile]
models:
  Sprout-Q5_K_M: {hf: acme/Sprout-GGUF/Sprout-Q5_K_M.gguf}
profiles:
  default: {target: Sprout-Q5_K_M, args: --alias sprout --port 8080 --threads 3}
mentions: [publishes no port]
