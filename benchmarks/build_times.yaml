# What build_times.py builds: the shipped patches, for a Q4_K_M hybrid with its DFlash2 draft and a q4_0 KV cache.
schema: 1
extends: ../recipes/upstream.yaml
patches:
  - ../patches/fastfork
  - ../patches/fastdraft
  - ../patches/fastprompt
models:
  hybrid: {fixture: hybrid}
  draft: {fixture: hybrid_dflash2}
profiles:
  hybrid-draft:
    target: hybrid
    draft: draft
    args: -c 2048 -fa on -ngl 99 -ngld 99 -ctk q4_0 -ctv q4_0 --spec-type draft-dflash --spec-draft-n-max 4
