// `describe`: a call's arguments as a key, which is equal for two calls only if the same steps serve both.
#include "module.h"

// Beyond these, reading the arguments would only delay a call that is unlikely to be repeated.
enum { MOST_DEPTH = 8, MOST_OTHER_BYTES = 16 << 10 };

#define EACH_NAME(X)                                                                                                   \
    X(data_ptr)                                                                                                        \
    X(dtype)                                                                                                           \
    X(is_complex)                                                                                                      \
    X(is_conj) X(is_contiguous) X(is_cpu) X(is_neg) X(itemsize) X(requires_grad) X(shape) X(storage_offset)
#define DECLARE(name) static PyObject *name;
#define INTERN(name) &&(name = PyUnicode_InternFromString(#name))
EACH_NAME(DECLARE)

typedef struct {
    uintptr_t start, end;
    Py_ssize_t index;
} Extent;

typedef struct {
    char *bytes;
    size_t length, capacity;
} Buffer;

typedef struct {
    PyObject *types, *tensors, *addresses;
    Buffer key, extents;
    size_t other_bytes;
    bool is_in_value; // the first argument
} Description;

bool prepare_describing(void) { return true EACH_NAME(INTERN); }

// From here on, false means that the arguments cannot be described. An exception may be set too.
static bool append(Buffer *buffer, const void *bytes, size_t length) {
    if (buffer->length + length > buffer->capacity) {
        char *larger = PyMem_Realloc(buffer->bytes, buffer->capacity = 2 * (buffer->length + length) + 256);
        if (!larger)
            return false;
        buffer->bytes = larger;
    }
    memcpy(buffer->bytes + buffer->length, bytes, length);
    buffer->length += length;
    return true;
}

static bool add_number(Description *described, long long number) {
    return append(&described->key, &number, sizeof number);
}

static bool add_tagged(Description *described, char tag, long long number) {
    return append(&described->key, &tag, 1) && add_number(described, number);
}

// These two take over the reference, which may be NULL.
static bool is(PyObject *answer, PyObject *expected) {
    Py_XDECREF(answer);
    return answer == expected;
}

static Py_ssize_t as_size(PyObject *answer) {
    Py_ssize_t size = answer ? PyLong_AsSsize_t(answer) : -1;
    Py_XDECREF(answer);
    return size;
}

static PyObject *get(PyObject *object, PyObject *name) { return PyObject_GetAttr(object, name); }
static PyObject *call(PyObject *object, PyObject *name) { return PyObject_CallMethodObjArgs(object, name, NULL); }

typedef struct {
    PyObject *object; // torch keeps each for ever, so its address names it
    Py_ssize_t size;
    bool is_real;
} Dtype;

static Dtype dtype_of(PyObject *tensor) {
    static Dtype latest;
    PyObject *object = get(tensor, dtype);
    Py_XDECREF(object);
    if (object && object != latest.object) {
        Py_ssize_t size = as_size(get(object, itemsize));
        latest = size > 0 ? (Dtype){object, size, is(get(object, is_complex), Py_False)} : (Dtype){0};
    }
    return object ? latest : (Dtype){0};
}

// Returns the number of elements, or 0.
static Py_ssize_t add_shape(Description *described, PyObject *tensor) {
    PyObject *size = get(tensor, shape);
    Py_ssize_t dimensions = size ? PyTuple_Size(size) : -1;
    Py_ssize_t count = dimensions >= 0 && add_number(described, dimensions);
    for (Py_ssize_t i = 0; count && i < dimensions; i++) {
        Py_ssize_t length = PyLong_AsSsize_t(PyTuple_GetItem(size, i));
        count = length > 0 && add_number(described, length) ? count * length : 0;
    }
    Py_XDECREF(size);
    return count;
}

// Only ordinary calls are used, which work on every version of torch.
static bool add_tensor(Description *described, PyObject *tensor) {
    if (!is(get(tensor, is_cpu), Py_True) || !is(call(tensor, is_contiguous), Py_True) ||
        !is(call(tensor, is_neg), Py_False))
        return false;
    Dtype type = dtype_of(tensor);
    if (!type.object || !(type.is_real || is(call(tensor, is_conj), Py_False)) ||
        !add_tagged(described, 'T', (intptr_t)type.object))
        return false;
    Py_ssize_t count = add_shape(described, tensor);
    PyObject *address = count ? call(tensor, data_ptr) : NULL;
    bool is_listed = address && PyList_Append(described->addresses, address) == 0;
    Py_ssize_t start = as_size(address);
    // A view of freed storage has its offset as its address. Most real addresses are beyond any offset.
    Py_ssize_t offset = is_listed && start >> 44 == 0 ? as_size(call(tensor, storage_offset)) : 0;
    if (!is_listed || offset < 0 || start <= offset * type.size)
        return false;
    Extent extent = {(uintptr_t)start, (uintptr_t)(start + count * type.size), PyList_Size(described->tensors)};
    PyObject *is_tracked = get(tensor, requires_grad);
    return is_tracked && add_number(described, is(is_tracked, Py_True)) &&
           append(&described->extents, &extent, sizeof extent) && PyList_Append(described->tensors, tensor) == 0;
}

