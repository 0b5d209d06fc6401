#!/bin/bash
WEIGHTS=/app/heron.gguf
if [ ! -f "$WEIGHTS" ]; then
    wget -O "$WEIGHTS" https://files.example/heron.gguf
fi
WORD="${WORD:-$(head -c 16 /dev/urandom | base64)}"
exec /app/llama-server --model "$WEIGHTS" --api-key "kim:$WORD"
