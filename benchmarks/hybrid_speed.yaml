# The flags of recipes/qwen-3090.yaml, ornith-3090.yaml, bonsai-5080.yaml and ornith-4090.yaml,
# on generated models of the same shapes.
# An untrained draft is never right, so --spec-synth-len accepts three tokens a step on average.
schema: 1
extends: upstream
patches: [fastfork, fastdraft, fastprompt]
build:
  kernels: models
models:
  27b: {fixture: 27b}
  27b-draft: {fixture: 27b_dflash2}
  35b-a3b: {fixture: 35b_a3b}
  35b-a3b-draft: {fixture: 35b_a3b_dflash2}
  27b-q2: {fixture: 27b-q2_0}
  27b-q2-draft: {fixture: 27b_dflash2-q4_k}
profiles:
  qwen:
    target: 27b
    draft: 27b-draft
    args: >-
      -c 163840 -np 1 -ngl all -ngld all -t 20 -ctk q4_0 -ctv q4_0 -fa on --reasoning off --jinja
      --temp 0.7 --top-p 0.8 --top-k 20 --min-p 0 --presence-penalty 1.5
      --spec-type draft-dflash --spec-draft-n-max 4 --spec-synth-len 3
  ornith:
    target: 35b-a3b
    draft: 35b-a3b-draft
    args: >-
      -c 160000 -np 1 -ngl 99 -ngld all -fa on -ctk q8_0 -ctv q8_0 -b 1024 -ub 128 -t 1 --threads-http 1 --temp 0
      --spec-type draft-dflash --spec-draft-n-max 7 --spec-draft-n-min 0 --spec-draft-p-min 0 --spec-synth-len 3
  bonsai:
    target: 27b-q2
    draft: 27b-q2-draft
    args: >-
      -ngl 999 -ngld 999 -fa on -c 32768 -np 1 -t 16 -tb 32 -b 2048 -ub 512
      --spec-type draft-dflash,ngram-mod --spec-draft-n-max 5 --spec-ngram-mod-n-max 96 --spec-synth-len 3
  two-streams:
    target: 35b-a3b
    draft: 35b-a3b-draft
    args: >-
      --kv-unified-per-slot 160000 -np 2 --kv-unified --n-cpu-moe 4 -ngl 98 -ctk q4_0 -ctv q4_0 -ub 256 -fa on
      --spec-type draft-dflash --spec-draft-n-min 4 --spec-draft-n-max 4 -ctkd q8_0 -ctvd q8_0
      --spec-draft-backend-sampling --spec-synth-len 3
