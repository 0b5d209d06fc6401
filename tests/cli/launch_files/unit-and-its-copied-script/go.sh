#!/bin/bash
export LD_LIBRARY_PATH=/home/kim/engine/bin
exec /home/kim/engine/bin/llama-server \
  --model /home/kim/heron.gguf \
  --alias heron-mtp \
  --spec-type draft-mtp \
  --spec-draft-n-max 3
