# What build_times.py builds: the fastfork patches, for a Q4_K_M target with a Q8_0 draft.
schema: 1
extends: ../recipes/upstream.yaml
patches:
  - ../patches/fastfork
models:
  dense: {fixture: dense}
  draft: {fixture: draft}
profiles:
  q4_k_m-draft:
    target: dense
    draft: draft
    args: -c 2048 -ub 128 -fa on -ngl 99 -ngld 99 --spec-type draft-simple --spec-draft-n-max 4
