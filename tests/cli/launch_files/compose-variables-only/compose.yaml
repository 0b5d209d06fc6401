services:
    engine:
        image: ghcr.io/ggml-org/llama.cpp:server-cuda13
        networks: [inner]
        ports:
            - "${OUTER_PORT:-9100}:8080"
        environment:
            LLAMA_ARG_PORT: 8080
            LLAMA_ARG_FLASH_ATTN: on
            LLAMA_ARG_CTX_SIZE: ${CONTEXT:-${FALLBACK_CONTEXT:-2048}}
            LLAMA_ARG_MODEL: "/weights/${WEIGHTS_FILE}"
            LLAMA_API_KEY: ${ENGINE_KEY:?set a key}
            NVIDIA_VISIBLE_DEVICES: all
        volumes:
            - ${WEIGHTS_DIR}:/weights:ro
networks:
    inner: {}
