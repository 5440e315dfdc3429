// `Group`, `Program` and `Task`.
#include "module.h"

#include "runner.h"

typedef struct {
    PyObject ob_base;
    Mapping mapping;
    Group group;
    Runner runner;
} PyGroup;

typedef struct {
    PyObject ob_base;
    PyGroup *owner;
    PyObject *given; // the steps as Python objects, which own the headers
    Step *steps;
    size_t step_count, operand_count;
} PyProgram;

typedef struct {
    PyObject ob_base;
    PyProgram *program;
    PyObject *kept;
    char **operands;
    double began; // on one of Python's threads; 0 until then
    Task task;
} PyTask;

static PyObject *group_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(options)) {
    int descriptor, size, own;
    if (!PyArg_ParseTuple(arguments, "iii", &descriptor, &size, &own))
        return NULL;
    if (own < 0 || own >= size)
        return PyErr_Format(PyExc_ValueError, "there is no member %d among %d", own, size);
    PyGroup *self = (PyGroup *)new_object(type);
    if (!self)
        return NULL;
    self->group = (Group){.size = size, .own = own, .rows = PyMem_Calloc((size_t)size, sizeof(char *))};
    init_runner(&self->runner, &self->group);
    if ((self->group.rows || PyErr_NoMemory()) && open_mapping(&self->mapping, descriptor, (size_t)size * MEMBER_BYTES))
        self->group.memory = self->mapping.memory;
    else
        Py_CLEAR(self);
    return (PyObject *)self;
}

// It keeps the GIL, so that no two threads do this at once. The runner never needs it.
static void stop(PyGroup *self) {
    if (!is_inherited(&self->mapping))
        stop_runner(&self->runner);
}

static PyObject *group_stop(PyGroup *self, PyObject *Py_UNUSED(nothing)) {
    stop(self);
    Py_RETURN_NONE;
}

static PyObject *group_close(PyGroup *self, PyObject *Py_UNUSED(nothing)) {
    stop(self);
    close_mapping(&self->mapping);
    Py_RETURN_NONE;
}

static void group_dealloc(PyGroup *self) {
    Py_DECREF(group_close(self, NULL));
    PyMem_Free(self->group.rows);
    free_object((PyObject *)self);
}

static PyObject *collect(PyGroup *self, PyObject *(*of_member)(const Group *, int)) {
    if (!enter_mapping(&self->mapping))
        return NULL;
    PyObject *list = PyList_New(self->group.size);
    for (int member = 0; list && member < self->group.size; member++) {
        PyObject *item = of_member(&self->group, member);
        if (!item || PyList_SetItem(list, member, item) < 0)
            Py_CLEAR(list);
    }
    leave_mapping(&self->mapping);
    return list;
}

static PyObject *message_of(const Group *group, int member) {
    Header message = member == group->own ? (Header){"", 0} : received_from(group, member);
    return PyByteArray_FromStringAndSize(message.bytes, (Py_ssize_t)message.length);
}

static PyObject *lateness_of(const Group *group, int member) { return PyBool_FromLong(is_awaited(group, member)); }

static PyObject *group_received(PyGroup *self, PyObject *Py_UNUSED(nothing)) { return collect(self, message_of); }

static PyObject *group_awaited(PyGroup *self, PyObject *Py_UNUSED(nothing)) { return collect(self, lateness_of); }

static PyMethodDef group_methods[] = {
    {"awaited", METHOD(group_awaited), METH_NOARGS, NULL},
    {"close", METHOD(group_close), METH_NOARGS, NULL},
    {"received", METHOD(group_received), METH_NOARGS, NULL},
    {"stop", METHOD(group_stop), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot group_slots[] = {
    {Py_tp_new, group_new}, {Py_tp_dealloc, group_dealloc}, {Py_tp_methods, group_methods}, {0}};
PyType_Spec group_spec = {"rankgroup._transport._native.Group", sizeof(PyGroup), 0, Py_TPFLAGS_DEFAULT, group_slots};

static bool refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return false;
}

static bool read_stream(PyProgram *self, PyObject *spans, Stream *stream) {
    Py_ssize_t count = PyList_Size(spans), operand, offset, length;
    if (count <= 0)
        return count == 0;
    if (!(stream->spans = PyMem_Calloc((size_t)count, sizeof(Span))))
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyArg_ParseTuple(PyList_GetItem(spans, i), "nnn", &operand, &offset, &length))
            return false;
        if (operand < 0 || length < 0)
            return refuse("a span is negative");
        if ((size_t)operand >= self->operand_count)
            self->operand_count = (size_t)operand + 1;
        stream->spans[stream->count++] = (Span){(size_t)operand, (size_t)offset, stream->length += (size_t)length};
    }
    return true;
}

