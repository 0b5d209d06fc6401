macros:
  stock: |
    /opt/stock/llama-server
      --host 127.0.0.1 --port ${PORT}
  shelf: /data/gguf
  context: 8192
models:
  sage:
    macros: {context: 32768}
    env:
      - CUDA_VISIBLE_DEVICES=0
    cmd: |
      ${stock}
        --model ${shelf}/sage.gguf
        # experts stay on the host
        -ot .ffn_(up|down)_exps.=CPU
        --ctx-size ${context}
  imp:
    cmd: ${stock} --model ${shelf}/imp.gguf --ctx-size ${context}
  giant:
    cmd: /opt/fork/llama-server --port ${PORT} -m ${shelf}/giant.gguf -mla 3
  speech:
    cmd: /opt/whisper/whisper-server --port ${PORT} -m ${shelf}/ears.gguf
