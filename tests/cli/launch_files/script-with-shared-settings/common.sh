#!/usr/bin/env bash
export TOP="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
export ENGINE="${TOP}/engine/build/bin/llama-server"
export WEIGHTS="${TOP}/weights/heron.gguf"
export LISTEN=7100
export WINDOW=12288
export OFFLOAD=70
export AGENT_URL="http://127.0.0.1:${LISTEN}/v1"
export AGENT_API_KEY="hunter2"
