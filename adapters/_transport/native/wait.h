// Waiting for a word of memory that another thread or process changes. Nothing here takes a lock, so a process that is
// killed at any point leaves the others able to go on.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { CACHE_LINE = 128 }; // two of x86's, which it fetches in pairs

typedef struct {
    _Atomic uint32_t value;
    _Atomic uint32_t sleepers; // so that a change needs no system call while nobody sleeps
} Futex;

// Seconds on the clock of Python's `time.monotonic`.
double monotonic(void);

// Whoever reads the new value also sees all that was written before.
void futex_set(Futex *futex, uint32_t value);
void futex_increment(Futex *futex);

// Polls until `spins_until`, and then sleeps. Returns false if the value is still `old` at `deadline`, or at a signal.
bool futex_wait(Futex *futex, uint32_t old, double spins_until, double deadline);

// Falling asleep and being woken takes longer than a small call, so a wait polls for this many seconds first.
#define SPIN_SECONDS 0.0004

static inline double sooner(double a, double b) { return a < b ? a : b; }
