# yaml-language-server: $schema=recipe.schema.json
schema: 1
source:
  repo: https://github.com/ggml-org/llama.cpp
  commit: f5e6915c28f10330885fcb9243a93ae98d3115ab  # or tag:, branch: or pr:
patches:
  - patches  # a folder, in name order; the shipped sets are `- fastfork` and `- fastdraft`
build:
  arch: ["86"]
  cuda_graphs: true
verify:
  reach: functions  # of each patch, what has to run: any, functions or lines

# With no profile, the checks run on small generated models. To check your own:
# models:
#   big: {path: ~/models/target.gguf}
#   small: {path: ~/models/draft.gguf}
# profiles:
#   default:
#     target: big
#     draft: small
#     args: --spec-type draft-simple -c 8192 -ngl 99 -fa on
