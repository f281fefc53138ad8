// Recognises a call that is like an earlier hit, and runs it. Each op loads its own copy, and decides what is kept.
// A product empties the CPU's caches, so each function that this called would cost up to a microsecond. It calls few.

#include "references.h"

#include <structmember.h>

#include <c10/core/GradMode.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <unordered_map>

namespace {

constexpr size_t MAX_WORDS = 44;  // enough for `bmm_fp8`, and for `linear` with an x of 15 dimensions
constexpr size_t MAX_HITS = 4096;

// Dispatch keys tell layouts and negated views apart, and on the thread autocast, modes, `torch.func` and tracing.
struct Signature {
    uint64_t hash = 0, length = 0, words[MAX_WORDS];

    void add(uint64_t word) {
        words[length++] = word;
        hash = (hash ^ word) * 0x9e3779b97f4a7c15;
        hash ^= hash >> 32;
    }

    bool operator==(const Signature &other) const {
        uint64_t difference = length ^ other.length;
        for (size_t i = 0; !difference && i < length; i++) difference = words[i] ^ other.words[i];
        return !difference;
    }
};

struct Hash {
    size_t operator()(const Signature &signature) const noexcept { return signature.hash; }
};

struct Hit {
    PyObject *run, *veto, *stats;
};

using Hits = std::unordered_map<Signature, Hit, Hash>;

union Kept {
    Hits hits;
    Kept() : hits() {}
    ~Kept() {}  // a thread may still be serving while the process exits
} kept;

PyObject *long_way, *tensor_type, *parameter_type, *dtype_type;
Py_ssize_t count_offset;

// Torch's header for this takes several times as long to compile as all the rest, so `start` checks it instead.
const c10::TensorImpl *impl_of(PyObject *tensor) { return *reinterpret_cast<c10::TensorImpl **>(tensor + 1); }

bool add_tensor(Signature &signature, PyObject *value) {
    const c10::TensorImpl *tensor = impl_of(value);
    const c10::DispatchKeySet keys = tensor->key_set();
    if (!keys.has(c10::DispatchKey::Dense) || tensor->is_nested() || tensor->has_symbolic_sizes_strides()) return false;
    if (!tensor->storage_initialized()) return false;  // offloading frees it in place
    const c10::IntArrayRef sizes = tensor->sizes(), strides = tensor->strides();
    if (signature.length + 2 + 2 * sizes.size() > MAX_WORDS) return false;
    const bool needs_grad = c10::GradMode::is_enabled() && tensor->requires_grad();
    const uint64_t dtype = uint8_t(tensor->dtype().toScalarType()), index = uint16_t(tensor->device().index());
    signature.add(sizes.size() << 32 | index << 16 | dtype << 8 | needs_grad << 1 | 1);
    signature.add(keys.raw_repr());
    for (size_t i = 0; i < sizes.size(); i++) signature.add(sizes[i]), signature.add(strides[i]);
    return true;
}

// A tensor's first word is odd, and the word of anything else is even. A float counts by its type alone.
// A weak reference counts by its address, so whoever keeps a hit must never let it go.
bool add_operand(Signature &signature, PyObject *value) {
    PyObject *type = reinterpret_cast<PyObject *>(Py_TYPE(value));
    if (type == tensor_type || type == parameter_type) return add_tensor(signature, value);
    if (signature.length == MAX_WORDS) return false;
    const bool is_unique = value == Py_None || type == dtype_type || PyWeakref_CheckRefExact(value);
    if (is_unique) signature.add(reinterpret_cast<uintptr_t>(value));
    else if (PyFloat_CheckExact(value)) signature.add(reinterpret_cast<uintptr_t>(type));
    else if (PyUnicode_CheckExact(value)) signature.add(uint64_t(PyObject_Hash(value)) << 1);
    else return false;
    return true;
}

// False for a call that has no signature. The long way then reports what is wrong with it, if anything.
bool sign(Signature &signature, PyObject *const *operands, Py_ssize_t count) try {
    const auto thread = c10::impl::tls_local_dispatch_key_set();
    signature.add(thread.included_.raw_repr());
    signature.add(thread.excluded_.raw_repr());
    for (Py_ssize_t i = 0; i < count; i++)
        if (!add_operand(signature, operands[i])) return false;
    return true;
} catch (const std::exception &) {
    return false;
}

bool count_hit(PyObject *stats) {
    PyObject *&count = *reinterpret_cast<PyObject **>(reinterpret_cast<char *>(stats) + count_offset);
    const long long before = PyLong_AsLongLong(count);
    PyObject *after = before == -1 && PyErr_Occurred() ? nullptr : PyLong_FromLongLong(before + 1);
    if (after) Py_SETREF(count, after);
    return after;
}

PyObject *serve(PyObject *, PyObject *const *operands, Py_ssize_t count) {
    Signature signature;
    const auto found = sign(signature, operands, count) ? kept.hits.find(signature) : kept.hits.end();
    if (found == kept.hits.end()) return PyObject_Vectorcall(long_way, operands, count, nullptr);
    // Owned, because any Python code may drop the hit.
    OWNED run = Py_NewRef(found->second.run);
    OWNED veto = Py_NewRef(found->second.veto);
    OWNED stats = Py_NewRef(found->second.stats);
    if (veto != Py_None) {
        OWNED objects = PyObject_CallNoArgs(veto);
        if (objects != Py_False) return objects ? PyObject_Vectorcall(long_way, operands, count, nullptr) : nullptr;
    }
    return count_hit(stats) ? PyObject_Vectorcall(run, operands, count, nullptr) : nullptr;
}

PyObject *forget(PyObject *, PyObject *) {
    Hits dropped;
    dropped.swap(kept.hits);
    for (const auto &[signature, hit] : dropped)
        for (PyObject *part : {hit.run, hit.veto, hit.stats}) Py_DECREF(part);
    Py_RETURN_NONE;
}

PyObject *keep(PyObject *, PyObject *args) {
    PyObject *operands;
    Hit hit;
    if (!PyArg_ParseTuple(args, "O!OOO", &PyTuple_Type, &operands, &hit.run, &hit.veto, &hit.stats)) return nullptr;
    Signature signature{};
    if (!sign(signature, PySequence_Fast_ITEMS(operands), PyTuple_GET_SIZE(operands))) Py_RETURN_NONE;
    if (kept.hits.size() >= MAX_HITS) Py_DECREF(forget(nullptr, nullptr));
    try {
        if (kept.hits.emplace(signature, hit).second)
            for (PyObject *part : {hit.run, hit.veto, hit.stats}) Py_INCREF(part);
    } catch (const std::bad_alloc &) {
        return PyErr_NoMemory();
    }
    Py_RETURN_NONE;
}

PyObject *start(PyObject *, PyObject *args) {
    PyObject *function, *slot, *tensor, *parameter, *dtype, *sample;
    unsigned long long address;
    PyTypeObject *member = &PyMemberDescr_Type;
    if (!PyArg_ParseTuple(args, "OO!OOOOK", &function, member, &slot, &tensor, &parameter, &dtype, &sample, &address))
        return nullptr;
    if (reinterpret_cast<uintptr_t>(impl_of(sample)) != address)
        return PyErr_Format(PyExc_ImportError, "this version of torch lays its tensors out in an unknown way");
    count_offset = reinterpret_cast<PyMemberDescrObject *>(slot)->d_member->offset;
    Py_XSETREF(long_way, Py_NewRef(function));
    tensor_type = Py_NewRef(tensor), parameter_type = Py_NewRef(parameter), dtype_type = Py_NewRef(dtype);
    Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"start", start, METH_VARARGS},
    {"keep", keep, METH_VARARGS},
    {"serve", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(serve)), METH_FASTCALL},
    {"forget", forget, METH_NOARGS},
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "shortcut", nullptr, 0, functions};

}  // namespace

PyMODINIT_FUNC PyInit_shortcut() { return PyModuleDef_Init(&definition); }
