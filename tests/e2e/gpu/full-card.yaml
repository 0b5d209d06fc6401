# A recipe for full_card.py, as a user would write it: the shipped patches and two profiles.
# It names no variant, so `verify` turns the switches on by itself.
extends: upstream
patches: [fastfork, fastdraft, fastprompt]
models:
  full: {fixture: 27b-q2_0+vocab=65536+layers=16}
  full-draft: {fixture: 27b_dflash2-q4_k+vocab=65536+layers=2}
  experts: {fixture: 35b_a3b+layers=5}
profiles:
  # This one is the smaller on the card. It reaches the patches for experts.
  experts:
    target: experts
    args: -c 2048 -np 1 -t 8 -ub 256 -ngl 99 -fa on -ctk q4_0 -ctv q4_0 --n-cpu-moe 3
  full:
    target: full
    draft: full-draft
    args: >-
      -c 8192 -np 1 -t 2 -ngl 99 -ngld 99 -fa on -ctk q4_0 -ctv q4_0 --fit off --presence-penalty 1.5
      --spec-type draft-dflash --spec-draft-n-max 4
verify:
  tokens: 12
