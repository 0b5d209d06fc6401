// Preloaded beside the tap to record digests of the nodes of ggml's graphs. It only explains a difference:
// no verdict rests on a run that has it. It is compiled with the headers of the server's own tree.
//
// Reading a node makes the scheduler stop there, which parts fused kernels and CUDA graphs. So of most graphs
// only what lasts is read: what they write to a cache, and their outputs. The graph with the number
// BUILDTOOL_OBSERVE_GRAPH is listed whole and read as BUILDTOOL_OBSERVE_LEVEL says, and nothing after it is.
//
// observer.py reads the lines that go to the file BUILDTOOL_OBSERVE.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ggml-backend.h"

enum level { LASTING, FORKS, EVERY };
enum { CHUNK_BYTES = 1 << 20, LANES = 4 };

int buildtool_tap_call(int *context);  // in tap.c

static FILE *file;
static enum level level;  // of the graph in hand
static struct ggml_tensor **nodes;
static int node_count;
static const struct ggml_tensor **inputs_read;
static int input_count;

static void die(const char *what) {
    fprintf(stderr, "buildtool observer: fatal: %s\n", what);
    _exit(97);
}

static void *resized(void *memory, size_t size) {
    if (!(memory = realloc(memory, size + 1))) die("out of memory");
    return memory;
}

// The digest in the making. A deep run passes tens of gigabytes through it, for which BLAKE2b is too slow.
// Each step is one-to-one, so a change to a single word always changes the digest.
static uint64_t lanes[LANES], chunk[CHUNK_BYTES / sizeof(uint64_t)];
static size_t filled;

static uint64_t mix(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15;
    return state ^ state >> 29;
}

static void absorb_chunk(void) {
    size_t padding = -filled % sizeof lanes;
    memset((char *)chunk + filled, 0, padding);
    for (size_t word = 0; word < (filled + padding) / sizeof *chunk; word += LANES) {
        for (int lane = 0; lane < LANES; lane++) lanes[lane] = mix(lanes[lane], chunk[word + lane]);
    }
    filled = 0;
}

static void absorb(const struct ggml_tensor *tensor, size_t offset, size_t size) {
    while (size) {
        size_t part = size < CHUNK_BYTES - filled ? size : CHUNK_BYTES - filled;
        ggml_backend_tensor_get(tensor, (char *)chunk + filled, offset, part);
        filled += part, offset += part, size -= part;
        if (filled == CHUNK_BYTES) absorb_chunk();
    }
}

// Absorb the elements of dimensions 0 to `dimension`, without the gaps that a view may have between them.
static void absorb_elements(const struct ggml_tensor *tensor, int dimension, size_t offset) {
    size_t size = ggml_type_size(tensor->type);
    bool has_gaps = false;
    int64_t count = 1;
    for (int i = 0; i <= dimension; i++) {
        count = i ? tensor->ne[i] : tensor->ne[0] / ggml_blck_size(tensor->type);
        has_gaps |= count > 1 && tensor->nb[i] != size;
        size *= count;
    }
    if (!has_gaps) {
        absorb(tensor, offset, size);
        return;
    }
    for (int64_t i = 0; i < count; i++) absorb_elements(tensor, dimension - 1, offset + i * tensor->nb[dimension]);
}

