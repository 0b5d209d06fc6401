#!/usr/bin/env bash
ADAPTER=()
if [[ -n "${PICK_LORA:-}" ]]; then
  ADAPTER+=(--lora "$PICK_LORA")
fi
if [[ -n "${PICK_FILE:-}" ]]; then
  exec llama-server -m "$PICK_FILE" "${ADAPTER[@]}"
elif [[ -n "${PICK_REPO:-}" ]]; then
  exec llama-server -hf "$PICK_REPO" "${ADAPTER[@]}"
else
  echo "Set PICK_FILE or PICK_REPO." >&2
  exit 2
fi
