// `Link`.
#include "module.h"

#include "link.h"

typedef struct {
    PyObject ob_base;
    Mapping mapping;
    Link link;
} PyLink;

// Runs a statement with the memory mapped and without the GIL, or returns NULL.
#define WITHOUT_GIL(statement)                                                                                         \
    do {                                                                                                               \
        if (!enter_mapping(&self->mapping))                                                                            \
            return NULL;                                                                                               \
        PyThreadState *thread = PyEval_SaveThread();                                                                   \
        statement;                                                                                                     \
        PyEval_RestoreThread(thread);                                                                                  \
        leave_mapping(&self->mapping);                                                                                 \
    } while (0)

static PyObject *link_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(options)) {
    int descriptor, own;
    if (!PyArg_ParseTuple(arguments, "ip", &descriptor, &own))
        return NULL;
    PyLink *self = (PyLink *)new_object(type);
    if (self && open_mapping(&self->mapping, descriptor, 2 * sizeof(Inbox)))
        open_link(&self->link, self->mapping.memory, own);
    else
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *link_close(PyLink *self, PyObject *Py_UNUSED(nothing)) {
    close_mapping(&self->mapping);
    Py_RETURN_NONE;
}

static void link_dealloc(PyLink *self) {
    close_mapping(&self->mapping);
    free_object((PyObject *)self);
}

static bool is_open(const PyLink *self) { return !self->mapping.is_closed && !is_inherited(&self->mapping); }

static PyObject *link_wake(PyLink *self, PyObject *sender) {
    if (is_open(self))
        wake_pipe(sender == Py_True ? &self->link.requests_in : &self->link.data_in);
    Py_RETURN_NONE;
}

static PyObject *link_mark(PyLink *self, PyObject *arguments) {
    unsigned short tag;
    int is_sending;
    if (!PyArg_ParseTuple(arguments, "Hp", &tag, &is_sending))
        return NULL;
    if (is_open(self))
        atomic_store(&self->link.outbox->is_sending[tag % TAGS], (uint8_t)is_sending);
    Py_RETURN_NONE;
}

static PyObject *link_is_marked(PyLink *self, PyObject *arguments) {
    unsigned short tag;
    if (!PyArg_ParseTuple(arguments, "H", &tag))
        return NULL;
    return PyBool_FromLong(is_open(self) && atomic_load(&self->link.inbox->is_sending[tag % TAGS]));
}

static PyObject *link_request(PyLink *self, PyObject *arguments) {
    uint16_t tag;
    if (!PyArg_ParseTuple(arguments, "H", &tag) || !enter_mapping(&self->mapping))
        return NULL;
    transfer(&self->link.requests_out, (char *)&tag, sizeof tag, 0);
    leave_mapping(&self->mapping);
    Py_RETURN_NONE;
}

static PyObject *link_poll_request(PyLink *self, PyObject *arguments) {
    double seconds;
    uint16_t tag = 0;
    bool has_come;
    Pipe *pipe = &self->link.requests_in;
    if (!PyArg_ParseTuple(arguments, "d", &seconds))
        return NULL;
    WITHOUT_GIL(has_come = await_bytes(pipe, sizeof tag, monotonic() + seconds) &&
                           transfer(pipe, (char *)&tag, sizeof tag, 0));
    return has_come ? PyLong_FromLong(tag) : Py_NewRef(Py_None);
}

static PyObject *link_peek(PyLink *self, PyObject *arguments) {
    Py_ssize_t length;
    double seconds;
    bool has_come;
    if (!PyArg_ParseTuple(arguments, "nd", &length, &seconds))
        return NULL;
    if (length < 0 || length > DATA_BYTES)
        return PyErr_Format(PyExc_ValueError, "%zd bytes do not fit in the pipe", length);
    WITHOUT_GIL(has_come = await_bytes(&self->link.data_in, (size_t)length, monotonic() + seconds));
    if (!has_come || !is_open(self))
        Py_RETURN_NONE;
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, length);
    if (bytes)
        peek(&self->link.data_in, PyByteArray_AsString(bytes), (size_t)length);
    return bytes;
}

static PyObject *link_skip(PyLink *self, PyObject *arguments) {
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "n", &length) || !enter_mapping(&self->mapping))
        return NULL;
    pass(&self->link.data_in, (size_t)length);
    leave_mapping(&self->mapping);
    Py_RETURN_NONE;
}

static PyObject *link_transfer(PyLink *self, PyObject *arguments) {
    int writes;
    Py_ssize_t address, length;
    double seconds;
    size_t done;
    if (!PyArg_ParseTuple(arguments, "pnnd", &writes, &address, &length, &seconds))
        return NULL;
    Pipe *pipe = writes ? &self->link.data_out : &self->link.data_in;
    WITHOUT_GIL(done = transfer(pipe, (char *)address, (size_t)length, monotonic() + seconds));
    return PyLong_FromSize_t(done);
}

static PyObject *attempt(PyLink *self, PyObject *arguments, bool (*try)(Link *, const Message *, double)) {
    Message message;
    Py_ssize_t header_length, address, length;
    double seconds, began = monotonic();
    PyObject *ledger, *site;
    bool is_done;
    if (!PyArg_ParseTuple(arguments, "Hy#nndO!O", &message.tag, &message.header, &header_length, &address, &length,
                          &seconds, &PyTuple_Type, &ledger, &site))
        return NULL;
    message.header_length = (size_t)header_length;
    message.data = (char *)address;
    message.length = (size_t)length;
    WITHOUT_GIL(is_done = try(&self->link, &message, began + seconds));
    return !is_done || record_call(ledger, site, began, monotonic()) ? PyBool_FromLong(is_done) : NULL;
}

static PyObject *link_attempt_send(PyLink *self, PyObject *arguments) { return attempt(self, arguments, try_to_send); }

static PyObject *link_attempt_receive(PyLink *self, PyObject *arguments) {
    return attempt(self, arguments, try_to_receive);
}

static PyMethodDef methods[] = {
    {"attempt_receive", METHOD(link_attempt_receive), METH_VARARGS, NULL},
    {"attempt_send", METHOD(link_attempt_send), METH_VARARGS, NULL},
    {"close", METHOD(link_close), METH_NOARGS, NULL},
    {"is_marked", METHOD(link_is_marked), METH_VARARGS, NULL},
    {"mark", METHOD(link_mark), METH_VARARGS, NULL},
    {"peek", METHOD(link_peek), METH_VARARGS, NULL},
    {"poll_request", METHOD(link_poll_request), METH_VARARGS, NULL},
    {"request", METHOD(link_request), METH_VARARGS, NULL},
    {"skip", METHOD(link_skip), METH_VARARGS, NULL},
    {"transfer", METHOD(link_transfer), METH_VARARGS, NULL},
    {"wake", METHOD(link_wake), METH_O, NULL},
    {0},
};

static PyType_Slot slots[] = {{Py_tp_new, link_new}, {Py_tp_dealloc, link_dealloc}, {Py_tp_methods, methods}, {0}};
PyType_Spec link_spec = {"rankgroup._transport._native.Link", sizeof(PyLink), 0, Py_TPFLAGS_DEFAULT, slots};
