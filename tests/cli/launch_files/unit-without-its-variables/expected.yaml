after: chrisspen/llama.cpp-daemon, llama-server.service
from: [daemon.service]
mentions: [src/daemon/settings, "${WEIGHTS}", "${WINDOW}", "${TEMPLATE_SWITCH}"]
models: {WEIGHTS: {path: "${WEIGHTS}"}}
profiles:
  default: {target: WEIGHTS, args: "--ctx-size '${WINDOW}'"}
