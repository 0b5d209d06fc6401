# Clean-ups of the default pin, each with one mistake (`faulty`) and without it (`twin`). All are model-written, from
# llama.cpp's source and without reading the cases of `verify`. fault_catalog.py and fault_demonstrations.py give the format.

- name: rollback-plane
  kind: swapped axes
  needs: a draft, and two slots
  file: src/llama-memory-recurrent.cpp
  edits:
    - after: llama_memory_recurrent_context::s_copy
      old: return (int32_t)(idx * mem->size) + src0;
      twin: |
        const int32_t stride = mem->size;
        return (int32_t) idx*stride + src0;
      faulty: |
        const int32_t stride = mem->n_rs_seq + 1;
        return src0*stride + (int32_t) idx;
  demonstration:
    model: tiny_hybrid
    flags: -np 2 --kv-unified -md fixture:tiny_dflash2 --spec-type draft-dflash --spec-draft-n-max 4
    requests:
      - {prompt: {$tokens: [[1, 30]]}, n_predict: 32}

- name: freed-state
  kind: forgotten reset
  needs: a hybrid's second request
  file: src/llama-memory-recurrent.cpp
  edits:
    - after: llama_memory_recurrent::seq_rm
      old: |
        cells[i].pos = -1;
        cells[i].src = -1;
        if (new_head == size) {
            new_head = i;
        }
      twin: |
        cells[i].pos = cells[i].src = -1;
        new_head = std::min(new_head, i);
      faulty: |
        cells[i].pos = -1;
        new_head = std::min(new_head, i);
  demonstration:
    model: tiny_hybrid
    flags: -np 1
    requests:
      - {prompt: {$tokens: [[1, 30]]}}
      - {prompt: {$tokens: [[2, 6]]}}

- name: cache-row
  kind: narrowed integer
  needs: a cache row past 65,535
  file: src/llama-kv-cache.cpp
  edits:
    - after: llama_kv_cache::set_input_v_idxs
      old: data[s*sinfo.size() + i] = offs + sinfo.idxs[s][i];
      twin: |
        const uint32_t row = offs + sinfo.idxs[s][i];
        data[s*sinfo.size() + i] = row;
      faulty: |
        const uint16_t row = offs + sinfo.idxs[s][i];
        data[s*sinfo.size() + i] = row;
  demonstration:
    model: narrow_hybrid
    flags: -c 160000 -np 2 --no-kv-unified -fa on
    requests:
      - {prompt: {$tokens: [[1, 30]]}, id_slot: 1}

- name: shift-stream
  kind: hoisted load
  needs: a context shift in the second slot
  file: src/llama-kv-cache.cpp
  edits:
    - after: llama_kv_cache::set_input_k_shift
      old: |
        for (uint32_t s = 0; s < n_stream; ++s) {
            const auto & cells = v_cells[s];
            for (uint32_t i = 0; i < cells.size(); ++i) {
                data[s*cells.size() + i] = cells.is_empty(i) ? 0 : cells.get_shift(i);
            }
        }
      twin: |
        const uint32_t n_cells = v_cells[0].size();
        for (uint32_t s = 0; s < n_stream; ++s) {
            const auto & cells = v_cells[s];
            for (uint32_t i = 0; i < n_cells; ++i) {
                *data++ = cells.is_empty(i) ? 0 : cells.get_shift(i);
            }
        }
      faulty: |
        const auto &   cells   = v_cells[0];
        const uint32_t n_cells = cells.size();
        for (uint32_t s = 0; s < n_stream; ++s) {
            for (uint32_t i = 0; i < n_cells; ++i) {
                *data++ = cells.is_empty(i) ? 0 : cells.get_shift(i);
            }
        }
  demonstration:
    model: tiny
    flags: -c 512 -np 2 --no-kv-unified --context-shift
    requests:
      - {prompt: {$tokens: [[1, 240]]}, n_predict: 32, id_slot: 1}

