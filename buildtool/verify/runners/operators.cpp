// Runs a tree's operator tests (TESTS names their file) with fixed inputs, and prints a digest of each output
// in place of comparing it with the CPU's. `-b DEVICE` names the back end.
//
// BUILDTOOL_OPERATORS picks the cases, as in ",ROPE,MUL_MAT:q5_K,": those that hold such a node, with a source
// or result of that type. The cases are dealt out to BUILDTOOL_SLICES processes, of which this is number
// BUILDTOOL_SLICE, from 0. A process takes the cases whose ticket leaves its number as the remainder.
// BUILDTOOL_SKIPPED names a file with the numbers of the cases to pass over.

// These come before the macros below, which must not reach into them.
#include "ggml-backend.h"
#include "ggml.h"
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <future>
#include <random>
#include <regex>
#include <set>
#include <thread>
#include <vector>

namespace buildtool {

constexpr int64_t MOST_ELEMENTS = 1 << 24; // in a tensor; larger cases take seconds each

static long slices, slice;
static long number; // of the current case, whether it runs or not
static long ticket; // of the current case
static unsigned seed;
static std::set<long> skipped;
static ggml_context *tensors; // of the current case

static ggml_cgraph *begin_case(ggml_context *context) {
    tensors = context;
    srand(seed = ++number * 1000);
    return ggml_new_graph(context);
}

static bool is_wanted(const ggml_tensor *node) {
    static const char *wanted = getenv("BUILDTOOL_OPERATORS");
    char entry[128];
    snprintf(entry, sizeof entry, ",%s,", ggml_op_desc(node));
    if (strstr(wanted, entry)) return true;
    const ggml_tensor *parts[] = {node, node->src[0], node->src[1], node->src[2]};
    for (const ggml_tensor *part : parts) {
        if (!part) continue;
        snprintf(entry, sizeof entry, ",%s:%s,", ggml_op_desc(node), ggml_type_name(part->type));
        if (strstr(wanted, entry)) return true;
    }
    return false;
}

// ggml takes seconds to build the tables with which it quantizes to some types, so one process gets all cases of each.
static long ticket_of_case() {
    for (ggml_tensor *node = ggml_get_first_tensor(tensors); node; node = ggml_get_next_tensor(tensors, node)) {
        const char *name = ggml_type_name(node->type);
        if (!strncmp(name, "iq1", 3)) return 0; // these share one table
        if (!strncmp(name, "iq2", 3) || !strncmp(name, "iq3", 3)) return node->type;
    }
    return number;
}

// The tests ask this of every tensor of a case, and pass over the case at any refusal.
static bool takes(ggml_backend_t backend, const ggml_tensor *tensor) {
    static long decided = -1;
    static bool taken;
    if (decided != number) {
        decided = number;
        ticket = ticket_of_case();
        taken = false;
        if (ticket % slices != slice || skipped.count(number)) return false;
        for (ggml_tensor *node = ggml_get_first_tensor(tensors); node; node = ggml_get_next_tensor(tensors, node)) {
            taken = taken || is_wanted(node);
        }
    }
    return taken && ggml_nelements(tensor) <= MOST_ELEMENTS && ggml_backend_supports_op(backend, tensor);
}

// This file is compiled without optimisation, since that takes minutes, and the library's generators would then crawl.
__attribute__((always_inline)) inline uint32_t next_random(uint64_t &state) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 40; // 24 bits
}

struct Aborted {};

static bool print_digest(ggml_backend_t backend, ggml_backend_t other, ggml_cgraph *graph) {
    if (backend == other) return true; // the test's own check that a case repeats
    ggml_set_abort_callback([](const char *) { throw Aborted{}; }); // as for a kernel that the build left out
    try {
        if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) throw Aborted{};
        // Only the result counts: a back end that fuses nodes doesn't write those before it.
        int last = ggml_graph_n_nodes(graph) - 1;
        while (last > 0 && ggml_graph_node(graph, last)->op == GGML_OP_NONE) last--;
        uint64_t digest = 0;
        // The nodes after it are guards, which show a write past a tensor's end.
        for (int at = last; at < ggml_graph_n_nodes(graph); at++) {
            const ggml_tensor *node = ggml_graph_node(graph, at);
            std::vector<uint64_t> words(ggml_nbytes(node) / 8 + 1);
            ggml_backend_tensor_get(node, words.data(), 0, ggml_nbytes(node));
            for (uint64_t *word = words.data(), *end = word + words.size(); word < end; word++) {
                digest = (digest ^ *word) * 0x9e3779b97f4a7c15u;
                digest ^= digest >> 32;
            }
        }
        printf("<buildtool %ld %ld %016" PRIx64 ">", number, ticket, digest);
    } catch (Aborted) {
        printf("<buildtool %ld %ld aborted>", number, ticket);
    }
    ggml_set_abort_callback(nullptr);
    return true;
}

} // namespace buildtool

namespace std {

struct buildtool_seeds {
    unsigned operator()() const { return ++buildtool::seed * 2654435761u; }
};

template <typename Real = double> struct buildtool_uniform {
    Real low, high;
    uint64_t state = 0; // the first call takes it from the engine
    buildtool_uniform(Real low = 0, Real high = 1) : low(low), high(high) {}
    template <typename Engine> __attribute__((always_inline)) Real operator()(Engine &engine) {
        if (!state) state = engine();
        return low + (high - low) * buildtool::next_random(state) / 0x1000000;
    }
};

} // namespace std

#define random_device buildtool_seeds
#define uniform_real_distribution buildtool_uniform
#define thread_local // so that no generator carries over from one case to the next
#define ggml_new_graph buildtool::begin_case
#define ggml_backend_supports_op buildtool::takes
#define ggml_backend_compare_graph_backend(backend, other, graph, ...) buildtool::print_digest(backend, other, graph)
#define main run_tests
#include TESTS
#undef main

int main(int argc, char **argv) {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    buildtool::slices = atol(getenv("BUILDTOOL_SLICES"));
    buildtool::slice = atol(getenv("BUILDTOOL_SLICE"));
    std::ifstream skipped(getenv("BUILDTOOL_SKIPPED"));
    for (long number; skipped >> number;) buildtool::skipped.insert(number);
    run_tests(argc, argv);
    printf("\n<buildtool end>\n");
}
