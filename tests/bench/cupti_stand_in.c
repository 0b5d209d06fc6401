/* Stands in for the driver and for CUPTI, since there is no card. It is preloaded into a server, starts the tracer as
 * the driver would, and hands it kernel records that are laid out by CUPTI's real header.
 *
 * Each recording has a copy of memory, `norm`, and `matvec` twice. With FUSED=1 one `fused` takes the place of the two. */
#include <cupti.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static CUpti_BuffersCallbackRequestFunc request_buffer;
static CUpti_BuffersCallbackCompleteFunc return_buffer;
static int is_enabled[CUPTI_ACTIVITY_KIND_COUNT];

__attribute__((constructor)) static void start_tracer(void) {
    const char *tracer = getenv("CUDA_INJECTION64_PATH");
    if (tracer) ((int (*)(void))dlsym(dlopen(tracer, RTLD_NOW), "InitializeInjection"))();
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request, CUpti_BuffersCallbackCompleteFunc complete) {
    request_buffer = request;
    return_buffer = complete;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    is_enabled[kind] = 1;
    return getenv("FORBIDDEN") ? CUPTI_ERROR_INSUFFICIENT_PRIVILEGES : CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    is_enabled[kind] = 0;
    return CUPTI_SUCCESS;
}

static CUpti_ActivityKernel9 launch(const char *name, uint64_t start_us, uint64_t end_us, uint32_t card) {
    return (CUpti_ActivityKernel9){
        .kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .name = name, .start = 1000 * start_us, .end = 1000 * end_us, .deviceId = card};
}

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    if (!is_enabled[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL] || flag != CUPTI_ACTIVITY_FLAG_FLUSH_FORCED) return CUPTI_SUCCESS;
    uint8_t *buffer;
    size_t size, max_records;
    request_buffer(&buffer, &size, &max_records);
    CUpti_ActivityKernel9 *next = (CUpti_ActivityKernel9 *)buffer;
    if (is_enabled[CUPTI_ACTIVITY_KIND_MEMCPY]) {
        *(CUpti_ActivityMemcpy5 *)next++ = (CUpti_ActivityMemcpy5){
            .kind = CUPTI_ACTIVITY_KIND_MEMCPY, .copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH, .start = 500000, .end = 1500000, .deviceId = 1};
    }
    *next++ = launch("_Z4normv", 1000, 2000, 1);
    *next++ = launch("_Z10unfinishedv", 0, 0, 0);
    if (getenv("FUSED")) {
        *next++ = launch("_Z5fusedILi4EEvv", 1000, 4000, 0);
    } else {
        /* The second starts while the first still runs. */
        *next++ = launch("_Z6matvecv", 1000, 4000, 0);
        *next++ = launch("_Z6matvecv", 3000, 6000, 0);
    }
    return_buffer(NULL, 0, buffer, size, (uint8_t *)next - buffer);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t filled, CUpti_Activity **record) {
    uint8_t *next = *record ? (uint8_t *)*record + sizeof(CUpti_ActivityKernel9) : buffer;
    *record = (CUpti_Activity *)next;
    return next < buffer + filled ? CUPTI_SUCCESS : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *dropped) {
    *dropped = getenv("DROPPING") ? 7 : 0;
    return CUPTI_SUCCESS;
}