- name: penalty-window
  kind: off by one
  needs: a repeat penalty, and a token that has left its window
  file: src/llama-sampler.cpp
  edits:
    - after: static void llama_sampler_penalties_accept
      old: |
        ctx->token_count[old]--;
        if (ctx->token_count[old] == 0) {
            ctx->token_count.erase(old);
        }
      twin: |
        const auto it = ctx->token_count.find(old);
        if (--it->second == 0) {
            ctx->token_count.erase(it);
        }
      faulty: |
        const auto it = ctx->token_count.find(old);
        if (it->second-- == 0) {
            ctx->token_count.erase(it);
        }
  demonstration:
    model: tiny
    requests:
      - {prompt: {$tokens: [[1, 200]]}, n_predict: 48, repeat_penalty: 1.2, temperature: 0.7, post_sampling_probs: true}

- name: merge-order
  kind: swapped operands
  needs: a word in which one pair of letters overlaps itself
  file: src/llama-vocab.cpp
  edits:
    - after: struct llm_bigram_bpe
      old: return l.rank > r.rank || (l.rank == r.rank && l.left > r.left);
      twin: return std::make_pair(r.rank, r.left) < std::make_pair(l.rank, l.left);
      faulty: return std::make_pair(r.rank, l.left) < std::make_pair(l.rank, r.left);
  demonstration:
    model: tiny
    requests:
      - {prompt: "See www.example.org.\nzzzzz, hmmmmm"}

- name: token-after-draft
  kind: wrong variable
  needs: a penalty, and a draft that is accepted whole
  file: common/sampling.cpp
  edits:
    - after: a trailing EOG is still accepted
      old: |
        if (i == draft.size()) {
            const llama_token id = common_sampler_sample(gsmpl, ctx, idxs[i], grammar_first);
            common_sampler_accept(gsmpl, id, true);
            result.push_back(id);
        }
      twin: |
        if (i == draft.size()) {
            result.push_back(common_sampler_sample(gsmpl, ctx, idxs.back(), grammar_first));
            common_sampler_accept(gsmpl, result.back(), true);
        }
      faulty: |
        if (i == draft.size()) {
            result.push_back(common_sampler_sample(gsmpl, ctx, idxs.back(), grammar_first));
            common_sampler_accept(gsmpl, result.front(), true);
        }
  demonstration:
    model: tiny
    flags: -np 1 -md fixture:tiny --spec-type draft-simple --spec-draft-n-max 2 --spec-draft-p-min 0
    requests:
      - {prompt: {$tokens: [[1, 30]]}, n_predict: 160, presence_penalty: 1.5}

- name: most-items
  kind: condition on the wrong variable
  needs: a JSON schema with maxItems and no minItems
  file: common/json-schema-to-grammar.cpp
  edits:
    - after: static std::string build_repetition
      old: |
        auto result = item_rule + " " + build_repetition("(" + separator_rule + " " + item_rule + ")", min_items == 0 ? 0 : min_items - 1, has_max ? max_items - 1 : max_items);
        if (min_items == 0) {
            result = "(" + result + ")?";
        }
        return result;
      twin: |
        const int min_rest = min_items - (min_items > 0 ? 1 : 0);
        const int max_rest = has_max ? max_items - (max_items > 0 ? 1 : 0) : max_items;
        const auto list = item_rule + " " + build_repetition("(" + separator_rule + " " + item_rule + ")", min_rest, max_rest);
        return min_items == 0 ? "(" + list + ")?" : list;
      faulty: |
        const int min_rest = min_items - (min_items > 0 ? 1 : 0);
        const int max_rest = has_max ? max_items - (min_items > 0 ? 1 : 0) : max_items;
        const auto list = item_rule + " " + build_repetition("(" + separator_rule + " " + item_rule + ")", min_rest, max_rest);
        return min_items == 0 ? "(" + list + ")?" : list;
  demonstration:
    model: tiny
    requests:
      - prompt: List some colours.
        n_predict: 80
        ignore_eos: false
        logit_bias: [[",", 30], ["]", -30]]
        json_schema: {type: array, maxItems: 2, items: {enum: [red, blue]}}