static bool read_header(PyObject *object, Header *header) {
    char *bytes;
    if (!read_bytes(object, &bytes, &header->length))
        return false;
    header->bytes = bytes;
    return true;
}

static bool read_routes(PyProgram *self, PyObject *routes, Step *step) {
    int size = self->owner->group.size;
    if (PyTuple_Size(routes) != size)
        return refuse("a step needs a route for each member");
    if (!(step->routes = PyMem_Calloc((size_t)size, sizeof(Route))))
        return PyErr_NoMemory();
    for (int member = 0; member < size; member++) {
        Route *route = &step->routes[member];
        PyObject *send, *receive, *header, *expected;
        if (!PyArg_ParseTuple(PyTuple_GetItem(routes, member), "OOOOi", &send, &receive, &header, &expected,
                              &route->position) ||
            !read_stream(self, send, &route->send) || !read_stream(self, receive, &route->receive) ||
            !read_header(header, &route->header) || !read_header(expected, &route->expected))
            return false;
    }
    return true;
}

static bool read_step(PyProgram *self, PyObject *given, Step *step) {
    int kind, is_shared, is_mean, is_partial;
    Py_ssize_t piece;
    PyObject *routes;
    const char *kernel;
    if (!PyArg_ParseTuple(given, "iO!pnspp", &kind, &PyTuple_Type, &routes, &is_shared, &piece, &kernel, &is_mean,
                          &is_partial))
        return false;
    *step = (Step){.kind = (Kind)kind, .is_shared = is_shared, .piece = (size_t)piece};
    if (kind < EXCHANGE || kind > REDUCE_SCATTER ||
        (reduces(kind) && !find_reduction(kernel, is_mean, is_partial, &step->reduction)))
        return refuse("there is no such kind of step, or no such kernel");
    if (!read_routes(self, routes, step))
        return false;
    return (piece >= 0 && is_valid(step, self->owner->group.size, self->owner->group.own)) ||
           refuse("a step does not fit in the frames, or its streams do not fit together");
}

