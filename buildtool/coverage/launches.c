/* A CUDA injection library, which traces a program's kernels in one of two ways.
 *
 * With $BUILDTOOL_KERNELS, it appends the symbol of each kernel to that file when the kernel is first launched, on
 * a stream or into a graph that is being captured. It listens to calls on the host and does nothing on the device.
 *
 * With $BUILDTOOL_KERNEL_TIMES, it times every launch while the file `record` exists in that folder. The file
 * `recording` appears once it has started. When `record` goes, `recording` becomes `launches`, with a line for each
 * launch: its start and end in nanoseconds, its card, and its symbol. A copy of memory gets such a line too, with a
 * few words in place of the symbol.
 *
 * $BUILDTOOL_CUPTI is the path of libcupti. If CUPTI fails, the reason goes to the file $BUILDTOOL_CUPTI_FAILURE,
 * and the program runs on. The little that is needed of CUPTI is declared here, so that this compiles with no toolkit. */
#include <dlfcn.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DRIVER_API = 1, API_EXIT = 1, BUCKETS = 4096 };
enum { MEMORY_COPY = 1, CONCURRENT_KERNEL = 10, HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };
enum { FLUSH_FORCED = 1, BUFFER_BYTES = 16 << 20, POLL_MICROSECONDS = 10000 };

/* cuLaunchKernel, cuLaunchCooperativeKernel and cuLaunchKernelEx, each also for per-thread streams. */
static const uint32_t LAUNCHES[] = {307, 442, 477, 478, 652, 653};

struct call { /* the start of CUpti_CallbackData */
    int site;
    const char *function;
    const void *parameters;
    const int *result;
    const char *symbol;
};

struct kernel_record { /* the start of CUpti_ActivityKernel6, to which later versions only add */
    uint32_t kind;
    char before_start[12];
    uint64_t start, end, completed;
    uint32_t card;
    char before_symbol[60];
    const char *symbol;
};

struct copy_record { /* the start of CUpti_ActivityMemcpy, likewise */
    uint32_t kind;
    uint8_t direction;
    char before_start[11];
    uint64_t start, end;
    uint32_t card;
};

union record {
    uint32_t kind;
    struct kernel_record kernel;
    struct copy_record copy;
};

struct seen {
    struct seen *next;
    char symbol[];
};

typedef void (*callback)(void *user, int domain, uint32_t id, const struct call *call);
typedef void (*buffer_request)(uint8_t **buffer, size_t *size, size_t *max_records);
typedef void (*buffer_return)(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t filled);

static struct {
    void *cupti;
    const char *library;
    char request[PATH_MAX], recording[PATH_MAX], finished[PATH_MAX];
    FILE *lines; /* NULL between recordings; guarded by the mutex */
    int (*register_buffers)(buffer_request, buffer_return);
    int (*enable)(int kind);
    int (*disable)(int kind);
    int (*flush)(uint32_t flags);
    int (*next_record)(uint8_t *buffer, size_t filled, union record **record);
    int (*count_dropped)(void *context, uint32_t stream, size_t *count);
} timer;

static struct seen *buckets[BUCKETS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int output;

static void on_call(void *user, int domain, uint32_t id, const struct call *call) {
    if (call->site != API_EXIT || !call->symbol || *call->result != 0) return;
    uint32_t hash = 0;
    for (const char *at = call->symbol; *at; at++) hash = hash * 31 + *at;
    pthread_mutex_lock(&mutex);
    struct seen **link = &buckets[hash % BUCKETS];
    while (*link && strcmp((*link)->symbol, call->symbol)) link = &(*link)->next;
    if (!*link && (*link = calloc(1, sizeof **link + strlen(call->symbol) + 1))) {
        strcpy((*link)->symbol, call->symbol);
        dprintf(output, "%s\n", call->symbol);
    }
    pthread_mutex_unlock(&mutex);
}

/* Write CUPTI's code, or 0 if it gave none, and then the cause in words. Returns what InitializeInjection should. */
static int report_failure(int code, const char *format, ...) {
    const char *path = getenv("BUILDTOOL_CUPTI_FAILURE");
    char partial[PATH_MAX];
    snprintf(partial, sizeof partial, "%s.partial", path ? path : "");
    FILE *file = path ? fopen(partial, "we") : NULL;
    if (!file) return 1;
    va_list arguments;
    va_start(arguments, format);
    fprintf(file, "%d ", code);
    vfprintf(file, format, arguments);
    va_end(arguments);
    fclose(file);
    rename(partial, path); /* so that a reader that polls finds it whole */
    return 1;
}

static int report_cupti_error(void *cupti, const char *library, const char *function, int code) {
    int (*describe)(int, const char **) = dlsym(cupti, "cuptiGetResultString");
    const char *name = NULL;
    if (!describe || describe(code, &name) || !name) name = "an error";
    return report_failure(code, "%s of %s returned %s (%d)", function, library, name, code);
}

static void lend_buffer(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = malloc(BUFFER_BYTES);
    *size = *buffer ? BUFFER_BYTES : 0;
    *max_records = 0;
}

static void write_line(uint64_t start, uint64_t end, uint32_t card, const char *name) {
    /* Work that had not ended when the buffer was flushed has no times. */
    if (!start || end < start || !name) return;
    fprintf(timer.lines, "%" PRIu64 " %" PRIu64 " %" PRIu32 " %s\n", start, end, card, name);
}

static const char *describe_copy(uint8_t direction) {
    if (direction == HOST_TO_DEVICE) return "copy to the card";
    return direction == DEVICE_TO_HOST ? "copy from the card" : "copy within the card";
}

static void write_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t filled) {
    pthread_mutex_lock(&mutex);
    for (union record *record = NULL; timer.lines && timer.next_record(buffer, filled, &record) == 0;) {
        if (record->kind == CONCURRENT_KERNEL) {
            write_line(record->kernel.start, record->kernel.end, record->kernel.card, record->kernel.symbol);
        } else if (record->kind == MEMORY_COPY) {
            write_line(record->copy.start, record->copy.end, record->copy.card, describe_copy(record->copy.direction));
        }
    }
    pthread_mutex_unlock(&mutex);
    size_t dropped = 0;
    if (timer.count_dropped(context, stream, &dropped) == 0 && dropped) report_failure(0, "CUPTI dropped %zu records", dropped);
    free(buffer);
}

