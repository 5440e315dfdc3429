#define _GNU_SOURCE
#include "runner.h"

#include <math.h>
#include <signal.h>

// The longest that a stop takes to be noticed. The thread sleeps on a peer's word, through which it cannot be woken.
#define PAUSE_SECONDS 0.02

void init_runner(Runner *runner, Group *group) {
    *runner = (Runner){.group = group};
    pthread_mutex_init(&runner->lock, NULL);
}

// The task's owner may free it as soon as it sees the new state, so the sleepers are woken through the runner.
static void finish_first(Runner *runner, State state) {
    pthread_mutex_lock(&runner->lock);
    Task *task = runner->first, *later = task->next;
    runner->first = state == DONE ? later : NULL;
    atomic_store(&task->state, state);
    while (state != DONE && (task = later)) {
        later = task->next;
        atomic_store(&task->state, PENDING);
    }
    pthread_mutex_unlock(&runner->lock);
    futex_increment(&runner->endings);
}

static void *run(void *argument) {
    Runner *runner = argument;
    while (true) {
        uint32_t launches = atomic_load(&runner->launches.value);
        pthread_mutex_lock(&runner->lock);
        Task *task = runner->first;
        pthread_mutex_unlock(&runner->lock);
        State state = task ? advance(runner->group, task, monotonic() + PAUSE_SECONDS) : PENDING;
        if (state != PENDING)
            finish_first(runner, state);
        else if (!task && atomic_load(&runner->group->is_stopped))
            return NULL;
        else if (!task)
            futex_wait(&runner->launches, launches, 0, INFINITY);
    }
}

static bool start_thread(Runner *runner) {
    sigset_t all, previous; // signals are for the program's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    runner->has_thread = pthread_create(&runner->thread, NULL, run, runner) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (runner->has_thread)
        pthread_setname_np(runner->thread, "rankgroup");
    return runner->has_thread;
}

bool launch(Runner *runner, Task *task, const Task *previous) {
    pthread_mutex_lock(&runner->lock);
    State before = previous ? atomic_load(&previous->state) : DONE;
    bool is_launched = (before == DONE || before == LAUNCHED) && !atomic_load(&runner->group->is_stopped) &&
                       (runner->has_thread || start_thread(runner));
    if (is_launched) {
        atomic_store(&task->state, LAUNCHED);
        task->next = NULL;
        *(runner->first ? &runner->last->next : &runner->first) = task;
        runner->last = task;
    }
    pthread_mutex_unlock(&runner->lock);
    futex_increment(&runner->launches);
    return is_launched;
}

State run_task(Runner *runner, Task *task, double deadline) {
    while (true) {
        uint32_t endings = atomic_load(&runner->endings.value);
        State state = atomic_load(&task->state);
        if (state == PENDING)
            atomic_store(&task->state, state = advance(runner->group, task, deadline));
        if (state != LAUNCHED || !futex_wait(&runner->endings, endings, 0, deadline))
            return state;
    }
}

void stop_runner(Runner *runner) {
    pthread_mutex_lock(&runner->lock);
    atomic_store(&runner->group->is_stopped, true);
    pthread_mutex_unlock(&runner->lock);
    futex_increment(&runner->launches);
    if (runner->has_thread)
        pthread_join(runner->thread, NULL);
    runner->has_thread = false;
}
