from: [compose.yaml]
source: {repo: "https://github.com/ggml-org/llama.cpp.git", tag: b9100}
build: {cpu: portable, web_ui: true}
models:
  tutor: {path: ~/gguf/tutor.gguf}
profiles:
  llm: {target: tutor, args: -ngl 40 --port 8400}
mentions: [BUILD_SHARED_LIBS]
