# The default recipe: the fastfork patches on the default pin, checked on generated models
# with each switch unset, on and off.
schema: 1
extends: upstream.yaml
patches:
  - ../patches/fastfork
verify:
  variants:
    - {LLAMA_INPUT_OFFLOAD: "1"}
    - {LLAMA_INPUT_OFFLOAD: "0"}
