/* A CUDA injection library. It appends the symbol of each kernel to the file $BUILDTOOL_KERNELS when the
 * kernel is first launched, on a stream or into a graph that is being captured. It listens to calls on the
 * host and does nothing on the device. $BUILDTOOL_CUPTI is the path of libcupti.
 *
 * The little that it needs of CUPTI is declared here, so that it compiles with no toolkit. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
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

/* The driver calls this. The file is only made once CUPTI is listening. */
int InitializeInjection(void) {
    const char *path = getenv("BUILDTOOL_KERNELS"), *library = getenv("BUILDTOOL_CUPTI");
    void *cupti = path && library ? dlopen(library, RTLD_NOW) : NULL, *subscriber;
    if (!cupti) return 1;
    int (*subscribe)(void **, callback, void *) = dlsym(cupti, "cuptiSubscribe");
    int (*enable)(uint32_t, void *, int, uint32_t) = dlsym(cupti, "cuptiEnableCallback");
    if (!subscribe || !enable || subscribe(&subscriber, on_call, NULL)) return 1;
    output = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    for (size_t i = 0; i < sizeof LAUNCHES / sizeof *LAUNCHES; i++) enable(1, subscriber, DRIVER_API, LAUNCHES[i]);
    return 1;
}
