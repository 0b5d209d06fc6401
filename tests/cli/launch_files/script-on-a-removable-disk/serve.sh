#!/bin/bash
PROGRAM=/run/media/$USER/disk/bin/llama-server
WEIGHTS="/run/media/$USER/disk/heron.gguf"
CORES=6

$PROGRAM -m "$WEIGHTS" \
    --keep -1 --predict -1 \
    --threads $CORES --threads-batch $CORES \
    --mlock --flash-attn \
    --no-escape --host 0.0.0.0
