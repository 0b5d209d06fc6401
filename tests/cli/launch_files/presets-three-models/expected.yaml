from: [models.ini]
models:
  thinker-Q6_K: {path: /gguf/thinker-Q6_K.gguf}
  finder: {path: /gguf/finder.gguf}
  Sprout-Q8_0-00001-of-00002: {hf: acme/Sprout-GGUF/Q8_0/Sprout-Q8_0-00001-of-00002.gguf}
profiles:
  lab-thinker:
    target: thinker-Q6_K
    args: >-
      --flash-attn on --load-mode none --mmproj /gguf/mmproj-thinker.gguf -ngl 48 --no-warmup --cache-ram 0
      --alias lab/thinker
  finder: {target: finder, args: --flash-attn on -ngl 99 --load-mode none --embedding --no-jinja --alias finder}
  acme-Sprout-GGUF-Q8_0:
    target: Sprout-Q8_0-00001-of-00002
    args: --flash-attn on -ngl 99 --load-mode none -c 4096 --alias acme/Sprout-GGUF:Q8_0
mentions: [key port, stop-timeout]
