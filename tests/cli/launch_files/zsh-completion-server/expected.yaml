after: lum7671/Scripts, run_llvm_coder.zsh
from: [serve.zsh]
mentions: [-dt can be left out, -fa means -fa on]
models: {Sprout-Q4_K_M: {hf: acme/Sprout-GGUF/Sprout-Q4_K_M.gguf}}
profiles:
  default: {target: Sprout-Q4_K_M, args: --port 8033 -ngl 80 -fa on -ub 256 -b 512 --ctx-size 0 --cache-reuse 128}
