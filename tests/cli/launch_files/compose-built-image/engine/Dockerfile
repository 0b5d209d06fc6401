FROM debian:trixie-slim AS compile
ARG RELEASE=master
RUN git clone --depth 1 --branch ${RELEASE} https://github.com/ggml-org/llama.cpp.git /src
WORKDIR /src
RUN cmake -B out \
    -DGGML_NATIVE=OFF \
    -DBUILD_SHARED_LIBS=OFF \
    && cmake --build out -j$(nproc) --target llama-server

FROM debian:trixie-slim
COPY --from=compile /src/out/bin/llama-server /app/llama-server
COPY boot.sh /boot.sh
ENTRYPOINT ["/boot.sh"]
