after: rodjjo/test-deepseek-harness-qwen3.8, run-llama-server.sh and env.sh
from: [start.sh]
mentions: [AGENT_URL]
models: {heron: {path: HERE/weights/heron.gguf}}
profiles:
  default: {target: heron, args: -c 12288 -ngl 70 --port 7100 --jinja}
