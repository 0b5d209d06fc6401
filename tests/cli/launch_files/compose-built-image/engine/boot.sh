#!/bin/sh
exec /app/llama-server -m "/models/${WEIGHTS:-tutor.gguf}" -ngl "${LAYERS:-0}" --port 8400 "$@"
