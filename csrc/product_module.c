// `product.c` and `blas.c` as a Python module. Only `ops/native.py` calls it, and has checked the plan's tensors.

#include "references.h"

#include "product.h"

// A plan is a tuple of these.
enum {
    SGEMM, PACKS, IS_TRANSPOSED, TYPE, BATCH, M, N, K, BATCH_STRIDE, ROW_STRIDE, SCALE, TEAM, COUNT_THREADS, ALLOCATE,
    FIELDS
};

static PyObject *data_ptr;

static int read_address(PyObject *tensor, void *address) {
    OWNED number = PyObject_CallMethodNoArgs(tensor, data_ptr);
    void *value = number ? PyLong_AsVoidPtr(number) : NULL;
    memcpy(address, &value, sizeof value);
    return !PyErr_Occurred();
}

static PyObject *multiply(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) != FIELDS)
        return PyErr_Format(PyExc_TypeError, "multiply takes a plan, x, weight and bias");
    PyObject **plan = PySequence_Fast_ITEMS(args[0]), *x = args[1], *weight = args[2], *bias = args[3];
    Call call = {
        .packs = plan[PACKS] == Py_True,
        .is_transposed = plan[IS_TRANSPOSED] == Py_True,
        .type = PyLong_AsLongLong(plan[TYPE]),
        .batch = PyLong_AsLongLong(plan[BATCH]),
        .m = PyLong_AsLongLong(plan[M]),
        .n = PyLong_AsLongLong(plan[N]),
        .k = PyLong_AsLongLong(plan[K]),
        .batch_stride = PyLong_AsLongLong(plan[BATCH_STRIDE]),
        .row_stride = PyLong_AsLongLong(plan[ROW_STRIDE]),
        .scale = PyFloat_AsDouble(plan[SCALE]),
        .team = PyLong_AsVoidPtr(plan[TEAM]),
    };
    const Sgemm sgemm = (Sgemm)PyLong_AsVoidPtr(plan[SGEMM]);
    OWNED threads = PyErr_Occurred() ? NULL : PyObject_CallNoArgs(plan[COUNT_THREADS]);
    if (!threads || (call.threads = PyLong_AsLongLong(threads)) == -1) return NULL;
    OWNED y = PyObject_CallNoArgs(plan[ALLOCATE]);
    if (!y || !read_address(y, &call.y) || !read_address(x, &call.x) || !read_address(weight, &call.weight))
        return NULL;
    if (bias != Py_None && !read_address(bias, &call.bias)) return NULL;

    int outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = sgemm ? disttune_blas_product(&call, sgemm) : disttune_product(&call);
    Py_END_ALLOW_THREADS
    if (outcome == NO_MEMORY)
        return PyErr_Format(PyExc_MemoryError, "the native tactic has no memory for a copy of x");
    if (outcome == NO_OPERAND)
        return PyErr_Format(PyExc_RuntimeError, "the native tactic got a tensor that is empty, or has no memory");
    return Py_NewRef(y);
}

static PyObject *evict(PyObject *module, PyObject *args) {
    unsigned long long start;
    long long bytes;
    if (!PyArg_ParseTuple(args, "KL", &start, &bytes)) return NULL;
    int is_evicted;
    Py_BEGIN_ALLOW_THREADS
    is_evicted = disttune_evict((char *)(uintptr_t)start, bytes);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(is_evicted);
}

static PyMethodDef functions[] = {
    {"multiply", (PyCFunction)(void (*)(void))multiply, METH_FASTCALL},
    {"evict", evict, METH_VARARGS},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "product", .m_methods = functions};

PyMODINIT_FUNC PyInit_product(void) {
    data_ptr = PyUnicode_InternFromString("data_ptr");
    return data_ptr ? PyModuleDef_Init(&definition) : NULL;
}
