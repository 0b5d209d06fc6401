FROM ghcr.io/ggml-org/llama.cpp:server-cuda

ADD https://example.org/weights/sorter-4b.gguf /sorter.gguf
ADD https://example.org/weights/mmproj-sorter.gguf /vision/

# Settings go in variables, to keep the command empty.
ENV LLAMA_ARG_MODEL=/sorter.gguf
ENV LLAMA_ARG_MMPROJ=/vision/mmproj-sorter.gguf
ENV LLAMA_ARG_N_GPU_LAYERS=200 \
    LLAMA_ARG_CTX_SIZE="12288"
ENV LLAMA_ARG_TOP_K 1
