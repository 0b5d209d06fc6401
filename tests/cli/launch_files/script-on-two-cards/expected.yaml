after: zeljkokalezic/llama-server-scripts, run-llama-server.sh
from: [two-cards.sh]
models: {heron: {path: /data/heron.gguf}}
profiles:
  default:
    target: heron
    args: >-
      --mmproj /data/heron-eyes.gguf --no-mmproj-offload --split-mode layer --tensor-split 2,1 --spec-type ngram-mod
      --spec-ngram-mod-n-max 32 --chat-template-kwargs '{"preserve_thinking": true}'
    env: {CUDA_SCALE_LAUNCH_QUEUES: 2x}
