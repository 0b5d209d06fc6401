#!/bin/bash
set -e
TOP="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
SRC="$TOP/engine"
WEIGHTS="$TOP/weights/heron.gguf"
BACKEND=""

 pick_backend() {
    if command -v nvidia-smi &> /dev/null && nvidia-smi &> /dev/null; then
        BACKEND="-DGGML_CUDA=ON"
    elif [ "$(uname)" = "Darwin" ]; then
        BACKEND="-DGGML_METAL=ON"
    else
        BACKEND="-DGGML_CUDA=OFF"
    fi
}

compile() {
    if ! command -v cmake &> /dev/null; then
        exit 1
    fi
    if [ ! -d "$SRC" ]; then
        git clone --depth 1 https://github.com/ggml-org/llama.cpp.git "$SRC"
    fi
    cd "$SRC"
    cmake -B out $BACKEND -DLLAMA_BUILD_SERVER=ON
    cmake --build out -j$(nproc)
}

pick_backend
if [ ! -f "$SRC/out/bin/llama-server" ]; then
    compile
fi
if [ ! -f "$WEIGHTS" ]; then
    wget -O "$WEIGHTS" https://files.example/heron.gguf
fi
"$SRC/out/bin/llama-server" -m "$WEIGHTS" -c 4096 --chat-template-kwargs '{"enable_thinking": false}'
