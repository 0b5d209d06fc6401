// Included ahead of every CUDA unit of a build for --as-card. The CUDA runtime's answers about the device become
// those of the imitated card, so that the host code chooses the kernels and the grids that it would choose there.
//
// The BUILDTOOL_CARD_ macros describe that card, and card_imitation.py defines them. Only nvcc's host pass sees this
// code, so the device code is exactly what a build for the card's own arch compiles.

#ifndef __CUDA_ARCH__

#include <cuda.h>
#include <cuda_runtime.h>
#include <stdio.h>

// The driver keeps this much of a multiprocessor's shared memory for each block.
#define BUILDTOOL_RESERVED_SHARED_BYTES 1024
#define BUILDTOOL_SHARED_BYTES_PER_BLOCK (BUILDTOOL_CARD_SHARED_BYTES - BUILDTOOL_RESERVED_SHARED_BYTES)

// A build that lacks this text never asks about its card, and is refused.
inline void buildtool_announce_card() {
    static const int printed = fputs("buildtool: taking the code paths of " BUILDTOOL_CARD_TITLE "\n", stderr);
    (void) printed;
}

// The name and the size of the memory stay those of the real card.
inline cudaError_t buildtool_device_properties(cudaDeviceProp * properties, int device) {
    const cudaError_t status = cudaGetDeviceProperties(properties, device);
    if (status == cudaSuccess) {
        buildtool_announce_card();
        properties->major                       = BUILDTOOL_CARD_SM / 10;
        properties->minor                       = BUILDTOOL_CARD_SM % 10;
        properties->multiProcessorCount         = BUILDTOOL_CARD_MULTIPROCESSORS;
        properties->maxThreadsPerMultiProcessor = BUILDTOOL_CARD_THREADS;
        properties->maxBlocksPerMultiProcessor  = BUILDTOOL_CARD_BLOCKS;
        properties->sharedMemPerMultiprocessor  = BUILDTOOL_CARD_SHARED_BYTES;
        properties->sharedMemPerBlockOptin      = BUILDTOOL_SHARED_BYTES_PER_BLOCK;
        properties->l2CacheSize                 = BUILDTOOL_CARD_L2_BYTES;
    }
    return status;
}

// The runtime and the driver number their attributes alike.
inline int buildtool_attribute_of_card(int attribute, int real_value) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor:           buildtool_announce_card();
                                                          return BUILDTOOL_CARD_SM / 10;
        case cudaDevAttrComputeCapabilityMinor:           return BUILDTOOL_CARD_SM % 10;
        case cudaDevAttrMultiProcessorCount:              return BUILDTOOL_CARD_MULTIPROCESSORS;
        case cudaDevAttrMaxThreadsPerMultiProcessor:      return BUILDTOOL_CARD_THREADS;
        case cudaDevAttrMaxBlocksPerMultiprocessor:       return BUILDTOOL_CARD_BLOCKS;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return BUILDTOOL_CARD_SHARED_BYTES;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin:     return BUILDTOOL_SHARED_BYTES_PER_BLOCK;
        case cudaDevAttrL2CacheSize:                      return BUILDTOOL_CARD_L2_BYTES;
        default:                                          return real_value;
    }
}

inline cudaError_t buildtool_runtime_attribute(int * value, cudaDeviceAttr attribute, int device) {
    const cudaError_t status = cudaDeviceGetAttribute(value, attribute, device);
    if (status == cudaSuccess) {
        *value = buildtool_attribute_of_card(attribute, *value);
    }
    return status;
}

inline CUresult buildtool_driver_attribute(int * value, CUdevice_attribute attribute, CUdevice device) {
    const CUresult status = cuDeviceGetAttribute(value, attribute, device);
    if (status == CUDA_SUCCESS) {
        *value = buildtool_attribute_of_card(attribute, *value);
    }
    return status;
}

// Attention splits its sums by how many blocks fit a multiprocessor, so the real card's room would change the bits.
template <class Kernel>
cudaError_t buildtool_blocks_per_multiprocessor(int * blocks, Kernel kernel, int threads, size_t dynamic_bytes) {
    cudaFuncAttributes attributes;
    cudaError_t status = cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, dynamic_bytes);
    if (status == cudaSuccess) {
        status = cudaFuncGetAttributes(&attributes, kernel);
    }
    if (status != cudaSuccess || threads <= 0) {
        return status;
    }
    const int threads_in_whole_warps = (threads + 31) / 32 * 32;
    const size_t shared_bytes = attributes.sharedSizeBytes + dynamic_bytes + BUILDTOOL_RESERVED_SHARED_BYTES;
    const int limits[] = {
        BUILDTOOL_CARD_BLOCKS,
        BUILDTOOL_CARD_THREADS / threads_in_whole_warps,
        (int) (BUILDTOOL_CARD_SHARED_BYTES / shared_bytes),
    };
    for (const int limit : limits) {
        // The static size is that of the real card's code, so it can't show that not even one block fits.
        const int most_blocks = limit > 1 ? limit : 1;
        *blocks = *blocks < most_blocks ? *blocks : most_blocks;
    }
    return status;
}

// A kernel that needs more shared memory than the imitated card has must fail here as it would there.
template <class Kernel>
cudaError_t buildtool_set_kernel_attribute(Kernel kernel, cudaFuncAttribute attribute, int value) {
    if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize && value > BUILDTOOL_SHARED_BYTES_PER_BLOCK) {
        return cudaErrorInvalidValue;
    }
    return cudaFuncSetAttribute(kernel, attribute, value);
}

// CUDA 12 has a macro of this name itself.
#undef cudaGetDeviceProperties
#define cudaGetDeviceProperties(...)                       buildtool_device_properties(__VA_ARGS__)
#define cudaDeviceGetAttribute(...)                        buildtool_runtime_attribute(__VA_ARGS__)
#define cuDeviceGetAttribute(...)                          buildtool_driver_attribute(__VA_ARGS__)
#define cudaOccupancyMaxActiveBlocksPerMultiprocessor(...) buildtool_blocks_per_multiprocessor(__VA_ARGS__)
#define cudaFuncSetAttribute(...)                          buildtool_set_kernel_attribute(__VA_ARGS__)

#endif
