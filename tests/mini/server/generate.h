#pragma once
#include <llama.h>

struct result {
    int32_t drafted, accepted;
};

// Appends `wanted` tokens to the `length` in `tokens`, with speculation if there is a draft.
struct result generate(struct llama_context *target, struct llama_context *draft, int32_t *tokens,
                       int32_t length, int32_t wanted);
