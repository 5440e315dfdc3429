// The thread on which a group's async tasks run, in order. It never needs the GIL.
#pragma once

#include <pthread.h>

#include "collectives.h"

typedef struct {
    Group *group;
    pthread_mutex_t lock; // for the list
    Task *first, *last;   // the first is running
    Futex launches, endings;
    pthread_t thread;
    bool has_thread;
} Runner;

void init_runner(Runner *runner, Group *group);

// Hand over a task that comes after `previous`, if there is one. Returns false if the caller has to run it itself,
// because `previous` is neither done nor running here.
bool launch(Runner *runner, Task *task, const Task *previous);

// Wait for a task that was launched, or else run it on this thread, until about the deadline. Returns its state.
// When a launched task does not come out DONE, those after it become PENDING again.
State run_task(Runner *runner, Task *task, double deadline);

// Stop the group. Once this returns, no launched task touches its operands again. One thread at a time calls it.
void stop_runner(Runner *runner);
