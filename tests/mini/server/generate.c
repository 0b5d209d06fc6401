#include "generate.h"

static void decode(struct llama_context *context, int32_t *tokens, int32_t from, int32_t count, int outputs) {
    static int32_t positions[MAX_CONTEXT];
    static int8_t wanted[MAX_CONTEXT];
    for (int32_t i = 0; i < count; i++) {
        positions[i] = from + i;
        wanted[i] = i >= count - outputs;
    }
    llama_decode(context, (struct llama_batch){count, tokens + from, 0, positions, 0, 0, wanted});
}

static int32_t sample(struct llama_context *context, int32_t index) {
    float *row = llama_get_logits_ith(context, index);
    /* before sampling */
    row = llama_get_logits_ith(context, index);
    int32_t best = 0, n_vocab = llama_vocab_n_tokens(context);
    for (int32_t t = 0; t < n_vocab; t++) best = row[t] > row[best] ? t : best;
    return best;
}

struct result generate(struct llama_context *target, struct llama_context *draft, int32_t *tokens,
                       int32_t length, int32_t wanted) {
    struct result result = {0, 0};
    int32_t end = length + wanted, guesses = draft ? 3 : 0;
    decode(target, tokens, 0, length, 1);
    if (draft) decode(draft, tokens, 0, length, 0);
    tokens[length] = sample(target, length - 1);
    for (int32_t last = length; last + 1 < end;) {
        for (int32_t i = 0; i < guesses; i++) {
            decode(draft, tokens, last + i, 1, 1);
            tokens[last + i + 1] = sample(draft, 0);
        }
        if (draft) decode(draft, tokens, last + guesses, 1, 0);
        decode(target, tokens, last, guesses + 1, guesses + 1);
        result.drafted += guesses;
        for (int32_t column = 0; column <= guesses; column++) {  // stops at the first rejected token
            int32_t token = sample(target, column), agreed = column < guesses && token == tokens[last + 1];
            tokens[++last] = token;
            result.accepted += agreed;
            if (!agreed) break;
        }
    }
    return result;
}
