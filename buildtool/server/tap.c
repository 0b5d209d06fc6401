// Preloaded into llama-server to record every row of logits that a decode call outputs.
//
// A decode call only notes which rows are due. They are read when the server first asks for one of
// them, which is when it waits for the device anyway: an earlier wait could hide a race. Rows that
// the server never asks for are read just before the next call on their context overwrites them.
//
// tap.py reads the records and holds their layout.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ROW = 1, UNREADABLE = 2, GRAPH_CAPTURE = 3, GRAPH_LAUNCH = 4 };
enum { PROCESS_DECODE = 1 };

struct record {
    int32_t kind, context, position, token, column, columns, floats;
};

struct entry {
    int32_t token, position;
    bool output;
    uint64_t hash;  // of the row, as last recorded
};

// The entries of a batch being filled, or of the last batch that a context decoded.
struct list {
    const void *owner;
    struct list *next;
    struct entry *entries;
    int32_t count, room, id;
    bool due;
};

// llama.h's llama_batch, which llama_decode takes by value.
struct batch {
    int32_t n_tokens;
    int32_t *token;
    float *embd;
    int32_t *pos, *n_seq_id, **seq_id;
    int8_t *logits;
};

static pthread_mutex_t guard = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct list *batches, *contexts;
static int file = -1;
static __thread int inside;  // libllama may call its own public functions

static void die(const char *what) {
    fprintf(stderr, "buildtool tap: fatal: %s: %s\n", what, strerror(errno));
    _exit(97);
}

// The function that we stand in front of. A back end loaded with dlopen sees libraries that we don't.
static void *find(const char *name, void *caller) {
    void *found = dlsym(RTLD_NEXT, name);
    Dl_info info;
    if (!found && dladdr(caller, &info)) {
        void *library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
        found = library ? dlsym(library, name) : NULL;
    }
    if (!found) die(name);
    return found;
}

