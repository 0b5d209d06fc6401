#!/usr/bin/env bash
set -euo pipefail
top="$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)"
exec llama-server --models-preset "$top/etc/catalogue.ini" --models-max 2 --models-autoload "$@"
