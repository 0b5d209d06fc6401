#!/usr/bin/env bash
# Two slots share the context.
set -euo pipefail

HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
ENGINE="${ENGINE:-$(command -v llama-server || true)}"
if [[ ! -x "$ENGINE" ]]; then
  echo "can't find the server" >&2
  exit 1
fi
: "${LANE_SLOTS:=2}"
export CUDA_VISIBLE_DEVICES=${LANE_GPU:-0}
export LD_LIBRARY_PATH=/opt/cuda/lib64:${LD_LIBRARY_PATH:-}
SAMPLING=(--temp 0.6 --min-p 0)

exec "$ENGINE" \
  -m "$HERE/weights/falcon-moe.gguf" \
  --parallel "$LANE_SLOTS" \
  --no-mmap \
  "${SAMPLING[@]}" \
  ${LANE_EXTRA:-${OLD_LANE_EXTRA:-}} "$@"
