/* Records when each CUDA kernel and copy runs, for hybrid_speed.py. The driver loads it through CUDA_INJECTION64_PATH.
 *
 * Recording slows a server, so it lasts only while the file $KERNEL_TIMES/record exists. When that file
 * goes, $KERNEL_TIMES/kernels appears, with a line for each: start and end in nanoseconds, and name.
 */
#include <cupti.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BUFFER_BYTES = 16 << 20, POLL_MICROSECONDS = 20000, PATH_BYTES = 4096 };

static FILE *lines;

static void lend_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = malloc(BUFFER_BYTES);
    *size = BUFFER_BYTES;
    *max_records = 0;
}

static const char *name_copy(uint8_t kind) {
    if (kind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD) return "copy_to_card";
    return kind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH ? "copy_from_card" : "copy_within_card";
}

static void write_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t filled) {
    for (CUpti_Activity *next = NULL; cuptiActivityGetNextRecord(buffer, filled, &next) == CUPTI_SUCCESS;) {
        /* Later versions of these records only add fields. */
        if (next->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
            const CUpti_ActivityMemcpy5 *copy = (const CUpti_ActivityMemcpy5 *)next;
            fprintf(lines, "%" PRIu64 " %" PRIu64 " %s\n", copy->start, copy->end, name_copy(copy->copyKind));
        } else {
            const CUpti_ActivityKernel9 *kernel = (const CUpti_ActivityKernel9 *)next;
            fprintf(lines, "%" PRIu64 " %" PRIu64 " %s\n", kernel->start, kernel->end, kernel->name);
        }
    }
    free(buffer);
}

static void *record_on_request(void *folder) {
    char request[PATH_BYTES], partial[PATH_BYTES], finished[PATH_BYTES];
    snprintf(request, sizeof request, "%s/record", (char *)folder);
    snprintf(partial, sizeof partial, "%s/kernels.partial", (char *)folder);
    snprintf(finished, sizeof finished, "%s/kernels", (char *)folder);
    for (;;) {
        while (access(request, F_OK) != 0) usleep(POLL_MICROSECONDS);
        if (!(lines = fopen(partial, "w"))) return NULL;
        cuptiActivityRegisterCallbacks(lend_buffer, write_buffer);
        cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
        cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY);

        while (access(request, F_OK) == 0) usleep(POLL_MICROSECONDS);
        cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
        cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
        cuptiActivityDisable(CUPTI_ACTIVITY_KIND_MEMCPY);
        fclose(lines);
        rename(partial, finished);
    }
}

int InitializeInjection(void) {
    pthread_t thread;
    return pthread_create(&thread, NULL, record_on_request, getenv("KERNEL_TIMES")) == 0;
}
