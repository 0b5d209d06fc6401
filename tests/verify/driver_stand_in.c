/* Stands in for the driver and for the CUDA runtime, since there is no card. It prints what it is asked for, as read
 * through CUDA's real header. The card is number 1. With OLD_DRIVER set, no memory of the host can be mapped. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

enum { MIB = 1 << 20 };
static const CUdeviceptr START = 1ULL << 40;

static const char *name_of(CUmemLocation location) {
    if (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA && location.id == 0) return "host";
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == 1 ? "card" : "unknown";
}

CUresult cuCtxGetDevice(CUdevice *card) {
    *card = 1;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr wanted, unsigned long long flags) {
    *address = START;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *memory, size_t size, const CUmemAllocationProp *properties, unsigned long long flags) {
    if (properties->type != CU_MEM_ALLOCATION_TYPE_PINNED || size % (2 * MIB) || getenv("OLD_DRIVER")) return CUDA_ERROR_INVALID_VALUE;
    *memory = (CUmemGenericAllocationHandle)name_of(properties->location);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle memory, unsigned long long flags) {
    printf("%zu MiB of the %s at %llu\n", size / MIB, (const char *)memory, (address - START) / MIB);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
    if (access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) printf("the %s may use %zu MiB\n", name_of(access->location), size / MIB);
    return CUDA_SUCCESS;
}

int cudaMalloc(void **buffer, size_t size) {
    *buffer = (void *)size;
    printf("cudaMalloc %zu\n", size / MIB);
    return 0;
}

int cudaFree(void *buffer) {
    printf("cudaFree %zu\n", (size_t)buffer / MIB);
    return 0;
}
