FROM ghcr.io/ggml-org/llama.cpp:server-cuda
ENTRYPOINT []
WORKDIR /app
COPY worker.py .
ENV SERVER_OPTIONS="--ctx-size 65536 -fa on"
CMD ["python3", "-u", "worker.py"]