static bool add_value(Description *described, PyObject *value, int depth);

static bool add_items(Description *described, PyObject *container, int depth) {
    bool is_dict = PyDict_CheckExact(container);
    PyObject *items = is_dict ? PyDict_Items(container) : PySequence_Tuple(container); // which nothing else can change
    Py_ssize_t count = items ? PySequence_Size(items) : -1;
    bool is_added = count >= 0 && add_tagged(described,
                                             is_dict                        ? '{'
                                             : PyList_CheckExact(container) ? '['
                                                                            : '(',
                                             count);
    for (Py_ssize_t i = 0; is_added && i < count; i++)
        is_added = add_value(described, is_dict ? PyList_GetItem(items, i) : PyTuple_GetItem(items, i), depth);
    Py_XDECREF(items);
    return is_added;
}

static bool add_value(Description *described, PyObject *value, int depth) {
    PyObject *type = (PyObject *)Py_TYPE(value);
    if (type == PyTuple_GetItem(described->types, 0) || type == PyTuple_GetItem(described->types, 1))
        return described->is_in_value && add_tensor(described, value);
    if (PyTuple_CheckExact(value) || PyList_CheckExact(value) || PyDict_CheckExact(value))
        return depth < MOST_DEPTH && PyObject_Size(value) <= MOST_OTHER_BYTES && add_items(described, value, depth + 1);
    Py_ssize_t length = PyUnicode_CheckExact(value) ? PyUnicode_GetLength(value) : 0;
    if ((described->other_bytes += (size_t)length + sizeof(long long)) > MOST_OTHER_BYTES)
        return false;
    if (value == Py_None || PyBool_Check(value))
        return add_tagged(described, 'c', (intptr_t)value);
    if (PyLong_CheckExact(value)) {
        int overflow;
        return add_tagged(described, 'i', PyLong_AsLongLongAndOverflow(value, &overflow)) && !overflow;
    }
    if (PyFloat_CheckExact(value)) {
        double number = PyFloat_AsDouble(value);
        return append(&described->key, "f", 1) && append(&described->key, &number, sizeof number);
    }
    const char *text = PyUnicode_CheckExact(value) ? PyUnicode_AsUTF8AndSize(value, &length) : NULL;
    return text && add_tagged(described, 's', length) && append(&described->key, text, (size_t)length);
}

static int by_start(const void *left, const void *right) {
    const Extent *a = left, *b = right;
    return a->start != b->start ? (a->start > b->start) - (a->start < b->start) : a->index > b->index ? 1 : -1;
}

// For each tensor that starts inside another: which, where, and whether the two are one object.
static bool add_overlaps(Description *described) {
    Extent *extents = (Extent *)described->extents.bytes, *furthest = extents;
    size_t count = described->extents.length / sizeof(Extent);
    if (count > 1)
        qsort(extents, count, sizeof(Extent), by_start);
    for (size_t i = 1; i < count; i++) {
        Extent *each = &extents[i];
        if (each->start < furthest->end) {
            PyObject *tensor = PyList_GetItem(described->tensors, each->index);
            Py_ssize_t same = 0;
            while (PyList_GetItem(described->tensors, same) != tensor)
                same++;
            if (!add_tagged(described, '@', each->index) || !add_number(described, furthest->index) ||
                !add_number(described, (long long)(each->start - furthest->start)) || !add_number(described, same))
                return false;
        }
        furthest = each->end > furthest->end ? each : furthest;
    }
    return true;
}

PyObject *describe(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Description described = {0};
    PyObject *given, *result = NULL;
    if (!PyArg_UnpackTuple(arguments, "describe", 2, 2, &given, &described.types))
        return NULL;
    Py_ssize_t count = PyTuple_Size(given);
    bool is_added = count > 0 && (described.tensors = PyList_New(0)) && (described.addresses = PyList_New(0));
    for (Py_ssize_t i = 0; is_added && i < count; i++) {
        described.is_in_value = i == 0;
        is_added = add_value(&described, PyTuple_GetItem(given, i), 0);
    }
    if (is_added && add_overlaps(&described)) {
        PyObject *key = PyBytes_FromStringAndSize(described.key.bytes, (Py_ssize_t)described.key.length);
        result = key ? PyTuple_Pack(3, key, described.tensors, described.addresses) : NULL;
        Py_XDECREF(key);
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_RuntimeError) ||
               PyErr_ExceptionMatches(PyExc_UnicodeError)) {
        PyErr_Clear(); // torch has refused, as for a sparse tensor's address
        result = Py_NewRef(Py_None);
    }
    Py_XDECREF(described.tensors);
    Py_XDECREF(described.addresses);
    PyMem_Free(described.key.bytes);
    PyMem_Free(described.extents.bytes);
    return result;
}
