/* A CUDA injection library. It appends the symbol of each kernel to the file $BUILDTOOL_KERNELS when the
 * kernel is first launched, on a stream or into a graph that is being captured. It listens to calls on the
 * host and does nothing on the device. $BUILDTOOL_CUPTI is the path of libcupti. If CUPTI doesn't start,
 * the reason goes to the file $BUILDTOOL_CUPTI_FAILURE, and the program runs on.
 *
 * The little that it needs of CUPTI is declared here, so that it compiles with no toolkit. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DRIVER_API = 1, API_EXIT = 1, BUCKETS = 4096 };

/* cuLaunchKernel, cuLaunchCooperativeKernel and cuLaunchKernelEx, each also for per-thread streams. */
static const uint32_t LAUNCHES[] = {307, 442, 477, 478, 652, 653};

struct call { /* the start of CUpti_CallbackData */
    int site;
    const char *function;
    const void *parameters;
    const int *result;
    const char *symbol;
};

struct seen {
    struct seen *next;
    char symbol[];
};

typedef void (*callback)(void *user, int domain, uint32_t id, const struct call *call);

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
    FILE *file = path ? fopen(path, "we") : NULL;
    if (!file) return 1;
    va_list arguments;
    va_start(arguments, format);
    fprintf(file, "%d ", code);
    vfprintf(file, format, arguments);
    va_end(arguments);
    fclose(file);
    return 1;
}

static int report_cupti_error(void *cupti, const char *library, const char *function, int code) {
    int (*describe)(int, const char **) = dlsym(cupti, "cuptiGetResultString");
    const char *name = NULL;
    if (!describe || describe(code, &name) || !name) name = "an error";
    return report_failure(code, "%s of %s returned %s (%d)", function, library, name, code);
}

/* The driver calls this. The list is only made once CUPTI is listening. */
int InitializeInjection(void) {
    const char *path = getenv("BUILDTOOL_KERNELS"), *library = getenv("BUILDTOOL_CUPTI");
    if (!path || !library) return 1;
    void *cupti = dlopen(library, RTLD_NOW), *subscriber;
    if (!cupti) return report_failure(0, "%s", dlerror());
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
