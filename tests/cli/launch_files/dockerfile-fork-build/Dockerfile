ARG CUDA=12.8.0
FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS builder
ARG ARCHES="86;89"
RUN apt-get update && apt-get install -y git cmake
RUN git clone https://example.org/someone/llama.cpp /source && \
    # the commit that we measured
    git -C /source checkout 0123456789abcdef0123456789abcdef01234567
RUN cmake /source -B /source/build -DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="${ARCHES}" -DGGML_CUDA_FA_ALL_QUANTS=ON

FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04
COPY --from=builder /source/build/bin/ /usr/local/bin/
COPY heron.gguf /weights/
ENV CONTEXT=8192
CMD llama-server -m /weights/heron.gguf -c $CONTEXT --no-webui
