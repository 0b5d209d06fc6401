#include <cublas_v2.h>
#include <cuda.h>
#include <nvml.h>

__global__ void twice(float *x) { x[threadIdx.x] *= 2; }

extern "C" int cuda_probe(float *x) {
    cublasHandle_t handle;
    CUdeviceptr address;
    twice<<<1, 1>>>(x);
    return cublasCreate(&handle) + cuMemAddressReserve(&address, 0, 0, 0, 0);
}