#define REAL(name) \
    static __typeof__(name) *real; \
    if (!real) real = (__typeof__(name) *)find(#name, __builtin_return_address(0))

// Warm-up differs from tree to tree, so we stay out of it: the capture is created once the server is ready.
static bool armed(void) {
    pthread_mutex_lock(&guard);
    const char *path = getenv("BUILDTOOL_TAP");
    if (file < 0 && path) {
        file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
        if (file < 0 && errno != ENOENT) die("can't open the capture");
    }
    pthread_mutex_unlock(&guard);
    return file >= 0;
}

static void emit(struct record record, const float *row) {
    if (!armed()) return;
    pthread_mutex_lock(&guard);
    const char *parts[] = {(const char *)&record, (const char *)row};
    size_t sizes[] = {sizeof record, record.floats * sizeof(float)};
    for (int i = 0; i < 2; i++) {
        for (size_t done = 0; done < sizes[i];) {
            ssize_t written = write(file, parts[i] + done, sizes[i] - done);
            if (written < 0 && errno != EINTR) die("can't write the capture");
            if (written > 0) done += written;
        }
    }
    pthread_mutex_unlock(&guard);
}

static struct list *list_of(struct list **head, const void *owner) {
    struct list *list = *head;
    while (list && list->owner != owner) list = list->next;
    if (list) return list;
    if (!(list = calloc(1, sizeof *list))) die("out of memory");
    *list = (struct list){.owner = owner, .next = *head, .id = *head ? (*head)->id + 1 : 0};
    return *head = list;
}

static struct entry *entry_at(struct list *list, int32_t index) {
    if (index >= list->room) {
        list->room = 2 * index + 64;
        if (!(list->entries = realloc(list->entries, list->room * sizeof *list->entries))) die("out of memory");
    }
    while (list->count <= index) list->entries[list->count++] = (struct entry){.token = -1, .position = -1};
    return &list->entries[index];
}

static int32_t vocabulary_size(const void *context) {
    typedef const void *(*step)(const void *);
    const void *model = ((step)find("llama_get_model", NULL))(context);
    step vocab_of = (step)dlsym(RTLD_NEXT, "llama_model_get_vocab");
    const char *count = vocab_of ? "llama_vocab_n_tokens" : "llama_n_vocab";
    return ((int32_t(*)(const void *))find(count, NULL))(vocab_of ? vocab_of(model) : model);
}

// Each step is one-to-one, so a change to a single value always changes the result.
static uint64_t hash_of(const float *row, int32_t size) {
    uint64_t hash = 0;
    for (int32_t i = 0; i < size; i++) {
        uint32_t bits;
        memcpy(&bits, row + i, sizeof bits);
        hash = (hash ^ hash >> 29 ^ bits) * 0x9e3779b97f4a7c15u;
    }
    return hash;
}

typedef float *(*row_getter)(const void *, int32_t);

// Record a row, unless this is a second look and it is as it was.
static void record_row(struct list *list, int32_t index, const float *row, bool again) {
    struct entry *entry = &list->entries[index];
    struct record record = {UNREADABLE, list->id, entry->position, entry->token, 0, 0, 0};
    for (int32_t i = 0; i < list->count; i++) {
        record.columns += list->entries[i].output;
        record.column += list->entries[i].output && i < index;
    }
    // With backend sampling a row holds only the candidates that the sampler kept.
    row_getter sampled = (row_getter)dlsym(RTLD_NEXT, "llama_get_sampled_logits_ith");
    if (row && !(sampled && sampled(list->owner, index))) {
        record.kind = ROW;
        record.floats = vocabulary_size(list->owner);
    }
    uint64_t hash = hash_of(row, record.floats);
    if (!again || hash != entry->hash) emit(record, row);
    entry->hash = hash;
}

// Record the rows that are due. The server's own answer for row `given` is not asked for twice.
static void record_due(struct list *list, int32_t given, const float *row) {
    row_getter get = (row_getter)find("llama_get_logits_ith", NULL);
    for (int32_t i = 0; list->due && i < list->count; i++) {
        if (list->entries[i].output) record_row(list, i, i == given ? row : get(list->owner, i), false);
    }
    list->due = false;
}

// Entering and leaving a function of ours; only the outermost one records.
static bool enter(void) {
    pthread_mutex_lock(&guard);
    return inside++ == 0 && armed();
}

static void leave(void) {
    inside--;
    pthread_mutex_unlock(&guard);
}

// The lock is let go while a decode runs: its threads launch CUDA graphs.
static bool begin_decode(const void *context) {
    bool outermost = enter();
    if (outermost) {
        struct list *list = list_of(&contexts, context);
        record_due(list, -1, NULL);
        list->count = 0;
    }
    pthread_mutex_unlock(&guard);
    return outermost;
}

float *llama_get_logits_ith(const void *context, int32_t index) {
    REAL(llama_get_logits_ith);
    bool outermost = enter();
    float *row = real(context, index);
    if (outermost) {
        struct list *list = list_of(&contexts, context);
        int32_t at = index;
        if (index < 0) {  // counted among the outputs, from the end
            at = list->count;
            while (index < 0 && --at >= 0) index += list->entries[at].output;
        }
        if (list->due) {
            record_due(list, at, row);
        } else if (at >= 0 && at < list->count && list->entries[at].output) {
            record_row(list, at, row, true);
        }
    }
    leave();
    return row;
}

int32_t llama_decode(const void *context, struct batch batch) {
    REAL(llama_decode);
    bool outermost = begin_decode(context);
    int32_t status = real(context, batch);
    pthread_mutex_lock(&guard);
    if (outermost && status == 0) {
        struct list *list = list_of(&contexts, context);
        for (int32_t i = 0; i < batch.n_tokens; i++) {
            *entry_at(list, i) = (struct entry){
                .token = batch.token ? batch.token[i] : -1,
                .position = batch.pos ? batch.pos[i] : -1,
                .output = batch.logits ? batch.logits[i] != 0 : i == batch.n_tokens - 1,
            };
        }
        list->due = true;
    }
    leave();
    return status;
}

int32_t llama_process(const void *context, int type, const void *batch) {
    REAL(llama_process);
    bool outermost = begin_decode(context);
    int32_t status = real(context, type, batch);
    pthread_mutex_lock(&guard);
    if (outermost && status == 0 && type == PROCESS_DECODE) {
        struct list *filled = list_of(&batches, batch), *list = list_of(&contexts, context);
        for (int32_t i = 0; i < filled->count; i++) *entry_at(list, i) = filled->entries[i];
        list->due = true;
    }
    leave();
    return status;
}

static void forget(struct list *const *head, const void *owner) {
    enter();
    for (struct list *list = *head; list; list = list->next) {
        if (list->owner == owner) list->count = 0;
    }
    leave();
}

void llama_free(const void *context) {
    REAL(llama_free);
    forget(&contexts, context);
    real(context);
}

// The extended batch is opaque, so we follow the calls that fill it.

void llama_batch_ext_clear(const void *batch) {
    REAL(llama_batch_ext_clear);
    forget(&batches, batch);
    real(batch);
}

void llama_batch_ext_free(const void *batch) {
    REAL(llama_batch_ext_free);
    forget(&batches, batch);
    real(batch);
}

#define NOTE(valid, batch, index, field, value) \
    do { \
        enter(); \
        if (valid) entry_at(list_of(&batches, batch), index)->field = value; \
        leave(); \
    } while (0)

int32_t llama_batch_ext_add_token(const void *batch, int32_t sequence, int32_t token) {
    REAL(llama_batch_ext_add_token);
    int32_t index = real(batch, sequence, token);
    NOTE(index >= 0, batch, index, token, token);
    return index;
}

bool llama_batch_ext_set_pos(const void *batch, int32_t index, const int32_t *position) {
    REAL(llama_batch_ext_set_pos);
    bool done = real(batch, index, position);
    NOTE(done, batch, index, position, *position);
    return done;
}

bool llama_batch_ext_set_output_logits(const void *batch, int32_t index, bool value) {
    REAL(llama_batch_ext_set_output_logits);
    bool done = real(batch, index, value);
    NOTE(done, batch, index, output, value);
    return done;
}

bool llama_batch_ext_set_output_embd(const void *batch, int32_t index, bool value) {
    REAL(llama_batch_ext_set_output_embd);
    bool done = real(batch, index, value);
    NOTE(done, batch, index, output, value);
    return done;
}

// A CUDA graph was replayed if there are more launches than captures.

int cudaStreamEndCapture(void *stream, void *graph) {
    REAL(cudaStreamEndCapture);
    emit((struct record){.kind = GRAPH_CAPTURE}, NULL);
    return real(stream, graph);
}

int cudaGraphLaunch(void *graph, void *stream) {
    REAL(cudaGraphLaunch);
    int status = real(graph, stream);
    if (status == 0) emit((struct record){.kind = GRAPH_LAUNCH}, NULL);
    return status;
}
