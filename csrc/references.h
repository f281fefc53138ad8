// Python's API, with references that are released when they go out of scope.

#include <Python.h>

static inline void release(PyObject **reference) { Py_XDECREF(*reference); }

#define OWNED __attribute__((cleanup(release))) PyObject *
