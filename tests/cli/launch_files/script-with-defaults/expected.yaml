from: [lane.sh]
models:
  falcon-moe: {path: HERE/weights/falcon-moe.gguf}
profiles:
  default:
    target: falcon-moe
    args: --parallel 2 --load-mode none --temp 0.6 --min-p 0
    env: {CUDA_VISIBLE_DEVICES: 0}
