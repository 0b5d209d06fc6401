from: [config.yaml]
models:
  Sprout-Q4_K_M: {hf: acme/Sprout-GGUF/Sprout-Q4_K_M.gguf}
  Sprout-Q5_K_M: {hf: acme/Sprout-GGUF/Sprout-Q5_K_M.gguf}
  Private-GGUF-Q2_K: {path: ~/models/Private-GGUF-Q2_K.gguf}
  Private-GGUF-Q3_K: {path: ~/models/Private-GGUF-Q3_K.gguf}
profiles:
  sprout-small: {target: Sprout-Q4_K_M, args: -ngl 99 --flash-attn on --cache-type-k q8_0}
  sprout-large: {target: Sprout-Q5_K_M}
  unlisted-a: {target: Private-GGUF-Q2_K}
  unlisted-b: {target: Private-GGUF-Q3_K}
mentions: [groups, "-hf acme/Private-GGUF:Q2_K"]
