#!/usr/bin/env bash
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
exec "${ENGINE}" -m "${WEIGHTS}" -c ${WINDOW} -ngl ${OFFLOAD} --port ${LISTEN} --jinja
