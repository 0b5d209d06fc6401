services:
  hub:
    environment:
      - GGML_CUDA_NO_PINNED=1
