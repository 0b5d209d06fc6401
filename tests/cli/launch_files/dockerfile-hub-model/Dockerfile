FROM ghcr.io/ggml-org/llama.cpp:server
EXPOSE 8080
CMD ["-hf","acme/Sprout-GGUF:Q5_K_M","--alias","sprout","--host","0.0.0.0","--port","8080","--threads","3"]
