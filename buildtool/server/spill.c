// Preloaded beside the tap into a reference that doesn't fit the card. On each card, the first buffer that is larger
// than BUILDTOOL_SPILL_MIB gets that many of its first MiB from the host's memory. That buffer normally holds the
// weights. The server sees one range of addresses and launches the same kernels, which read the spilled part over the
// bus, so it is slower and gives the same bits.
//
// The memory is pinned and mapped, not managed, so no page ever moves. The driver needs CUDA 12.2 for that.
// No header of CUDA is used, since a machine that verifies an archive may have none.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { CUDA_SUCCESS = 0, CUDA_OUT_OF_MEMORY = 2 };
enum { PINNED = 1, READ_AND_WRITE = 3 };
enum { ON_A_CARD = 1, ON_A_NUMA_NODE = 3 };
enum { MOST_CARDS = 64 };
enum { MIB = 1 << 20, PAGE_BYTES = 2 * MIB };

// These are the driver's CUmemLocation, CUmemAllocationProp and CUmemAccessDesc.
struct location {
    int type, id;
};
struct properties {
    int type, handle_types;
    struct location location;
    void *for_windows;
    uint64_t flags;
};
struct access {
    struct location location;
    int flags;
};

static void *spilled_buffers[MOST_CARDS];

// The function of the CUDA runtime that we stand in front of. A back end loaded with dlopen sees libraries that we don't.
static void *find_in_runtime(const char *name, void *caller) {
    void *function = dlsym(RTLD_NEXT, name);
    Dl_info caller_file;
    if (!function && dladdr(caller, &caller_file)) {
        function = dlsym(dlopen(caller_file.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
    }
    return function;
}

// Call a function of the driver. If it fails, the function that uses this macro reports a lack of memory.
#define CALL_DRIVER(name, parameters, ...) \
    do { \
        int (*function) parameters = (int (*) parameters)dlsym(dlopen("libcuda.so.1", RTLD_LAZY), #name); \
        int status = function(__VA_ARGS__); \
        if (status != CUDA_SUCCESS) { \
            fprintf(stderr, "buildtool spill: %s returned %d\n", #name, status); \
            return CUDA_OUT_OF_MEMORY; \
        } \
    } while (0)

static int find_current_card(int *card) {
    CALL_DRIVER(cuCtxGetDevice, (int *), card);
    return CUDA_SUCCESS;
}

static int map_new_memory(uint64_t address, size_t size, struct location location) {
    struct properties properties = {.type = PINNED, .location = location};
    uint64_t memory;
    CALL_DRIVER(cuMemCreate, (uint64_t *, size_t, struct properties *, uint64_t), &memory, size, &properties, 0);
    CALL_DRIVER(cuMemMap, (uint64_t, size_t, size_t, uint64_t, uint64_t), address, size, 0, memory, 0);
    return CUDA_SUCCESS;
}

static int allocate_spilled(void **buffer, size_t size, size_t host_size, int card) {
    size = (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    uint64_t address;
    CALL_DRIVER(cuMemAddressReserve, (uint64_t *, size_t, size_t, uint64_t, uint64_t), &address, size, 0, 0, 0);

    struct location on_host = {ON_A_NUMA_NODE, 0};
    struct location on_card = {ON_A_CARD, card};
    if (map_new_memory(address, host_size, on_host) != CUDA_SUCCESS) return CUDA_OUT_OF_MEMORY;
    if (map_new_memory(address + host_size, size - host_size, on_card) != CUDA_SUCCESS) return CUDA_OUT_OF_MEMORY;

    struct access access = {on_card, READ_AND_WRITE};
    CALL_DRIVER(cuMemSetAccess, (uint64_t, size_t, struct access *, size_t), address, size, &access, 1);
    *buffer = spilled_buffers[card] = (void *)address;
    return CUDA_SUCCESS;
}

int cudaMalloc(void **buffer, size_t size) {
    size_t host_size = (size_t)atoi(getenv("BUILDTOOL_SPILL_MIB")) * MIB;
    int card;
    if (size > host_size && find_current_card(&card) == CUDA_SUCCESS && card < MOST_CARDS && !spilled_buffers[card]) {
        return allocate_spilled(buffer, size, host_size, card);
    }
    int (*real)(void **, size_t) = find_in_runtime("cudaMalloc", __builtin_return_address(0));
    return real(buffer, size);
}

// The runtime doesn't know a spilled buffer. The server frees its weights only as it ends, and the driver then does it.
int cudaFree(void *buffer) {
    for (int card = 0; buffer && card < MOST_CARDS; card++) {
        if (buffer == spilled_buffers[card]) return CUDA_SUCCESS;
    }
    int (*real)(void *) = find_in_runtime("cudaFree", __builtin_return_address(0));
    return real(buffer);
}
