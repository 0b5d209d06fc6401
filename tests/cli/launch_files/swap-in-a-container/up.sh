#!/bin/bash
SHELF=/mnt/shelf
docker run -d --restart=always --gpus all -p 9300:8080 \
  -v "$SHELF:/models" \
  -v "$PWD/swap.yaml:/app/config.yaml" \
  ghcr.io/mostlygeek/llama-swap:cuda