static int ascending(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

// The result of SET_ROWS is the whole cache, so only the rows that it wrote are absorbed, neighbours together.
static void absorb_written_rows(const struct ggml_tensor *node) {
    const struct ggml_tensor *indices = node->src[1];
    int64_t count = ggml_nelements(indices), *rows = resized(NULL, count * sizeof *rows);
    ggml_backend_tensor_get(indices, rows, 0, ggml_nbytes(indices));
    for (int64_t i = count - 1; indices->type == GGML_TYPE_I32 && i >= 0; i--) {
        int32_t narrow;
        memcpy(&narrow, (char *)rows + i * sizeof narrow, sizeof narrow);
        rows[i] = narrow;
    }
    qsort(rows, count, sizeof *rows, ascending);
    for (int64_t first = 0, end; first < count; first = end) {
        end = first + 1;
        while (end < count && rows[end] == rows[end - 1] + 1) end++;
        absorb(node, rows[first] * node->nb[1], (end - first) * node->nb[1]);
    }
    free(rows);
}

// By name, since older trees don't have this operator.
static bool sets_rows(const struct ggml_tensor *node) {
    return !strcmp(ggml_op_name(node->op), "SET_ROWS") && ggml_is_contiguous(node) &&
           node->ne[2] * node->ne[3] == 1 && ggml_is_contiguous(node->src[1]);
}

static uint64_t digest_of(const struct ggml_tensor *tensor) {
    memset(lanes, 0, sizeof lanes);
    if (sets_rows(tensor)) {
        absorb_written_rows(tensor);
    } else {
        absorb_elements(tensor, GGML_MAX_DIMS - 1, 0);
    }
    absorb_chunk();
    uint64_t digest = 0;
    for (int lane = 0; lane < LANES; lane++) digest = mix(digest, lanes[lane]);
    return digest;
}

static const struct ggml_tensor *owner_of(const struct ggml_tensor *tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

// Whether a tensor lives only as long as its graph, unlike a weight or a cache.
static bool is_transient(const struct ggml_tensor *tensor) {
    ggml_backend_buffer_t buffer = owner_of(tensor)->buffer;
    return buffer && ggml_backend_buffer_get_usage(buffer) == GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}

static const char *storage_of(const struct ggml_tensor *tensor) {
    if (is_transient(tensor)) return "graph";
    ggml_backend_buffer_t buffer = owner_of(tensor)->buffer;
    return buffer && ggml_backend_buffer_get_usage(buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS ? "weight" : "cache";
}

static bool computes(const struct ggml_tensor *node) {
#ifdef HAS_COMPUTE_FLAG  // a graph may hold branches that this batch doesn't take
    if (!(node->flags & GGML_TENSOR_FLAG_COMPUTE)) return false;
#endif
    return node->op != GGML_OP_NONE && node->op != GGML_OP_VIEW && node->op != GGML_OP_RESHAPE &&
           node->op != GGML_OP_PERMUTE && node->op != GGML_OP_TRANSPOSE && !ggml_is_empty(node);
}

static bool is_output(const struct ggml_tensor *node) {
    return node->flags & GGML_TENSOR_FLAG_OUTPUT || node == nodes[node_count - 1];
}

// Kernels are seldom fused across a result that several nodes use.
static bool is_fork(const struct ggml_tensor *node) {
    int uses = 0;
    for (int i = 0; i < node_count && uses < 2; i++) {
        for (int j = 0; j < GGML_MAX_SRC; j++) uses += nodes[i]->src[j] == node;
    }
    return uses > 1;
}

static bool is_wanted(const struct ggml_tensor *node) {
    if (!computes(node)) return false;
    return level == EVERY || !is_transient(node) || is_output(node) || (level == FORKS && is_fork(node));
}

static const char *part_of(const struct ggml_tensor *tensor) {
    if (tensor->op == GGML_OP_NONE) return "input";
    if (!computes(tensor)) return "view";
    if (!is_transient(tensor)) return "cache";
    return is_output(tensor) ? "output" : "step";
}

static void put_name(const struct ggml_tensor *tensor) {
    fputc('\t', file);
    for (const char *c = ggml_get_name(tensor); *c; c++) fputc(*c >= ' ' && *c <= '~' ? *c : '?', file);
}

static void put_shape(const struct ggml_tensor *tensor) {
    for (int i = 0; i < GGML_MAX_DIMS; i++) fprintf(file, "%lld ", (long long)tensor->ne[i]);
}

static void put(const struct ggml_tensor *tensor, bool with_digest) {
    ggml_backend_buffer_t buffer = owner_of(tensor)->buffer;
    fprintf(file, "%s\t%p", part_of(tensor), (const void *)tensor);
    put_name(is_transient(tensor) ? tensor : owner_of(tensor));
    fprintf(file, "\t%s\t%s\t%s\t", ggml_op_desc(tensor), ggml_type_name(tensor->type),
            buffer ? ggml_backend_buffer_name(buffer) : "");
    put_shape(tensor);
    fputc('\t', file);
    if (with_digest) fprintf(file, "%016llx", (unsigned long long)digest_of(tensor));
    for (int i = 0; level != LASTING && i < GGML_MAX_SRC; i++) {
        const struct ggml_tensor *source = tensor->src[i];
        if (!source) continue;
        fprintf(file, "\t%p\t%s", (const void *)source, storage_of(source));
        put_name(is_transient(source) ? source : owner_of(source));
        fprintf(file, "\t%s\t", ggml_type_name(source->type));
        put_shape(source);
    }
    fputc('\n', file);
}

// What the host filled in for a node, such as a mask. Quantized ones are copies of weights, which may be partial.
static void put_inputs(const struct ggml_tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        const struct ggml_tensor *input = node->src[i] ? owner_of(node->src[i]) : NULL;
        if (!input || input->op != GGML_OP_NONE || !is_transient(input) || ggml_is_quantized(input->type)) continue;
        bool skip = input->data == node->data;  // the node has overwritten it
        for (int j = 0; j < input_count; j++) skip |= inputs_read[j] == input;
        if (skip) continue;
        inputs_read = resized(inputs_read, (input_count + 1) * sizeof *inputs_read);
        inputs_read[input_count++] = input;
        put(input, true);
    }
}

// The scheduler asks of each node whether we want it, and calls again once it has computed one that we do.
static bool observe(struct ggml_tensor *node, bool ask, void *unused) {
    if (ask) {
        bool wanted = is_wanted(node);
        if (!wanted && level != LASTING && node->op != GGML_OP_NONE) put(node, false);
        return wanted;
    }
    if (level == EVERY) put_inputs(node);
    put(node, true);
    return true;
}

static long setting(const char *name) {
    const char *value = getenv(name);
    return value ? atol(value) : -1;
}

enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t scheduler, struct ggml_cgraph *graph) {
    static long graphs;
    __typeof__(ggml_backend_sched_graph_compute_async) *real = dlsym(RTLD_NEXT, __func__);
    long chosen = setting("BUILDTOOL_OBSERVE_GRAPH");
    int context, call = buildtool_tap_call(&context);
    if (call < 0 || (chosen >= 0 && graphs > chosen)) return real(scheduler, graph);

    struct stat capture;
    if (!file) file = fopen(getenv("BUILDTOOL_OBSERVE"), "we");
    if (!file || stat(getenv("BUILDTOOL_TAP"), &capture)) die("can't open the captures");
    fprintf(file, "graph\t%d\t%d\t%lld\n", call, context, (long long)capture.st_size);
    level = graphs++ == chosen ? setting("BUILDTOOL_OBSERVE_LEVEL") : LASTING;
    nodes = ggml_graph_nodes(graph), node_count = ggml_graph_n_nodes(graph), input_count = 0;
    ggml_backend_sched_set_eval_callback(scheduler, observe, NULL);
    enum ggml_status status = real(scheduler, graph);
    ggml_backend_sched_set_eval_callback(scheduler, NULL, NULL);
    if (fflush(file)) die("can't write the nodes");
    return status;
}
