#include "module.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "link.h"
#include "runner.h"

PyTypeObject *group_type, *program_type, *task_type;

static unsigned forks;

static void count_fork(void) { forks++; }

bool is_inherited(const Mapping *mapping) { return mapping->forks != forks; }

bool open_mapping(Mapping *mapping, int descriptor, size_t size) {
    struct stat status;
    void *memory = MAP_FAILED;
    errno = EINVAL; // of a file that is too short, which would raise SIGBUS
    if (fstat(descriptor, &status) == 0 && (size_t)status.st_size >= size)
        memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        return false;
    }
    madvise(memory, size, MADV_DONTFORK);
    *mapping = (Mapping){.memory = memory, .size = size, .forks = forks};
    return true;
}

bool enter_mapping(Mapping *mapping) {
    if (mapping->is_closed || is_inherited(mapping)) {
        PyErr_SetString(PyExc_ConnectionError, "the shared memory has been closed");
        return false;
    }
    mapping->users++;
    return true;
}

void leave_mapping(Mapping *mapping) {
    if (--mapping->users == 0 && mapping->is_closed)
        close_mapping(mapping);
}

void close_mapping(Mapping *mapping) {
    mapping->is_closed = true;
    if (mapping->memory && mapping->users == 0 && !is_inherited(mapping)) {
        munmap(mapping->memory, mapping->size);
        mapping->memory = NULL;
    }
}

bool record_call(PyObject *ledger, PyObject *site, double began, double met) {
    PyObject *begun, *finished, *sequence, *recorder, *template;
    if (!PyArg_ParseTuple(ledger, "O!O!UOO", &PyDict_Type, &begun, &PyDict_Type, &finished, &sequence, &recorder,
                          &template))
        return false;
    PyObject *latest = PyDict_GetItem(begun, sequence);
    PyObject *number = PyLong_FromLongLong((latest ? PyLong_AsLongLong(latest) : 0) + 1), *added = NULL;
    if (number && PyDict_SetItem(begun, sequence, number) == 0 && PyDict_SetItem(finished, sequence, number) == 0) {
        static PyObject *add;
        PyObject *entry = Py_BuildValue("OOOddd", template, site, number, began, met, monotonic());
        if (entry && (add || (add = PyUnicode_InternFromString("add"))))
            added = PyObject_CallMethodObjArgs(recorder, add, entry, NULL);
        Py_XDECREF(entry);
    }
    Py_XDECREF(number);
    Py_XDECREF(added);
    return added != NULL;
}

bool read_bytes(PyObject *object, char **bytes, size_t *length) {
    bool is_array = PyByteArray_Check(object);
    if (!(*bytes = is_array ? PyByteArray_AsString(object) : PyBytes_AsString(object)))
        return false;
    *length = (size_t)(is_array ? PyByteArray_Size(object) : PyBytes_Size(object));
    return true;
}

PyObject *new_object(PyTypeObject *type) { return PyType_GenericAlloc(type, 0); }

void free_object(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}

// By its number, since an older libc has no function for it. It is sealed, so that no peer can shorten it.
static PyObject *create_memory(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "n", &size))
        return NULL;
    int descriptor = (int)syscall(SYS_memfd_create, "rankgroup", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor >= 0 && fchmod(descriptor, 0600) == 0 && ftruncate(descriptor, size) == 0 &&
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK) == 0)
        return PyLong_FromLong(descriptor);
    PyErr_SetFromErrno(PyExc_OSError);
    if (descriptor >= 0)
        close(descriptor);
    return NULL;
}

static PyObject *capacity_of_frames(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int size;
    return PyArg_ParseTuple(arguments, "i", &size) ? PyLong_FromSize_t(frame_capacity(size)) : NULL;
}

static PyObject *vectors(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name = NULL;
    if (!PyArg_ParseTuple(arguments, "|s", &name))
        return NULL;
    if (name && !set_vector_width(name))
        return PyErr_Format(PyExc_ValueError, "this CPU does not have %s", name);
    return PyUnicode_FromString(vector_width());
}

static PyMethodDef functions[] = {
    {"create_memory", create_memory, METH_VARARGS, NULL},
    {"describe", describe, METH_VARARGS, NULL},
    {"frame_capacity", capacity_of_frames, METH_VARARGS, NULL},
    {"hold_sigterm", hold_sigterm, METH_VARARGS, NULL},
    {"release_sigterm", release_sigterm, METH_NOARGS, NULL},
    {"vectors", vectors, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    pthread_atfork(NULL, NULL, count_fork);
    if (module && prepare_describing() && (group_type = add_type(module, &group_spec)) &&
        (program_type = add_type(module, &program_spec)) && (task_type = add_type(module, &task_spec)) &&
        add_type(module, &link_spec) && PyModule_AddIntMacro(module, MEMBER_BYTES) == 0 &&
        PyModule_AddIntMacro(module, DATA_BYTES) == 0 &&
        PyModule_AddIntConstant(module, "LINK_BYTES", 2 * sizeof(Inbox)) == 0)
        return module;
    Py_XDECREF(module);
    return NULL;
}
