# Each kernel selection that `kernels: models` is compared on, against the build with all kernels.
extends: upstream
build: {kernels: models}
models:
  dense-q4_k_m: {fixture: dense-q4_k_m}
  dense-q2_0: {fixture: dense-q2_0}
  moe-q4_k_m: {fixture: moe-q4_k_m}
  moe-q2_0: {fixture: moe-q2_0}
  # A draft that is never right. The server shortens it near the end, so each request has every width to 9.
  stranger: {fixture: draft+seed=1}
profiles:
  dense-q4_k_m.f16.alone: {target: dense-q4_k_m, args: &f16-alone -fa on -ngl 99 -c 10240 -ctk f16 -ctv f16}
  dense-q4_k_m.f16.draft: {target: dense-q4_k_m, draft: stranger, args: &f16-draft -fa on -ngl 99 -c 10240 -ctk f16 -ctv f16 --spec-type draft-simple --spec-draft-n-max 8 --spec-draft-p-min 0 -ngld 99}
  dense-q4_k_m.q8_0.alone: {target: dense-q4_k_m, args: &q8_0-alone -fa on -ngl 99 -c 10240 -ctk q8_0 -ctv q8_0}
  dense-q4_k_m.q8_0.draft: {target: dense-q4_k_m, draft: stranger, args: &q8_0-draft -fa on -ngl 99 -c 10240 -ctk q8_0 -ctv q8_0 --spec-type draft-simple --spec-draft-n-max 8 --spec-draft-p-min 0 -ngld 99}
  dense-q2_0.f16.alone: {target: dense-q2_0, args: *f16-alone}
  dense-q2_0.f16.draft: {target: dense-q2_0, draft: stranger, args: *f16-draft}
  dense-q2_0.q8_0.alone: {target: dense-q2_0, args: *q8_0-alone}
  dense-q2_0.q8_0.draft: {target: dense-q2_0, draft: stranger, args: *q8_0-draft}
  moe-q4_k_m.f16.alone: {target: moe-q4_k_m, args: *f16-alone}
  moe-q4_k_m.f16.draft: {target: moe-q4_k_m, draft: stranger, args: *f16-draft}
  moe-q4_k_m.q8_0.alone: {target: moe-q4_k_m, args: *q8_0-alone}
  moe-q4_k_m.q8_0.draft: {target: moe-q4_k_m, draft: stranger, args: *q8_0-draft}
  moe-q2_0.f16.alone: {target: moe-q2_0, args: *f16-alone}
  moe-q2_0.f16.draft: {target: moe-q2_0, draft: stranger, args: *f16-draft}
  moe-q2_0.q8_0.alone: {target: moe-q2_0, args: *q8_0-alone}
  moe-q2_0.q8_0.draft: {target: moe-q2_0, draft: stranger, args: *q8_0-draft}
verify: {tokens: 12, long_prompt: 8500}