/* Make one recording, which lasts until the request is taken away. Returns whether that worked. */
static int record_times(void) {
    int code = timer.register_buffers(lend_buffer, write_buffer);
    if (code) return !report_cupti_error(timer.cupti, timer.library, "cuptiActivityRegisterCallbacks", code);
    code = timer.enable(CONCURRENT_KERNEL);
    if (!code) code = timer.enable(MEMORY_COPY);
    if (code) return !report_cupti_error(timer.cupti, timer.library, "cuptiActivityEnable", code);
    pthread_mutex_lock(&mutex);
    FILE *lines = timer.lines = fopen(timer.recording, "we");
    pthread_mutex_unlock(&mutex);
    if (!lines) return !report_failure(0, "can't write %s", timer.recording);

    while (access(timer.request, F_OK) == 0) usleep(POLL_MICROSECONDS);
    code = timer.flush(FLUSH_FORCED);
    timer.disable(CONCURRENT_KERNEL);
    timer.disable(MEMORY_COPY);
    pthread_mutex_lock(&mutex);
    timer.lines = NULL;
    pthread_mutex_unlock(&mutex);
    int has_write_failed = ferror(lines);
    if (fclose(lines) || has_write_failed) return !report_failure(0, "can't write %s", timer.recording);
    if (code) return !report_cupti_error(timer.cupti, timer.library, "cuptiActivityFlushAll", code);
    return rename(timer.recording, timer.finished) == 0;
}

static void *record_times_on_request(void *unused) {
    do {
        while (access(timer.request, F_OK) != 0) usleep(POLL_MICROSECONDS);
    } while (record_times());
    return NULL;
}

static int start_timer(void *cupti, const char *library, const char *folder) {
    timer.cupti = cupti;
    timer.library = library;
    snprintf(timer.request, PATH_MAX, "%s/record", folder);
    snprintf(timer.recording, PATH_MAX, "%s/recording", folder);
    snprintf(timer.finished, PATH_MAX, "%s/launches", folder);
    timer.register_buffers = dlsym(cupti, "cuptiActivityRegisterCallbacks");
    timer.enable = dlsym(cupti, "cuptiActivityEnable");
    timer.disable = dlsym(cupti, "cuptiActivityDisable");
    timer.flush = dlsym(cupti, "cuptiActivityFlushAll");
    timer.next_record = dlsym(cupti, "cuptiActivityGetNextRecord");
    timer.count_dropped = dlsym(cupti, "cuptiActivityGetNumDroppedRecords");
    if (!timer.register_buffers || !timer.enable || !timer.disable || !timer.flush || !timer.next_record || !timer.count_dropped) {
        return report_failure(0, "%s lacks CUPTI's activity functions", library);
    }
    pthread_t thread;
    if (pthread_create(&thread, NULL, record_times_on_request, NULL)) return report_failure(0, "no thread could be started");
    pthread_detach(thread);
    return 1;
}

/* The list is only made once CUPTI is listening. */
static int start_listing(void *cupti, const char *library, const char *path) {
    void *subscriber;
    int (*subscribe)(void **, callback, void *) = dlsym(cupti, "cuptiSubscribe");
    int (*enable)(uint32_t, void *, int, uint32_t) = dlsym(cupti, "cuptiEnableCallback");
    if (!subscribe || !enable) return report_failure(0, "%s lacks CUPTI's callback functions", library);
    int code = subscribe(&subscriber, on_call, NULL);
    if (code) return report_cupti_error(cupti, library, "cuptiSubscribe", code);
    output = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    for (size_t i = 0; i < sizeof LAUNCHES / sizeof *LAUNCHES; i++) {
        code = enable(1, subscriber, DRIVER_API, LAUNCHES[i]);
        /* Every CUPTI knows the first of these calls. An old one may not know the others. */
        if (code && i == 0) return report_cupti_error(cupti, library, "cuptiEnableCallback", code);
    }
    return 1;
}

/* The driver calls this. */
int InitializeInjection(void) {
    const char *library = getenv("BUILDTOOL_CUPTI");
    const char *listing = getenv("BUILDTOOL_KERNELS");
    const char *times_folder = getenv("BUILDTOOL_KERNEL_TIMES");
    if (!library || !(listing || times_folder)) return 1;
    void *cupti = dlopen(library, RTLD_NOW);
    if (!cupti) return report_failure(0, "%s", dlerror());
    return times_folder ? start_timer(cupti, library, times_folder) : start_listing(cupti, library, listing);
}
