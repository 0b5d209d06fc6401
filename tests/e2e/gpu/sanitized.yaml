# The profiles that compute-sanitizer watches: the default recipe's, and two more.
# `experts` has real experts, some on the host. Its long context and its draft leave memory idle, in which uploaded
# experts are kept. `wide-tiles` has micro-batches that fill the widest tile of a quantized product.
# The added models are among the thin ones, so this recipe shares its cut builds with the default recipe.
extends: fastfork
build:
  kernels: models
models:
  experts: {fixture: 35b_a3b+layers=5}
  experts-draft: {fixture: 35b_a3b_dflash2+layers=2}
profiles:
  experts:
    target: experts
    draft: experts-draft
    args: >-
      -c 160000 -t 2 -np 1 -ub 256 -fa on -ngl 99 -ngld 99 -ctk q4_0 -ctv q4_0 -ctkd q8_0 -ctvd q8_0 --n-cpu-moe 1
      --spec-type draft-dflash --spec-draft-n-max 4
  wide-tiles:
    target: hybrid
    draft: hybrid-draft
    args: -c 2048 -t 1 -np 1 -ub 128 -fa on -ngl 99 -ngld 99 --spec-type draft-dflash --spec-draft-n-max 4
