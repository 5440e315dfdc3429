#define _GNU_SOURCE
#include "wait.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { POLLS_BEFORE_YIELDING = 32, LONGEST_SLEEP = 3600 };

double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void wake(Futex *futex) {
    if (atomic_load(&futex->sleepers))
        syscall(SYS_futex, &futex->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void futex_set(Futex *futex, uint32_t value) {
    atomic_store(&futex->value, value);
    wake(futex);
}

void futex_increment(Futex *futex) {
    atomic_fetch_add(&futex->value, 1);
    wake(futex);
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Returns false if a signal has ended the sleep.
static bool sleep_on(Futex *futex, uint32_t old, double seconds) {
    seconds = sooner(seconds, LONGEST_SLEEP);
    struct timespec timeout = {.tv_sec = (time_t)seconds, .tv_nsec = (long)((seconds - (double)(time_t)seconds) * 1e9)};
    atomic_fetch_add(&futex->sleepers, 1);
    bool is_interrupted = syscall(SYS_futex, &futex->value, FUTEX_WAIT, old, &timeout, NULL, 0) < 0 && errno == EINTR;
    atomic_fetch_sub(&futex->sleepers, 1);
    return !is_interrupted;
}

bool futex_wait(Futex *futex, uint32_t old, double spins_until, double deadline) {
    for (int polls = 0; atomic_load(&futex->value) == old;) {
        if (polls < POLLS_BEFORE_YIELDING) {
            polls++;
            relax();
            continue;
        }
        double now = monotonic();
        if (now >= deadline)
            return false;
        if (now < spins_until)
            sched_yield(); // ranks may outnumber cores
        else if (!sleep_on(futex, old, deadline - now))
            return false;
    }
    return true;
}
