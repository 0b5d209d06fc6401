from: [build.sh, run.sh]
source: {repo: "https://github.com/ggml-org/llama.cpp", pr: 20001}
build: {arch: [120], web_ui: true}
models:
  lynx: {path: /ssd/lynx.gguf}
profiles:
  default: {target: lynx, env: {LLAMA_API_KEY: "${LLAMA_API_KEY}", GGML_CUDA_GRAPH_OPT: 1}}
mentions: ["-t, whose value"]