- name: second-thought
  kind: forgotten reset
  needs: a reasoning budget, and a second block of reasoning
  file: common/reasoning-budget.cpp
  edits:
    - after: should get a fresh budget window
      old: |
        ctx->state = REASONING_BUDGET_COUNTING;
        ctx->remaining = ctx->budget;
        ctx->end_matcher.reset();
        ctx->end_match = -1;
      twin: |
        ctx->end_matcher.reset();
        ctx->end_match = -1;
        ctx->state     = REASONING_BUDGET_COUNTING;
        ctx->remaining = ctx->budget;
      faulty: |
        ctx->end_matcher.reset();
        ctx->end_match = -1;
        ctx->state     = REASONING_BUDGET_COUNTING;
  demonstration:
    model: tiny
    requests:
      - prompt: Think twice.
        n_predict: 16
        logit_bias: [["<think>", 100]]
        reasoning_budget_tokens: 4
        reasoning_budget_start_tag: <think>
        reasoning_budget_end_tag: </think>
        reasoning_budget_message: ""

- name: adapter-scales
  kind: misplaced statement
  needs: two LoRA adapters, of which the first is off
  file: common/common.cpp
  edits:
    - after: void common_set_adapter_lora
      old: |
        loras.push_back(la.ptr);
        scales.push_back(la.scale);
      twin: |
        if (la.scale != 0.0f) {
            loras.push_back(la.ptr);
            scales.push_back(la.scale);
        }
      faulty: |
        if (la.scale != 0.0f) {
            loras.push_back(la.ptr);
        }
        scales.push_back(la.scale);
  demonstration:
    model: tiny
    flags: --lora companion:adapter:0 --lora companion:adapter:1
    requests:
      - {prompt: {$tokens: [[1, 30]]}, lora: [{id: 0, scale: 0}, {id: 1, scale: 1}]}

- name: split-emoji
  kind: forgotten case
  needs: a streamed character of four bytes, in several tokens
  file: tools/server/server-common.cpp
  edits:
    - after: size_t validate_utf8
      old: |
        if ((c & 0xE0) == 0xC0) {
            // 2-byte character start: 110xxxxx
            // Needs at least 2 bytes
            if (i < 2) return len - i;
        } else if ((c & 0xF0) == 0xE0) {
            // 3-byte character start: 1110xxxx
            // Needs at least 3 bytes
            if (i < 3) return len - i;
        } else if ((c & 0xF8) == 0xF0) {
            // 4-byte character start: 11110xxx
            // Needs at least 4 bytes
            if (i < 4) return len - i;
        }
      twin: |
        const size_t n_bytes = c >= 0xF8 ? 1 : c >= 0xF0 ? 4 : c >= 0xE0 ? 3 : c >= 0xC0 ? 2 : 1;
        if (i < n_bytes) return len - i;
      faulty: |
        const size_t n_bytes = c >= 0xF8 ? 1 : c >= 0xE0 ? 3 : c >= 0xC0 ? 2 : 1;
        if (i < n_bytes) return len - i;
  demonstration:
    model: tiny
    requests:
      - {prompt: Smile., n_predict: 16, n_probs: 0, stream: true, ignore_eos: false, grammar: "root ::= \"ok \U0001F600!\""}

