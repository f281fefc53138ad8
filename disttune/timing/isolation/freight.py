"""Sending objects to the worker. Tensors are shared: through CUDA IPC, or through a copy in shared memory."""

import contextlib
import inspect
import io
import itertools
import marshal
import mmap
import os
import pickle
import re
import sys
import types
from typing import Any, NamedTuple

import cloudpickle
import torch

from disttune.log import describe_error
from disttune.timing.isolation.errors import CannotIsolateError

_serials = itertools.count()
_JIT_OPTIONS = (
    "version",
    "do_not_specialize",
    "do_not_specialize_on_alignment",
    "debug",
    "noinline",
    "launch_metadata",
)


class Packed(NamedTuple):
    data: bytes
    handles: dict[int, tuple[Any, ...]]  # by serial, for every storage in `data`


class Freight:
    """The storages of the latest object sent. One that is sent again is shared only once."""

    def __init__(self) -> None:
        self._shared: dict[int, _SharedStorage] = {}

    def pack(self, value: Any) -> Packed:
        file = io.BytesIO()
        pickler = _Pickler(file, self._shared)
        try:
            pickler.dump(value)
        except Exception as error:
            raise CannotIsolateError(f"it can't be sent to a worker ({describe_error(error, 200)})") from error
        finally:
            self._shared = pickler.shared
        return Packed(file.getvalue(), {shared.serial: shared.handle for shared in self._shared.values()})

    def copy_back(self) -> None:
        """Show the worker's writes in the CPU tensors, as they show in CUDA ones."""
        for shared in self._shared.values():
            shared.copy_back()

    def release(self, *, worker_died: bool) -> None:
        shared, self._shared = self._shared, {}
        for storage in shared.values():
            if worker_died:
                storage.release_for_worker()


def unpack(packed: Packed, storages: dict[int, torch.UntypedStorage]) -> Any:
    """In the worker. `storages` holds what is open, and is brought up to date."""
    for serial in storages.keys() - packed.handles.keys():
        del storages[serial]
    for serial in packed.handles.keys() - storages.keys():
        storages[serial] = _open_storage(*packed.handles[serial])
    return _Unpickler(packed.data, storages).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, storages: dict[int, torch.UntypedStorage]) -> None:
        super().__init__(io.BytesIO(data))
        self._storages = storages

    def persistent_load(self, serial: int) -> torch.UntypedStorage:
        return self._storages[serial]


class _SharedStorage:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.serial = next(_serials)
        self._storage = storage
        self._copy: torch.Tensor | None = None
        self.handle: tuple[Any, ...]
        if storage.device.type not in ("cpu", "cuda"):
            raise TypeError(f"tensors on {storage.device.type} can't be shared")
        if not storage.nbytes():
            self.handle = "empty", storage.device
        elif storage.device.type == "cuda":
            self.handle = "cuda", *storage._share_cuda_()
        else:
            # `share_memory_` would move the caller's data, and cut it off from any NumPy view. This file has no
            # name, so a kill leaves nothing behind.
            self._file = io.FileIO(os.memfd_create("disttune"), "r+")
            self._file.truncate(storage.nbytes())
            self._copy = torch.frombuffer(mmap.mmap(self._file.fileno(), 0), dtype=torch.uint8)
            self.handle = "cpu", f"/proc/{os.getpid()}/fd/{self._file.fileno()}"

    def refresh(self) -> None:
        if self._copy is not None:
            self._copy.untyped_storage().copy_(self._storage)
        elif self._storage.device.type == "cuda":
            torch.cuda.synchronize(self._storage.device)

    def copy_back(self) -> None:
        # Compared first, because memory that nobody writes may be mapped read-only.
        if self._copy is not None and not torch.equal(self._copy, self._copy.new_empty(0).set_(self._storage)):
            self._storage.copy_(self._copy.untyped_storage())

    def release_for_worker(self) -> None:
        """Torch keeps a shared block for as long as its count of readers says so, and a dead one never signs off."""
        if self.handle[0] == "cuda":
            with contextlib.suppress(RuntimeError):
                torch.UntypedStorage._release_ipc_counter_cuda(*self.handle[5:7])

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


def _open_storage(kind: str, *handle: Any) -> torch.UntypedStorage:
    if kind == "empty":
        return torch.UntypedStorage(0, device=handle[0])
    if kind == "cuda":
        torch.cuda.init()
        return torch.UntypedStorage._new_shared_cuda(*handle)
    with open(handle[0], "r+b") as file:
        # Populated now, or the page faults would land in the first samples.
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, earlier: dict[int, _SharedStorage]) -> None:
        super().__init__(file)
        self._earlier = earlier
        self.shared: dict[int, _SharedStorage] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.UntypedStorage):
            return None
        if value._cdata not in self.shared:
            self.shared[value._cdata] = self._earlier.get(value._cdata) or _SharedStorage(value)
            self.shared[value._cdata].refresh()
        return self.shared[value._cdata].serial

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _reduce_tensor(value)
        if isinstance(value, types.CodeType):  # cloudpickle drops the file's name, from which Triton reads the source
            return marshal.loads, (marshal.dumps(value),)
        if type(value).__module__.startswith("triton.") and type(value).__name__ in (
            "JITFunction",
            "InterpretedFunction",
        ):
            return _reduce_triton_kernel(value)
        return super().reducer_override(value)


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    is_plain = type(tensor) is torch.Tensor or isinstance(tensor, torch.nn.Parameter)
    if not is_plain or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"only dense tensors can be shared, not this {type(tensor).__name__}")
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError("a lazily conjugated or negated tensor can't be shared")
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return (
        _rebuild_tensor,
        (tensor.untyped_storage(), tensor.dtype, view),
        vars(tensor) or None,
        None,
        None,
        _set_attributes,
    )


def _rebuild_tensor(storage: torch.UntypedStorage, dtype: torch.dtype, view: tuple[Any, ...]) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _reduce_triton_kernel(kernel: Any) -> tuple[Any, ...]:
    """A kernel holds locks and compiled code, so the worker imports it, or else decorates its function again."""
    function = kernel.fn
    module = sys.modules.get(function.__module__)
    if function.__module__ != "__main__" and module and getattr(module, function.__qualname__, None) is kernel:
        return getattr, (module, function.__qualname__)
    # Triton also looks up names that only the annotations use, as in `BLOCK: tl.constexpr`.
    words, scope = set(re.findall(r"\w+", inspect.getsource(function))), function.__globals__
    modules = {name: scope[name] for name in words if isinstance(scope.get(name), types.ModuleType)}
    return _rebuild_triton_kernel, (function, modules, {name: getattr(kernel, name, None) for name in _JIT_OPTIONS})


def _rebuild_triton_kernel(function: Any, modules: dict[str, Any], options: dict[str, Any]) -> Any:
    import triton

    function.__globals__.update(modules)
    return triton.jit(function, **options)