static PyObject *program_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(options)) {
    PyObject *owner, *given;
    if (!PyArg_ParseTuple(arguments, "O!O!", group_type, &owner, &PyTuple_Type, &given))
        return NULL;
    PyProgram *self = (PyProgram *)new_object(type);
    if (!self)
        return NULL;
    self->owner = (PyGroup *)Py_NewRef(owner);
    self->given = Py_NewRef(given);
    Py_ssize_t count = PyTuple_Size(given);
    bool is_read = count ? (self->steps = PyMem_Calloc((size_t)count, sizeof(Step))) || PyErr_NoMemory()
                         : refuse("a program needs a step");
    for (Py_ssize_t i = 0; is_read && i < count; i++)
        is_read = read_step(self, PyTuple_GetItem(given, i), &self->steps[self->step_count++]);
    if (!is_read)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void program_dealloc(PyProgram *self) {
    for (size_t i = 0; i < self->step_count; i++) {
        Route *routes = self->steps[i].routes;
        for (int member = 0; routes && member < self->owner->group.size; member++) {
            PyMem_Free(routes[member].send.spans);
            PyMem_Free(routes[member].receive.spans);
        }
        PyMem_Free(routes);
    }
    PyMem_Free(self->steps);
    Py_DECREF(self->given);
    Py_DECREF(self->owner);
    free_object((PyObject *)self);
}

static PyType_Slot program_slots[] = {{Py_tp_new, program_new}, {Py_tp_dealloc, program_dealloc}, {0}};
PyType_Spec program_spec = {"rankgroup._transport._native.Program", sizeof(PyProgram), 0, Py_TPFLAGS_DEFAULT,
                            program_slots};

static PyObject *task_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(options)) {
    PyProgram *program;
    PyObject *addresses, *kept;
    if (!PyArg_ParseTuple(arguments, "O!O!O", program_type, &program, &PyList_Type, &addresses, &kept))
        return NULL;
    PyTask *self = (PyTask *)new_object(type);
    if (!self)
        return NULL;
    self->program = (PyProgram *)Py_NewRef((PyObject *)program);
    self->kept = Py_NewRef(kept);
    self->operands = PyMem_Calloc(program->operand_count + 1, sizeof(char *));
    self->task = (Task){.steps = program->steps, .step_count = program->step_count, .operands = self->operands};
    bool is_read = self->operands || PyErr_NoMemory();
    for (size_t i = 0; is_read && i < program->operand_count; i++) {
        PyObject *address = PyList_GetItem(addresses, (Py_ssize_t)i);
        is_read = address && ((self->operands[i] = PyLong_AsVoidPtr(address)) || refuse("an operand has no memory"));
    }
    if (!is_read)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static bool is_unfinished(PyTask *self) {
    State state = atomic_load(&self->task.state);
    return state == LAUNCHED || (state != DONE && self->began);
}

static void task_dealloc(PyTask *self) {
    if (is_unfinished(self) && atomic_load(&self->task.state) != DEVIATED)
        stop(self->program->owner);
    PyMem_Free(self->operands);
    Py_DECREF(self->kept);
    Py_DECREF(self->program);
    free_object((PyObject *)self);
}

static bool run_for(PyTask *self, double seconds, State *state) {
    PyGroup *owner = self->program->owner;
    if (!enter_mapping(&owner->mapping))
        return false;
    double now = monotonic();
    self->began = self->began ? self->began : now;
    PyThreadState *thread = PyEval_SaveThread();
    *state = run_task(&owner->runner, &self->task, now + seconds);
    PyEval_RestoreThread(thread);
    leave_mapping(&owner->mapping);
    return true;
}

static PyObject *task_ready(PyTask *self, PyObject *given) {
    double seconds = PyFloat_AsDouble(given);
    State state;
    if (PyErr_Occurred() || !run_for(self, seconds, &state))
        return NULL;
    if (state == STOPPED)
        return PyErr_Format(PyExc_ConnectionError, "an earlier call has given up halfway");
    return PyBool_FromLong(state == DONE || state == DEVIATED);
}

static PyObject *task_attempt(PyTask *self, PyObject *arguments) {
    double seconds;
    PyObject *ledger, *site;
    State state;
    if (!PyArg_ParseTuple(arguments, "dO!O", &seconds, &PyTuple_Type, &ledger, &site))
        return NULL;
    if (self->program->owner->mapping.is_closed)
        Py_RETURN_FALSE;
    if (!run_for(self, seconds, &state) || (state == DONE && !record_call(ledger, site, self->began, self->task.met)))
        return NULL;
    return PyBool_FromLong(state == DONE);
}

static PyObject *task_launch(PyTask *self, PyObject *previous) {
    if (previous != Py_None && !PyObject_TypeCheck(previous, task_type))
        return PyErr_Format(PyExc_TypeError, "a Task or None is needed");
    PyGroup *owner = self->program->owner;
    bool is_new = !self->began && atomic_load(&self->task.state) == PENDING && !is_inherited(&owner->mapping);
    const Task *before = previous == Py_None ? NULL : &((PyTask *)previous)->task;
    return PyBool_FromLong(is_new && launch(&owner->runner, &self->task, before));
}

static PyObject *task_has_deviated(PyTask *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(atomic_load(&self->task.state) == DEVIATED);
}

static PyObject *task_is_unfinished(PyTask *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(is_unfinished(self));
}

static PyObject *task_began(PyTask *self, void *Py_UNUSED(closure)) { return PyFloat_FromDouble(self->began); }

static PyObject *task_met(PyTask *self, void *Py_UNUSED(closure)) {
    return PyFloat_FromDouble(atomic_load(&self->task.met));
}

static PyMethodDef task_methods[] = {
    {"attempt", METHOD(task_attempt), METH_VARARGS, NULL},
    {"launch", METHOD(task_launch), METH_O, NULL},
    {"ready", METHOD(task_ready), METH_O, NULL},
    {0},
};

static PyGetSetDef task_properties[] = {
    {.name = "began", .get = (getter)task_began},
    {.name = "has_deviated", .get = (getter)task_has_deviated},
    {.name = "is_unfinished", .get = (getter)task_is_unfinished},
    {.name = "met", .get = (getter)task_met},
    {0},
};

static PyType_Slot task_slots[] = {{Py_tp_new, task_new},
                                   {Py_tp_dealloc, task_dealloc},
                                   {Py_tp_methods, task_methods},
                                   {Py_tp_getset, task_properties},
                                   {0}};
PyType_Spec task_spec = {"rankgroup._transport._native.Task", sizeof(PyTask), 0, Py_TPFLAGS_DEFAULT, task_slots};
