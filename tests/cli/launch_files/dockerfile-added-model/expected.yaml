from: [Dockerfile]
models:
  sorter-4b: {url: "https://example.org/weights/sorter-4b.gguf"}
  mmproj-sorter: {url: "https://example.org/weights/mmproj-sorter.gguf"}
profiles:
  default:
    target: sorter-4b
    projector: mmproj-sorter
    env: {LLAMA_ARG_N_GPU_LAYERS: 200, LLAMA_ARG_CTX_SIZE: 12288, LLAMA_ARG_TOP_K: 1}
