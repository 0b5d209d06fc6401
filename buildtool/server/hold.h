// The part of the tap that holds the server after a chosen decode call, so that other requests can arrive, or
// a client can hang up, at exactly the same point in every run. hold.py is the other side.
//
// A request takes part through its header "X-Buildtool-Hold: NUMBER POSITION". The server is held after the target's
// first batch that begins at or past that position, until nobody has the FIFO BUILDTOOL_TAP_RELEASE open for writing.
// A position of -1 asks for no hold. These events go to the FIFO BUILDTOOL_TAP_EVENTS, one on each line:
//
//   received NUMBER    A thread has read the request.
//   held NUMBER SLOT   The server stands still, in a batch of that slot.
//   waiting NUMBER     While the server is held, the request's thread has begun a timed wait. So the thread has
//                      queued its task, and has sent on all the results that there are.
//   closed NUMBER      The thread is closing the connection. If the client hung up, the task's cancellation is queued.
//
// Only calls to the C and C++ libraries are used, so nothing depends on the server's own names or on its log.

#include <time.h>

enum { NO_HOLD = -1, NANOSECONDS_IN_A_SECOND = 1000000000, SHORT_WAIT_NANOSECONDS = 10000000 };
enum { RECV_PEEK = 2 };

static _Atomic int hold_position = NO_HOLD, hold_number;
static _Atomic bool is_held;

// The request that this thread serves. Its number is 0 if it has no such header.
static __thread struct { int number; bool is_held_on, has_waited; } served;
// The time that this thread's next look at the steady clock gives, or 0 for the true time.
static __thread int64_t next_steady_time;

// Nobody may be listening any longer, so an event can be lost.
static void report_event(const char *event, int number, int slot) {
    const char *path = value_of("BUILDTOOL_TAP_EVENTS");
    int saved_errno = errno, events = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (events >= 0) {
        dprintf(events, "%s %d %d\n", event, number, slot);
        close(events);
    }
    errno = saved_errno;
}

// This is called after each batch of the target, with the position and the slot of the batch's first token.
static void hold_if_due(int32_t position, int32_t slot) {
    int wanted_position = hold_position;
    if (wanted_position == NO_HOLD || position < wanted_position) return;
    hold_position = NO_HOLD;

    // A blocking open would wait forever if the other side had given up.
    const char *path = value_of("BUILDTOOL_TAP_RELEASE");
    int release = path ? open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    if (release < 0) return;
    fcntl(release, F_SETFL, 0);

    is_held = true;
    report_event("held", hold_number, slot);
    char byte;
    while (read(release, &byte, 1) < 0 && errno == EINTR) {}
    is_held = false;
    close(release);
}

static void note_request(const char *bytes, size_t size) {
    static const char name[] = "\r\nX-Buildtool-Hold: ";
    const char *header = memmem(bytes, size, name, sizeof name - 1);
    if (!header) return;

    char value[32] = {0};
    size_t value_start = header - bytes + sizeof name - 1, rest = size - value_start;
    memcpy(value, bytes + value_start, rest < sizeof value ? rest : sizeof value - 1);
    int number, position;
    if (sscanf(value, "%d %d", &number, &position) != 2) return;

    served.number = number;
    served.is_held_on = position != NO_HOLD;
    served.has_waited = false;
    hold_number = number;
    hold_position = position;
    report_event("received", number, 0);
}

ssize_t recv(int socket, void *buffer, size_t size, int flags) {
    REAL(recv);
    ssize_t received = real(socket, buffer, size, flags);
    if (received > 0 && !(flags & RECV_PEEK)) note_request(buffer, received);
    return received;
}

int shutdown(int socket, int how) {
    REAL(shutdown);
    if (served.number) report_event("closed", served.number, 0);
    served.number = 0;
    return real(socket, how);
}

static int64_t to_nanoseconds(struct timespec time) {
    return (int64_t)time.tv_sec * NANOSECONDS_IN_A_SECOND + time.tv_nsec;
}

static int64_t true_steady_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return to_nanoseconds(now);
}

// The thread of a request waits for results in this function, and looks at its connection each time that a wait runs
// out, which is once a second. For the request that is held on, the waits run out early, so a hang-up costs no second.
int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock, const struct timespec *end) {
    REAL(pthread_cond_clockwait);
    if (served.number && is_held && !served.has_waited) {
        served.has_waited = true;
        report_event("waiting", served.number, 0);
    }
    if (!served.number || !served.is_held_on || clock != CLOCK_MONOTONIC) return real(condition, mutex, clock, end);

    int64_t early_time = true_steady_time() + SHORT_WAIT_NANOSECONDS;
    if (early_time >= to_nanoseconds(*end)) return real(condition, mutex, clock, end);
    struct timespec early_end = {early_time / NANOSECONDS_IN_A_SECOND, early_time % NANOSECONDS_IN_A_SECOND};
    int status = real(condition, mutex, clock, &early_end);
    // libstdc++ asks the clock whether the wait has run out.
    if (status == ETIMEDOUT) next_steady_time = to_nanoseconds(*end);
    return status;
}

// This is std::chrono::steady_clock::now().
int64_t _ZNSt6chrono3_V212steady_clock3nowEv(void) {
    int64_t time = next_steady_time ? next_steady_time : true_steady_time();
    next_steady_time = 0;
    return time;
}