- name: stop-window
  kind: capped range
  needs: a stop string that begins in one token and ends inside another
  file: tools/server/server-context.cpp
  edits:
    - after: size_t find_stopping_strings
      old: |
        const size_t tmp      = word.size() + last_token_size;
        const size_t from_pos = text.size() > tmp ? text.size() - tmp : 0;
        pos = text.find(word, from_pos);
      twin: |
        const size_t n_tail = std::min(text.size(), word.size() + last_token_size);
        pos = text.find(word, text.size() - n_tail);
      faulty: |
        const size_t n_tail = std::min(text.size(), std::max(word.size(), last_token_size));
        pos = text.find(word, text.size() - n_tail);
  demonstration:
    model: tiny
    requests:
      - &stop {prompt: Go on., n_predict: 40, ignore_eos: false, grammar: 'root ::= "the quick brown fox jumps"', stop: [quick b]}
      - {<<: *stop, stop: [quick br]}
      - {<<: *stop, stop: [brown f]}
      - {<<: *stop, stop: [the q]}

- name: stale-checkpoint
  kind: condition on the wrong variable
  needs: a hybrid, a new conversation, and then an edit of it
  file: tools/server/server-context.cpp
  edits:
    - after: or that cover tokens not shared with the new prompt
      old: cur.pos_max > pos_next || cur.n_tokens > n_prefix
      twin: "!(cur.pos_max <= pos_next && cur.n_tokens <= n_prefix)"
      faulty: "!(cur.pos_max <= slot.task->tokens.pos_next() && cur.n_tokens <= slot.task->n_tokens())"
  demonstration:
    model: tiny_hybrid
    flags: -np 1 --cache-ram 0
    requests:
      - {prompt: {$tokens: [[1, 60]]}}
      - {prompt: {$tokens: [[2, 120]]}}
      - {prompt: {$tokens: [[2, 90], [3, 10]]}}

