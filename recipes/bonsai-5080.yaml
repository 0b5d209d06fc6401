# Bonsai 2 27B on PrismML's fork and an RTX 5080, after a public deployment.
#
# We have not built this fork or run these models. The flags are checked only against the default pin's server.
# You supply: the two GGUF files in ~/models; a commit of the fork's v7 line, since the branch moves; and the
# author's four patches, which we don't have. They were written for `patch -p1` on a tarball, so add them
# to a recipe that extends this one with `buildtool patch import`. Without them this is the plain fork.
schema: 1
source:
  repo: https://github.com/PrismML-Eng/llama.cpp
  branch: prism
build:
  arch: [120]
  cuda_graphs: true
models:
  target:
    path: ~/models/Bonsai-2-27B-PQ2_0-CRACK.gguf
  draft:
    path: ~/models/Bonsai-2-27B-DFlash2-Q4_K.gguf
profiles:
  default:
    target: target
    draft: draft
    args: >-
      --spec-type draft-dflash,ngram-mod --spec-draft-n-max 5 --spec-ngram-mod-n-max 96
      -ngl 999 -ngld 999 -fa on -c 32768 -np 1 -t 16 -tb 32 -b 2048 -ub 512
