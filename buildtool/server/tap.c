// Preloaded into llama-server to record a digest of every row that a decode call outputs.
//
// A decode call only notes which rows are due. They are read when the server first asks for one of
// them, which is when it waits for the device anyway: an earlier wait could hide a race. Rows that
// the server never asks for are read just before the next call on their context overwrites them.
//
// The floats of a row go to a file named by its digest, in the folder BUILDTOOL_TAP_FLOATS: those of
// the first rows, up to BUILDTOOL_TAP_BYTES, and those whose digests BUILDTOOL_TAP_KEEP lists.
//
// A run that only measures a difference sets BUILDTOOL_TAP_FORCE: the server then samples the tokens that this
// file lists. The rows are recorded as they were computed.
//
// BUILDTOOL_TAP_WATCH lists variables, each followed by a comma. Those that the server asks for with getenv are
// noted in the file BUILDTOOL_TAP_ASKED.
//
// BUILDTOOL_TAP_VECTORS is set for a server that may embed or rerank. The vectors that it asks for are then recorded,
// and the logits of such a batch are not, since they were never computed.
//
// hold.h holds the server after a chosen decode call.
//
// llama_decode takes a struct that differs from tree to tree. The BATCH_ macros say where its fields lie, and
// without them that function is left alone. Every other structure of the library is opaque here.
//
// tap.py reads the records and holds their layout.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "blake2b.h"

enum { LOGITS = 1, UNREADABLE, GRAPH_CAPTURE, GRAPH_LAUNCH, SAMPLED, HEAD, BATCH };
enum { PROCESS_DECODE = 1, TARGET = 0, NO_TOKEN = -1, ANY_SEQUENCE = -1 };
enum { HAS_NAN = 1, CONSTANT = 2 };
enum { LEAST_FILE_BYTES = 8192 };  // what a narrow row counts as, which limits the number of files

// A BATCH record holds its number of tokens in `columns`, and of sequences in `sequence`.
struct record {
    int32_t kind, context, sequence, position, token, column, columns, floats;
    int32_t flags, chosen, best;
    float margin;
    uint8_t digest[DIGEST_BYTES];
};

struct entry {
    int32_t token, position, sequence;
    bool output;
    uint8_t digest[DIGEST_BYTES];  // of the row, as last recorded
};

// The entries of a batch being filled, or of the last batch that a context decoded.
struct list {
    const void *owner;
    struct list *next;
    struct entry *entries;
    int32_t count, room, id;
    bool due, head_due;
    bool masked;  // whether the context's head has rows only for the outputs of a batch
};

static pthread_mutex_t guard = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct list *batches, *contexts, *heads;
static int file = -1;
static __thread int inside;  // libllama may call its own public functions
static int calls;  // that have begun
static __thread const struct list *decoding;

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

static void put(int to, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t written = write(to, (const char *)bytes + done, size - done);
        if (written < 0 && errno != EINTR) die("can't write the capture");
        if (written > 0) done += written;
    }
}

static char *value_of(const char *name) {
    size_t length = strlen(name);
    for (char **entry = environ; entry && *entry; entry++) {
        if (!strncmp(*entry, name, length) && (*entry)[length] == '=') return *entry + length + 1;
    }
    return NULL;
}

#include "hold.h"

static void note_if_watched(const char *name) {
    static volatile bool noted[256];  // by place in the list; a later one is noted each time
    const char *watched = value_of("BUILDTOOL_TAP_WATCH"), *path = value_of("BUILDTOOL_TAP_ASKED");
    size_t length = strlen(name), place = 0;
    for (const char *end; watched && path && (end = strchr(watched, ',')); watched = end + 1, place++) {
        if ((size_t)(end - watched) != length || strncmp(watched, name, length)) continue;
        if (place < sizeof noted && noted[place]) return;
        int asked = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
        if (asked < 0 || dprintf(asked, "%s\n", name) < 0) die("can't write the capture");
        close(asked);
        if (place < sizeof noted) noted[place] = true;
    }
}

