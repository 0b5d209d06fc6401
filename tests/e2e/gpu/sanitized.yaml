# The profiles that compute-sanitizer watches: the default recipe's, and one with real experts, some on the host.
# That one calls no kernel that the default recipe lacks, so the two recipes share their cut builds.
extends: fastfork
build:
  kernels: models
models:
  experts: {fixture: 35b_a3b+vocab=2001+layers=4}
profiles:
  experts:
    target: experts
    args: -c 8192 -t 2 -np 1 -ub 64 -fa on -ngl 99 -ctk q8_0 -ctv q8_0 --n-cpu-moe 1
