// Holding SIGTERM back for a moment, so that a thread can write the trace first. A handler in Python could not:
// it does not run while the main thread waits inside a backend, and it would take the place of the program's own.
#include "module.h"

#include <signal.h>
#include <time.h>

static struct sigaction programs;
static timer_t timer; // sends the signal again, also if no thread gets the GIL
static pid_t owner;
static int doorbell;

static void pass_on(int number, siginfo_t *info, void *context) {
    if (programs.sa_handler == SIG_DFL) {
        signal(number, SIG_DFL);
        raise(number);
    } else if (programs.sa_flags & SA_SIGINFO)
        programs.sa_sigaction(number, info, context);
    else
        programs.sa_handler(number);
}

static bool is_holding(void) {
    struct itimerspec left;
    return timer_gettime(timer, &left) == 0 && (left.it_value.tv_sec || left.it_value.tv_nsec);
}

static void on_sigterm(int number, siginfo_t *info, void *context) {
    int saved = errno;
    // A program that signals itself expects the effect at once. A forked child has neither the timer nor the thread.
    if (getpid() != owner || info->si_code == SI_TIMER || info->si_pid == owner)
        pass_on(number, info, context);
    else if (!is_holding()) {
        timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_sec = 1}, NULL);
        (void)!write(doorbell, "", 1);
    }
    errno = saved;
}

PyObject *hold_sigterm(PyObject *Py_UNUSED(module), PyObject *arguments) {
    if (!PyArg_ParseTuple(arguments, "i", &doorbell))
        return NULL;
    struct sigevent again = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGTERM};
    if (owner != getpid() && timer_create(CLOCK_MONOTONIC, &again, &timer) != 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    owner = getpid();
    struct sigaction action;
    sigaction(SIGTERM, NULL, &action);
    if (action.sa_sigaction != on_sigterm && action.sa_handler != SIG_IGN) {
        programs = action;
        action.sa_sigaction = on_sigterm;
        action.sa_flags |= SA_SIGINFO | (programs.sa_handler == SIG_DFL ? SA_RESTART : 0);
        sigaction(SIGTERM, &action, NULL);
    }
    Py_RETURN_NONE;
}

PyObject *release_sigterm(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    struct itimerspec left;
    if (owner == getpid() && timer_settime(timer, 0, &(struct itimerspec){0}, &left) == 0 &&
        (left.it_value.tv_sec || left.it_value.tv_nsec))
        kill(owner, SIGTERM);
    Py_RETURN_NONE;
}
