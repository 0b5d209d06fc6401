llama-server.exe -hf "acme/Sprout-GGUF" `
  -c 8192
