FROM nvidia/cuda:12.4.0-devel-ubuntu22.04
# Сборка
RUN apt-get update && apt-get install -y \
    git \
    cmake
WORKDIR /src
RUN git clone https://github.com/ggerganov/llama.cpp.git . && \
    git submodule update --init && \
    cmake -DGGML_CUDA=on . && make -j
VOLUME ["/weights"]
CMD ["./server", "-m", "/weights/heron.gguf", "--port", "7700"]
