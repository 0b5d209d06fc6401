FROM ghcr.io/ggml-org/llama.cpp:server-b11800
ARG EDITION=v3
RUN mkdir -p /store && cd /store \
  && site="https://example.org/releases/$EDITION" \
  && curl -fsSLO "$site/minnow.gguf"
CMD ["-m", "/store/minnow.gguf", "--port", "8020", "-t", "2"]