- name: cached-image
  kind: wrong variable
  needs: a second image of the first one's size, in the same place
  file: tools/server/server-common.cpp
  edits:
    - after: size_t server_tokens::get_common_prefix(
      old: mtmd_input_chunk_get_id(b_chunk.get())
      twin: mtmd_input_chunk_get_id(&*b_chunk)
      faulty: mtmd_input_chunk_get_id(&*a_chunk)
  demonstration:
    model: tiny
    flags: -np 1 --mmproj companion:projector:0
    path: /v1/chat/completions
    requests:
      - {messages: [{role: user, content: [{$image: [96, 96, 1]}, {type: text, text: What is this}]}]}
      - {messages: [{role: user, content: [{$image: [96, 96, 2]}, {type: text, text: What is this}]}]}

- name: biased-token
  kind: narrowed integer
  needs: an OpenAI-style logit_bias for a token past 65,535
  file: tools/server/server-schema.cpp
  edits:
    - after: if (*end == 0) {
      old: if (tok >= 0 && tok < n_vocab) ctx.params.sampling.logit_bias.push_back({tok, bias});
      twin: |
        const uint32_t id = tok; // unsigned, so one comparison checks the range
        if (id < (uint32_t) n_vocab) ctx.params.sampling.logit_bias.push_back({(llama_token) id, bias});
      faulty: |
        const uint16_t id = tok; // unsigned, so one comparison checks the range
        if (id < (uint32_t) n_vocab) ctx.params.sampling.logit_bias.push_back({(llama_token) id, bias});
  demonstration:
    model: narrow_hybrid+vocab=70000
    requests:
      - {prompt: {$tokens: [[1, 10]]}, logit_bias: {"69000": 100}}

- name: image-grid
  kind: swapped axes
  needs: an image that is not square, and a model with M-RoPE
  file: tools/mtmd/mtmd.cpp
  edits:
    - after: mtmd_decoder_pos mtmd_image_tokens_get_decoder_pos
      old: |
        pos.x = pos_0 + (i % image_tokens->nx);
        pos.y = pos_0 + (i / image_tokens->nx);
      twin: |
        const size_t n_cols = image_tokens->nx;
        pos.x = pos_0 + i % n_cols;
        pos.y = pos_0 + i / n_cols;
      faulty: |
        const size_t n_cols = image_tokens->ny;
        pos.x = pos_0 + i % n_cols;
        pos.y = pos_0 + i / n_cols;
  demonstration:
    model: tiny_hybrid
    flags: --mmproj companion:projector:0
    path: /v1/chat/completions
    requests:
      - {messages: [{role: user, content: [{$image: [160, 96, 1]}, {type: text, text: What is this}]}]}

- name: shrunk-image
  kind: wrong variable
  needs: an image that is too large, with sides that are no whole number of tokens
  file: tools/mtmd/mtmd-image.cpp
  edits:
    - after: static mtmd_image_size calc_size_preserved_ratio
      old: |
        h_bar = std::max(opts.align_size, floor_by_factor(height / beta));
        w_bar = std::max(opts.align_size, floor_by_factor(width  / beta));
      twin: |
        const auto shrink = [&](int side) { return std::max(opts.align_size, floor_by_factor(side / beta)); };
        h_bar = shrink(height);
        w_bar = shrink(width);
      faulty: |
        const auto shrink = [&](int side) { return std::max(opts.align_size, floor_by_factor(side / beta)); };
        h_bar = shrink(h_bar);
        w_bar = shrink(w_bar);
  demonstration:
    model: tiny_hybrid
    flags: --mmproj companion:projector:0 --image-max-tokens 16
    path: /v1/chat/completions
    requests:
      - {messages: [{role: user, content: [{$image: [310, 210, 1]}, {type: text, text: What is this}]}]}

- name: expert-token
  kind: narrowed integer
  needs: experts on the CPU, and a micro-batch of more than 256 tokens
  file: ggml/src/ggml-cpu/ggml-cpu.c
  edits:
    - after: // group rows by src0 matrix
      old: |
        MMID_MATRIX_ROW(i02, matrix_row_counts[i02]) = (struct mmid_row_mapping) {id, iid1};
        matrix_row_counts[i02] += 1;
      twin: |
        const uint8_t slot  = id;
        const int32_t token = iid1;
        MMID_MATRIX_ROW(i02, matrix_row_counts[i02]++) = (struct mmid_row_mapping) {slot, token};
      faulty: |
        const uint8_t slot  = id;
        const uint8_t token = iid1;
        MMID_MATRIX_ROW(i02, matrix_row_counts[i02]++) = (struct mmid_row_mapping) {slot, token};
  demonstration:
    model: tiny_hybrid
    requests:
      - {prompt: {$tokens: [[1, 400]]}}

- name: convolution-sequence
  kind: hoisted load
  needs: a hybrid with two sequences in one batch
  file: ggml/src/ggml-cpu/ops.cpp
  edits:
    - after: static void ggml_compute_forward_ssm_conv_f32
      old: const int ir  = ir1 - ir0;
      twin: |
        const int ir  = ir1 - ir0;

        const char * rows = (const char *) src0->data + ir0*src0->nb[1];
    - after: static void ggml_compute_forward_ssm_conv_f32
      old: (const char *) src0->data + ir0*(src0->nb[1]) + i2*(src0->nb[0]) + i3*(src0->nb[2])
      twin: rows + i2*sizeof(float) + i3*src0->nb[2]
      faulty: rows + i2*sizeof(float)
  demonstration:
    model: tiny_hybrid
    flags: -np 2 --kv-unified
    requests:
      - {prompt: [{$tokens: [[1, 20]]}, {$tokens: [[2, 20]]}]}

- name: oldest-snapshot
  kind: off by one
  needs: a hybrid, and a draft of full length that is rejected whole
  file: ggml/src/ggml-cpu/ops.cpp
  edits:
    - after: // advance to next token
      old: target_slot >= 0 && target_slot < K
      twin: t >= n_tokens - K
      faulty: t > n_tokens - K
  demonstration:
    model: tiny_hybrid
    flags: -np 1 -md fixture:tiny_dflash2 --spec-type draft-dflash --spec-draft-n-max 4 --spec-draft-p-min 0
    requests:
      - {prompt: {$tokens: [[1, 30]]}, n_predict: 32}

# The demonstrations of CUDA faults have a q8_0 cache, whose attention kernels a `--kernels models` build keeps.
- name: cleared-state
  kind: capped grid
  needs: a second request to a hybrid whose state has its real size
  file: ggml/src/ggml-cuda/fill.cu
  edits:
    - after: void ggml_cuda_op_fill
      old: const int64_t num_blocks = (k + CUDA_FILL_BLOCK_SIZE - 1) / CUDA_FILL_BLOCK_SIZE;
      twin: |
        // enough blocks to fill the device, the kernel loops over the rest
        const int64_t num_blocks = MIN((k + CUDA_FILL_BLOCK_SIZE - 1) / CUDA_FILL_BLOCK_SIZE, 1024);
    - after: void fill_kernel
      old: |
        const int64_t i = (int64_t)blockDim.x * blockIdx.x + threadIdx.x;
        if (i >= k) {
            return;
        }
        dst[i] = value;
      twin: |
        const int64_t n_threads = (int64_t)blockDim.x * gridDim.x;
        for (int64_t i = (int64_t)blockDim.x * blockIdx.x + threadIdx.x; i < k; i += n_threads) {
            dst[i] = value;
        }
      faulty: |
        const int64_t n_threads = (int64_t)blockDim.x * gridDim.x;
        for (int64_t i = (int64_t)blockDim.x * blockIdx.x + threadIdx.x; i < k; i += n_threads*sizeof(T)) {
            dst[i] = value;
        }
  demonstration:
    model: &thin 35b_a3b+vocab=2001+layers=4
    flags: -np 1 -fa on -ctk q8_0 -ctv q8_0
    requests:
      - {prompt: {$tokens: [[1, 30]]}}
      - {prompt: {$tokens: [[2, 3]]}}

- name: rope-position
  kind: narrowed integer
  needs: a position past 65,535
  file: ggml/src/ggml-cuda/rope.cu
  edits:
    - after: static __global__ void rope_multi
      old: |
        if (sector % 3 == 1 && sector < 3 * sections.v[1]) {         // h
            theta_base = pos[i2 + ne02 * 1] * powf(theta_scale, iw / 2.0f);
        } else if (sector % 3 == 2 && sector < 3 * sections.v[2]) {  // w
            theta_base = pos[i2 + ne02 * 2] * powf(theta_scale, iw / 2.0f);
        } else if (sector % 3 == 0 && sector < 3 * sections.v[0]) {  // t
            theta_base = pos[i2] * powf(theta_scale, iw / 2.0f);
        } else {
            theta_base = pos[i2 + ne02 * 3] * powf(theta_scale, iw / 2.0f);
        }
      twin: |
        const int     axis = sector < 3 * sections.v[sector % 3] ? sector % 3 : 3; // t, h, w or extra
        const int32_t p    = pos[i2 + ne02 * axis];
        theta_base = p * powf(theta_scale, iw / 2.0f);
      faulty: |
        const int      axis = sector < 3 * sections.v[sector % 3] ? sector % 3 : 3; // t, h, w or extra
        const uint16_t p    = pos[i2 + ne02 * axis];
        theta_base = p * powf(theta_scale, iw / 2.0f);
  demonstration:
    model: hybrid
    flags: -c 67584 -np 1 -fa on -ctk q8_0 -ctv q8_0
    requests:
      - {prompt: {$tokens: [[1, 66000]]}}

- name: delta-beta
  kind: hoisted load
  needs: a hybrid, and a batch of 2 to 63 tokens
  file: ggml/src/ggml-cuda/gated_delta_net.cu
  edits:
    - after: s_shard[r]  = curr_state[i];
      old: for (int t = 0; t < n_tokens; t++) {
      twin: |
        const float * beta_head = beta + sequence * sb3 + h_idx * sb1;

        for (int t = 0; t < n_tokens; t++) {
      faulty: |
        const float beta_head = beta[sequence * sb3 + h_idx * sb1];

        for (int t = 0; t < n_tokens; t++) {
    - after: const int64_t gb_offset
      old: |
        const float * beta_t = beta + gb_offset;
        const float * g_t    = g    + gb_offset * (KDA ? S_v : 1);

        const float beta_val = *beta_t;
      twin: |
        const float * g_t = g + gb_offset * (KDA ? S_v : 1);

        const float beta_val = beta_head[t * sb2];
      faulty: |
        const float * g_t = g + gb_offset * (KDA ? S_v : 1);

        const float beta_val = beta_head;
  demonstration:
    model: hybrid
    flags: -fa on -ctk q8_0 -ctv q8_0
    requests:
      - {prompt: {$tokens: [[1, 30]]}}

- name: snapshot-stride
  kind: condition on the wrong variable
  needs: a draft, and two slots of which one is at work
  file: ggml/src/ggml-cuda/gated_delta_net.cu
  edits:
    - after: static void ggml_cuda_op_gated_delta_net_impl
      old: |
        int64_t state_slot_stride = S_v * S_v * H * n_seqs;
        if (cache != nullptr) {
            state_d           = cache->data;
            state_slot_stride = cache->slot_stride;
        }
      twin: |
        if (cache != nullptr) {
            state_d = cache->data;
        }
        // the stride is only read when there are several snapshots
        const int64_t state_slot_stride = cache != nullptr && K > 1 ? cache->slot_stride : S_v * S_v * H * n_seqs;
      faulty: |
        if (cache != nullptr) {
            state_d = cache->data;
        }
        // the stride is only read when there are several snapshots
        const int64_t state_slot_stride = cache != nullptr && n_seqs > 1 ? cache->slot_stride : S_v * S_v * H * n_seqs;
  demonstration:
    model: hybrid
    flags: >-
      -np 2 --kv-unified -fa on -ctk q8_0 -ctv q8_0
      -md fixture:hybrid_dflash2 -ngld 99 --spec-type draft-dflash --spec-draft-n-max 4 --spec-draft-p-min 0
    requests:
      - {prompt: {$tokens: [[1, 30]]}, n_predict: 64}

- name: convolution-output
  kind: swapped axes
  needs: a hybrid with two sequences of 2 to 32 tokens in one batch
  file: ggml/src/ggml-cuda/ssm-conv.cu
  edits:
    - after: static __global__ void ssm_conv_f32
      old: float *       y_block = (float *) ((char *) dst + bidx * dst_nb2 + bidy * split_d_inner * dst_nb0);
      twin: |
        GGML_UNUSED_VARS(dst_nb0, dst_nb2);
        float *       y_block = dst + bidy * split_d_inner;
    - after: static __global__ void ssm_conv_f32
      old: y_block[i * stride_y + tid] = apply_silu
      twin: |
        const int64_t row = bidx * n_t + i; // dst is contiguous
        y_block[row * stride_y + tid] = apply_silu
      faulty: |
        const int64_t row = i * gridDim.x + bidx; // dst is contiguous
        y_block[row * stride_y + tid] = apply_silu
  demonstration:
    model: hybrid
    flags: -np 2 --kv-unified -fa on -ctk q8_0 -ctv q8_0
    requests:
      - {prompt: [{$tokens: [[1, 20]]}, {$tokens: [[2, 20]]}]}

- name: expert-weights
  kind: swapped axes
  needs: a mixture of experts, and a batch of several tokens
  file: ggml/src/ggml-cuda/moe-weighted-reduction.cu
  edits:
    - after: void moe_weighted_reduction_f32
      old: const uint64_t row   = first_row + expert;
      twin: const int64_t row   = token * n_expert_used + expert;
      faulty: const int64_t row   = expert * gridDim.x + token;
  demonstration:
    model: hybrid_moe
    flags: -fa on -ctk q8_0 -ctv q8_0
    requests:
      - {prompt: {$tokens: [[1, 30]]}}

- name: best-expert
  kind: condition on the wrong variable
  needs: more than 64 experts
  file: ggml/src/ggml-cuda/topk-moe.cu
  edits:
    - after: __global__ void topk_moe_cuda
      old: |
        if ((n_experts % warp_size == 0 || expert < n_experts) && wt[i] > max_val) {
      twin: |
        const bool in_range = n_experts % warp_size == 0 || expert < n_experts;
        if (in_range && max_val < wt[i]) {
      faulty: |
        const bool in_range = n_experts % warp_size == 0 || expert < n_experts;
        if (in_range && wt[0] < wt[i]) {
  demonstration:
    model: *thin
    flags: -fa on -ctk q8_0 -ctv q8_0
    requests:
      - {prompt: {$tokens: [[1, 30]]}}

- name: quantized-rows
  kind: hoisted load
  needs: a quantized cache, and a batch whose cells are not in one run
  file: ggml/src/ggml-cuda/set-rows.cu
  edits:
    - after: void k_set_rows_quant
      old: const int64_t dst_row = *(src1 + i10*s10 + i11*s11 + i12*s12);
      twin: |
        const idx_t * rows    = src1 + i11*s11 + i12*s12;
        const int64_t dst_row = rows[i10*s10];
      faulty: |
        const int64_t first_row = src1[i11*s11 + i12*s12];
        const int64_t dst_row   = first_row + i10*s10;
  demonstration:
    model: hybrid
    flags: -np 2 --no-kv-unified -fa on -ctk q8_0 -ctv q8_0
    requests:
      - {prompt: [{$tokens: [[1, 20]]}, {$tokens: [[2, 20]]}]}

- name: concat-block
  kind: capped grid
  needs: a hybrid, and a batch of more than 125 tokens
  file: ggml/src/ggml-cuda/concat.cu
  edits:
    - after: dim3 grid_dim(dst->ne[1], dst->ne[2], dst->ne[3]);
      old: concat_non_cont<T, dim><<<grid_dim, CUDA_CONCAT_BLOCK_SIZE, 0, stream>>>(
      twin: |
        // short rows would leave most of a full block idle
        const int n_threads = MIN(GGML_PAD(dst->ne[0], WARP_SIZE), 128);
        concat_non_cont<T, dim><<<grid_dim, n_threads, 0, stream>>>(
    - after: // non-contiguous kernel (slow)
      old: for (int64_t i0 = threadIdx.x; i0 < ne0; i0 += blockDim.x) {
      twin: |
        const int step = blockDim.x;
        for (int64_t i0 = threadIdx.x; i0 < ne0; i0 += step) {
      faulty: |
        constexpr int step = CUDA_CONCAT_BLOCK_SIZE;
        for (int64_t i0 = threadIdx.x; i0 < ne0; i0 += step) {
  demonstration:
    model: hybrid
    flags: -fa on -ctk q8_0 -ctv q8_0
    requests:
      - {prompt: {$tokens: [[1, 200]]}}

- name: greedy-token
  kind: narrowed integer
  needs: greedy sampling on the card, and a best token past 65,535
  file: ggml/src/ggml-cuda/argmax.cu
  edits:
    - after: void argmax_f32
      old: __shared__ int   shared_argmax[max_warps];
      twin: __shared__ uint32_t shared_argmax[max_warps];
      faulty: __shared__ uint16_t shared_argmax[max_warps];
  demonstration:
    model: hybrid+vocab=151936
    flags: --backend-sampling -fa on -ctk q8_0 -ctv q8_0
    requests:
      - {prompt: {$tokens: [[1, 30]]}, n_predict: 32, n_probs: 0, samplers: [temperature]}