char *getenv(const char *name) {
    note_if_watched(name);
    return value_of(name);
}

static void keep_floats(const uint8_t *digest, const float *row, int32_t count, bool always) {
    static size_t seen;
    const char *folder = getenv("BUILDTOOL_TAP_FLOATS"), *limit = getenv("BUILDTOOL_TAP_BYTES");
    const char *wanted = getenv("BUILDTOOL_TAP_KEEP");
    if (!folder || !limit || !wanted) return;
    size_t size = count * sizeof *row;
    seen += size > LEAST_FILE_BYTES ? size : LEAST_FILE_BYTES;
    char name[2 * DIGEST_BYTES + 1], path[PATH_MAX];
    for (int i = 0; i < DIGEST_BYTES; i++) sprintf(name + 2 * i, "%02x", digest[i]);
    if (!always && seen > strtoull(limit, NULL, 10) && !strstr(wanted, name)) return;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int floats = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (floats < 0 && errno == EEXIST) return;
    if (floats < 0) die("can't write the capture");
    put(floats, row, size);
    close(floats);
}

static void emit(struct record record, const float *row) {
    if (!armed()) return;
    pthread_mutex_lock(&guard);
    if (row) keep_floats(record.digest, row, record.floats, false);
    put(file, &record, sizeof record);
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

// Room for a row of our own making, until the next call.
static float *spare_row(int32_t size) {
    static float *row;
    if (!(row = realloc(row, size * sizeof *row))) die("out of memory");
    return row;
}

// The record of an entry, with its place among the outputs of its own sequence.
static struct record record_of(const struct list *list, int32_t index, int32_t kind) {
    const struct entry *entry = &list->entries[index];
    struct record record = {kind, list->id, entry->sequence, entry->position, entry->token, .chosen = NO_TOKEN};
    for (int32_t i = 0; i < list->count; i++) {
        bool counts = list->entries[i].sequence == entry->sequence && (list->entries[i].output || !entry->output);
        record.columns += counts;
        record.column += counts && i < index;
    }
    return record;
}

// Fill in the digest of a row, and what the checks need to know of it without its floats.
static void summarize(struct record *record, const float *row, int32_t size) {
    float best = -INFINITY, second = -INFINITY;
    bool nan = false, varied = false;
    for (int32_t i = 0; i < size; i++) {
        nan |= row[i] != row[i];
        varied |= row[i] != row[0];
        if (!(row[i] > second)) continue;
        second = row[i] > best ? best : row[i];
        if (row[i] > best) best = row[record->best = i];
    }
    record->floats = size;
    record->flags = (nan ? HAS_NAN : 0) | (varied ? 0 : CONSTANT);
    record->margin = best - second;
    blake2b(row, size * sizeof *row, record->digest);
}

typedef float *(*row_getter)(const void *, int32_t);
typedef int32_t (*number_getter)(const void *, int32_t);
typedef const int32_t *(*token_getter)(const void *, int32_t);

// What a backend sampler left of a row: its candidates in their places, and -inf for every other token.
// They arrive in no fixed order on a GPU. NULL if the library doesn't tell which tokens they are.
static const float *spread_candidates(const void *context, int32_t index, const float *logits, int32_t size) {
    number_getter count_of = (number_getter)dlsym(RTLD_NEXT, "llama_get_sampled_logits_count_ith");
    token_getter tokens_of = (token_getter)dlsym(RTLD_NEXT, "llama_get_sampled_candidates_ith");
    if (!count_of || !tokens_of) return NULL;
    float *row = spare_row(size);
    for (int32_t i = 0; i < size; i++) row[i] = -INFINITY;
    const int32_t *tokens = tokens_of(context, index);
    for (int32_t i = 0, count = logits ? count_of(context, index) : 0; i < count; i++) {
        if (!tokens || tokens[i] < 0 || tokens[i] >= size) return NULL;
        row[tokens[i]] = logits[i];
    }
    return row;
}

// Record a row, unless this is a second look and it is as it was.
static void record_row(struct list *list, int32_t index, const float *row, bool again) {
    struct record record = record_of(list, index, LOGITS);
    int32_t size = vocabulary_size(list->owner);
    row_getter candidates_of = (row_getter)dlsym(RTLD_NEXT, "llama_get_sampled_logits_ith");
    number_getter choice_of = (number_getter)dlsym(RTLD_NEXT, "llama_get_sampled_token_ith");
    const float *candidates = candidates_of ? candidates_of(list->owner, index) : NULL;
    if (choice_of) record.chosen = choice_of(list->owner, index);
    if (candidates || record.chosen != NO_TOKEN) {
        record.kind = SAMPLED;
        row = spread_candidates(list->owner, index, candidates, size);
    }
    if (row) {
        summarize(&record, row, size);
    } else {
        record.kind = UNREADABLE;
    }
    uint8_t *last = list->entries[index].digest;
    if (!again || memcmp(record.digest, last, DIGEST_BYTES)) emit(record, row);
    memcpy(last, record.digest, DIGEST_BYTES);
}

// Record the rows that are due. The server's own answer for row `given` is not asked for twice.
static void record_due(struct list *list, int32_t given, const float *row) {
    row_getter get = (row_getter)find("llama_get_logits_ith", NULL);
    for (int32_t i = 0; list->due && i < list->count; i++) {
        if (list->entries[i].output) record_row(list, i, i == given ? row : get(list->owner, i), false);
    }
    list->due = false;
}

// The width of the rows that a draft's DFlash2 or MTP head outputs; 0 for the target, or if it is unknown.
static int32_t head_size(const struct list *list) {
    int32_t (*size_of)(const void *) = dlsym(RTLD_NEXT, "llama_model_n_embd_out");
    const void *(*model_of)(const void *) = find("llama_get_model", NULL);
    return size_of && list->id != TARGET ? size_of(model_of(list->owner)) : 0;
}

static void record_head(const struct list *list, int32_t index, const float *row, int32_t size) {
    struct record record = record_of(list, index, HEAD);
    summarize(&record, row, size);
    emit(record, row);
}

static int by_bits(const void *left, const void *right) { return memcmp(left, right, sizeof(float)); }

// Whether the target now outputs vectors. A warm-up comes before the server says so, and counts as doing that.
static bool wants_logits;
static bool outputs_vectors(const struct list *list) {
    return list->id == TARGET && !wants_logits && value_of("BUILDTOOL_TAP_VECTORS");
}

// A decode call succeeded: its rows are due.
static void record_batch(struct list *list) {
    struct record record = {BATCH, list->id, .columns = list->count};
    for (int32_t i = 0; i < list->count; i++) {  // the server adds the tokens of a sequence together
        record.sequence += i == 0 || list->entries[i].sequence != list->entries[i - 1].sequence;
    }
    if (list->id == TARGET) emit(record, NULL);
    list->due = list->head_due = !outputs_vectors(list);
    if (list->id == TARGET && list->count) hold_if_due(list->entries[0].position, list->entries[0].sequence);
}

// What the server gets in place of a row of the target whose next token is forced: a row that allows no other.
// The true row's floats are kept.
static float *forced_row(const struct list *list, const struct entry *entry, float *row) {
    const char *path = getenv("BUILDTOOL_TAP_FORCE");
    if (!path || !*path || !row || list->id != TARGET) return row;
    FILE *table = fopen(path, "re");
    if (!table) die("can't read the forced tokens");
    int32_t size = vocabulary_size(list->owner);
    struct { int32_t sequence, position, token; } next;
    bool found = false;
    while (!found && fread(&next, sizeof next, 1, table)) {
        found = next.position == entry->position && (next.sequence == ANY_SEQUENCE || next.sequence == entry->sequence);
    }
    fclose(table);
    if (!found) return row;
    keep_floats(entry->digest, row, size, true);
    float *only = spare_row(size);
    for (int32_t i = 0; i < size; i++) only[i] = i == next.token ? 0 : -INFINITY;
    return only;
}

// For observer.c: the number of the decode call that this thread is in, and its context; -1 outside of one.
int buildtool_tap_call(int *context) {
    if (!decoding) return -1;
    *context = decoding->id;
    return calls;
}

// Entering and leaving a function of ours; only the outermost one records.
static bool enter(void) {
    pthread_mutex_lock(&guard);
    return inside++ == 0 && armed();
}

static void leave(void) {
    if (--inside == 0) decoding = NULL;
    pthread_mutex_unlock(&guard);
}

// The lock is let go while a decode runs: its threads launch CUDA graphs.
static bool begin_decode(const void *context) {
    bool outermost = enter();
    if (outermost) {
        struct list *list = list_of(&contexts, context);
        record_due(list, -1, NULL);
        list->count = 0;
        decoding = list;
        calls++;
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
        bool is_output = at >= 0 && at < list->count && list->entries[at].output;
        if (list->due) {
            record_due(list, at, row);
        } else if (is_output) {
            record_row(list, at, row, true);
        }
        if (is_output) row = forced_row(list, &list->entries[at], row);
    }
    leave();
    return row;
}

// With backend sampling the server asks for this, and not for the logits.
int32_t llama_get_sampled_token_ith(const void *context, int32_t index) {
    REAL(llama_get_sampled_token_ith);
    bool outermost = enter();
    int32_t token = real(context, index);
    if (outermost && token != NO_TOKEN) record_due(list_of(&contexts, context), -1, NULL);
    leave();
    return token;
}

void llama_set_embeddings_nextn(const void *context, bool value, bool masked) {
    REAL(llama_set_embeddings_nextn);
    enter();
    list_of(&heads, context)->masked = masked;  // a list apart, since this comes before any decode
    leave();
    real(context, value, masked);
}

// An MTP head's hidden state.
float *llama_get_embeddings_nextn_ith(const void *context, int32_t index) {
    REAL(llama_get_embeddings_nextn_ith);
    bool outermost = enter();
    float *row = real(context, index);
    if (outermost && row) {
        struct list *list = list_of(&contexts, context);
        int32_t size = head_size(list);
        if (size && index >= 0 && index < list->count) record_head(list, index, row, size);
    }
    leave();
    return row;
}

// A DFlash2 head's candidates and their scores. On a GPU they come in no fixed order, so each row is sorted.
float *llama_get_embeddings_nextn(const void *context) {
    REAL(llama_get_embeddings_nextn);
    bool outermost = enter();
    float *rows = real(context);
    if (outermost && rows) {
        struct list *list = list_of(&contexts, context);
        int32_t size = head_size(list);
        const float *next = rows;
        for (int32_t i = 0; size && list->head_due && i < list->count; i++) {
            if (list_of(&heads, context)->masked && !list->entries[i].output) continue;
            float *row = memcpy(spare_row(size), next, size * sizeof *row);
            qsort(row, size, sizeof *row, by_bits);
            record_head(list, i, row, size);
            next += size;
        }
        list->head_due = false;
    }
    leave();
    return rows;
}

void llama_set_embeddings(const void *context, bool value) {
    REAL(llama_set_embeddings);
    enter();
    wants_logits = !value;
    leave();
    real(context, value);
}

// Record the vector of an entry, or the score of a reranker, unless it has been recorded already.
static void record_vector(struct list *list, int32_t index, const float *row) {
    enum { POOLING_RANK = 4 };
    if (!row || !outputs_vectors(list) || index < 0 || index >= list->count) return;
    int32_t (*pooling_of)(const void *) = find("llama_pooling_type", NULL);
    const void *(*model_of)(const void *) = find("llama_get_model", NULL);
    int32_t (*size_of)(const void *) = dlsym(RTLD_NEXT, "llama_model_n_embd_out");
    if (!size_of) size_of = dlsym(RTLD_NEXT, "llama_model_n_embd");
    if (!size_of) size_of = find("llama_n_embd", NULL);
    struct record record = record_of(list, index, HEAD);
    summarize(&record, row, pooling_of(list->owner) == POOLING_RANK ? 1 : size_of(model_of(list->owner)));
    uint8_t *last = list->entries[index].digest;
    if (memcmp(record.digest, last, DIGEST_BYTES)) emit(record, row);
    memcpy(last, record.digest, DIGEST_BYTES);
}

float *llama_get_embeddings_ith(const void *context, int32_t index) {
    REAL(llama_get_embeddings_ith);
    bool outermost = enter();
    float *row = real(context, index);
    if (outermost) record_vector(list_of(&contexts, context), index, row);
    leave();
    return row;
}

// A pooled vector counts as the row of its sequence's last token.
float *llama_get_embeddings_seq(const void *context, int32_t sequence) {
    REAL(llama_get_embeddings_seq);
    bool outermost = enter();
    float *row = real(context, sequence);
    if (outermost) {
        struct list *list = list_of(&contexts, context);
        int32_t last = list->count - 1;
        while (last >= 0 && list->entries[last].sequence != sequence) last--;
        record_vector(list, last, row);
    }
    leave();
    return row;
}

#ifdef BATCH_ROOM
// At least as large as the library's llama_batch. A function reads no more of an argument than it declares.
struct batch {
    unsigned char bytes[BATCH_ROOM];
} __attribute__((aligned(8)));

#define FIELD(batch, type, offset) (*(type *)memcpy(&(type){0}, (batch).bytes + (offset), sizeof(type)))

// Where a library shows only two arrays that could hold the positions, the other one counts each token's
// sequences: never 0, and in a server 1. So the first batch in which they differ tells. NULL until then.
static const int32_t *positions_of(const struct batch *batch) {
    static int chosen = BATCH_POS == BATCH_POS_OR ? 0 : -1;
    const int32_t *arrays[] = {FIELD(*batch, int32_t *, BATCH_POS), FIELD(*batch, int32_t *, BATCH_POS_OR)};
    for (int i = 0; i < 2 && chosen < 0; i++) {
        const int32_t *own = arrays[i], *other = arrays[!i];
        if (own && (own[0] == 0 || (own[0] != 1 && other && other[0] == 1))) chosen = i;
    }
    return chosen < 0 ? NULL : arrays[chosen];
}

int32_t llama_decode(const void *context, struct batch batch) {
    REAL(llama_decode);
    bool outermost = begin_decode(context);
    int32_t status = real(context, batch), count = FIELD(batch, int32_t, BATCH_N_TOKENS);
    pthread_mutex_lock(&guard);
    const int32_t *positions = status == 0 && count > 0 ? positions_of(&batch) : NULL;
    if (outermost && status == 0) {
        const int32_t *tokens = FIELD(batch, int32_t *, BATCH_TOKEN);
        int32_t **sequences = FIELD(batch, int32_t **, BATCH_SEQ_ID);
        const int8_t *outputs = FIELD(batch, int8_t *, BATCH_LOGITS);
        struct list *list = list_of(&contexts, context);
        for (int32_t i = 0; i < count; i++) {
            *entry_at(list, i) = (struct entry){
                .token = tokens ? tokens[i] : -1,
                .position = positions ? positions[i] : -1,
                .sequence = sequences ? sequences[i][0] : 0,
                .output = outputs ? outputs[i] != 0 : i == count - 1,
            };
        }
        record_batch(list);
    }
    leave();
    return status;
}
#endif

int32_t llama_process(const void *context, int type, const void *batch) {
    REAL(llama_process);
    bool outermost = begin_decode(context);
    int32_t status = real(context, type, batch);
    pthread_mutex_lock(&guard);
    if (outermost && status == 0 && type == PROCESS_DECODE) {
        struct list *filled = list_of(&batches, batch), *list = list_of(&contexts, context);
        for (int32_t i = 0; i < filled->count; i++) *entry_at(list, i) = filled->entries[i];
        record_batch(list);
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
    NOTE(index >= 0, batch, index, sequence, sequence);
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
