# Qwen3.8 27B with a DFlash2 draft on an RTX 3090, after a public deployment.
#
# It needs any tree with DFlash2, which is in master from b10f9ca58; this one uses the default pin.
# We have built that for arch 86, but have not run it on such a card, nor run these models.
# You supply: the two GGUF files in ~/models. Their author gives no checksums.
# "dflash requires ctx_other to be set" during memory fitting is harmless.
schema: 1
extends: upstream.yaml
build:
  arch: [86]
models:
  target:
    path: ~/models/Qwen3.8-27B-UD-Q4_K_XL.gguf
  draft:
    path: ~/models/Qwen3.8-27B-DFlash2-Q8_0.gguf
profiles:
  default:
    target: target
    draft: draft
    args: >-
      -c 163840 -np 1 -ngl all -ngld all -t 20 -ctk q4_0 -ctv q4_0 -fa on --reasoning off --jinja
      --spec-type draft-dflash --spec-draft-n-max 4
      --temp 0.7 --top-p 0.8 --top-k 20 --min-p 0 --presence-penalty 1.5
    expect:
      loader: {block_size: 8, mask_token_id: 248070, n_extract: 5}
