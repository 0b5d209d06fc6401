#!/usr/bin/env bash
BIN="$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)"
export LD_LIBRARY_PATH="$BIN/../lib64:${LD_LIBRARY_PATH:-}"
exec "$BIN/llama-server" "$@"
