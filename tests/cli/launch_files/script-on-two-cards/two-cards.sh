#!/bin/bash
CUDA_SCALE_LAUNCH_QUEUES=2x \
  ~/src/engine/build/bin/llama-server \
    -m /data/heron.gguf \
    --mmproj /data/heron-eyes.gguf \
    --no-mmproj-offload \
    --split-mode layer --tensor-split 2,1 \
    --spec-type ngram-mod --spec-ngram-mod-n-max 32 \
    --chat-template-kwargs '{"preserve_thinking": true}'
