# The shipped series and the patches of candidates/, which are not shipped because they have not run on a card.
#   python benchmarks/hybrid_speed.py --work DIR --recipe benchmarks/candidates.yaml --variant GGML_CUDA_MMQ_AHEAD=0
schema: 1
extends: ./hybrid_speed.yaml
patches:
  - fastfork
  - fastdraft
  - fastprompt
  - candidates/0023-cuda-copy-the-next-tile-while-one-is-multiplied.patch
