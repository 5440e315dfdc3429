// What the files that face Python share. The others know nothing of it. `_native.pyi` describes the interface.
#pragma once

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdbool.h>

// Shared memory. It stays mapped for as long as a call uses it, since that may have released the GIL.
typedef struct {
    char *memory;
    size_t size;
    unsigned forks; // how many lie between the first process and the one that has mapped it
    int users;
    bool is_closed;
} Mapping;

// Those that return a bool have set a Python exception if it is false.
bool open_mapping(Mapping *mapping, int descriptor, size_t size);
bool enter_mapping(Mapping *mapping);
void leave_mapping(Mapping *mapping);
void close_mapping(Mapping *mapping);
bool is_inherited(const Mapping *mapping); // a forked child has neither the memory nor the threads

// Give a call that has ended its sequence number, and its entry in the flight recorder.
bool record_call(PyObject *ledger, PyObject *site, double began, double met);

// Of a `bytes` or a `bytearray`.
bool read_bytes(PyObject *object, char **bytes, size_t *length);

PyObject *new_object(PyTypeObject *type);
void free_object(PyObject *object);

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

extern PyType_Spec group_spec, program_spec, task_spec, link_spec;
extern PyTypeObject *group_type, *program_type, *task_type;

bool prepare_describing(void);
PyObject *describe(PyObject *module, PyObject *arguments);

PyObject *hold_sigterm(PyObject *module, PyObject *arguments);
PyObject *release_sigterm(PyObject *module, PyObject *nothing);
