FROM debian:stable as maker
RUN apt-get update && \ 
    apt-get install -y git cmake \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
RUN git clone https://github.com/ggml-org/llama.cpp.git
WORKDIR /src/llama.cpp
RUN cmake -B out -DLLAMA_CURL=OFF -DLLAMA_MPI=OFF
RUN cmake --build out -j --target llama-server

FROM debian:stable
WORKDIR /srv
COPY --from=maker /src/llama.cpp/out/bin/llama-server .
CMD ["./llama-server", "-m", "./heron.gguf", "--host", "0.0.0.0", "--n-gpu-layers", "0"]
