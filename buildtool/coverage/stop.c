/* Linked into a side build. Counters are written at exit, which SIGTERM skips unless the program handles it. */
#include <signal.h>
#include <stdlib.h>

static void stop(int number) { exit(128 + number); }

__attribute__((constructor)) static void exit_on_sigterm(void) { signal(SIGTERM, stop); }
