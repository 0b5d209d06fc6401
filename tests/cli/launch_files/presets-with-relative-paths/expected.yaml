after: ChristianTracy/local-llm, models.ini
from: [models.ini]
models:
  heron: {path: HERE/heron/heron.gguf}
  mtp-heron: {path: HERE/heron/mtp-heron.gguf}
  wren: {path: HERE/wren.gguf}
profiles:
  heron-sees:
    target: heron
    draft: mtp-heron
    args: --top-k 30 --mmproj HERE/heron/eyes.gguf --spec-type draft-mtp --n-gpu-layers 20 --jinja --alias heron-sees
  wren.v2:
    target: wren
    args: --n-gpu-layers 60 --top-k 30 --reasoning-preserve --reasoning-effort low --alias wren.v2
