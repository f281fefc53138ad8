"""The worker's main loop. It holds one subject, and calls functions on it."""

import contextlib
import gc
import importlib
import logging
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch

from disttune.isolation import backend_flags
from disttune.isolation.protocol import Says
from disttune.isolation.transfer import Packed, unpack
from disttune.isolation.watch import start_watching
from disttune.log import describe_error, logger
from disttune.timing.base import DeviceLostError
from disttune.triton_internals import allocator

_IDLE_S = 30.0  # with no subject; a worker holds a CUDA context, which serving has better uses for


class Host:
    def __init__(self) -> None:
        self.subject: Any = None
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.subject_storages: dict[int, torch.UntypedStorage] = {}
        self.modes = contextlib.ExitStack()
        self.inherited: set[str] = set()  # the variables that came from the parent


def follow_parent(host: Host, environment: dict[str, str], path: list[str]) -> None:
    for name in host.inherited - environment.keys():
        os.environ.pop(name, None)
    os.environ.update(environment)
    host.inherited = set(environment)
    os.chdir(f"/proc/{os.getppid()}/cwd")
    sys.path[:] = path
    importlib.invalidate_caches()


def install(host: Host, torch_state: dict[str, Any], build: Callable[..., Any], *arguments: Any) -> None:
    host.subject_storages, host.storages = host.storages, {}
    torch.set_num_threads(torch_state["threads"])
    torch.set_default_dtype(torch_state["dtype"])
    backend_flags.apply(torch_state["backends"])
    if torch_state["device"] is not None:
        torch.cuda.set_device(torch_state["device"])
    host.modes.enter_context(torch.inference_mode(torch_state["inference"]))
    for device_type, dtype in torch_state["autocast"].items():
        host.modes.enter_context(torch.autocast(device_type, dtype))
    host.modes.enter_context(torch.set_grad_enabled(torch_state["grad"]))
    if torch_state["has_allocator"]:
        host.modes.enter_context(allocator.using(_allocate_scratch))
    host.subject = build(*arguments)


def _allocate_scratch(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    """In place of the caller's allocator, which may not pickle: Inductor leaves one that holds its kernels."""
    return torch.empty(size, dtype=torch.int8, device="cuda" if torch.cuda.is_initialized() else "cpu")


def read_torch_state() -> dict[str, Any]:
    """In the parent: the settings that change which kernels run."""
    return {
        "threads": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "backends": backend_flags.read(),
        "device": torch.cuda.current_device() if torch.cuda.is_initialized() else None,
        "autocast": {
            kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
        },
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "has_allocator": allocator.current() is not None,
    }


def call(host: Host, method: Callable[..., Any], *arguments: Any) -> Any:
    return method(host.subject, *arguments)


def uninstall(host: Host) -> None:
    subject, host.subject, host.storages, host.subject_storages = host.subject, None, {}, {}
    with host.modes:
        subject.close()
    del subject
    if torch.cuda.is_initialized():
        gc.collect()  # the parent can't reuse a tensor's memory while a cycle here holds it
        torch.cuda.empty_cache()


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection, lock, host = Connection(descriptor), threading.Lock(), Host()

    def tell(kind: Says, content: Any) -> None:
        data = cloudpickle.dumps((kind, content))
        with lock:
            connection.send_bytes(data)

    logger.addHandler(_Forwarder(tell))
    logger.propagate = False
    start_watching(tell)
    gc.freeze()  # keeps the collection after each subject short
    with contextlib.suppress(EOFError, OSError):
        while connection.poll(None if host.subject is not None else _IDLE_S):
            kind, content = _answer(host, connection.recv())
            try:
                tell(kind, content)
            except Exception:  # an exception that can't be pickled
                tell(Says.RAISED, RuntimeError(describe_error(content)))
            del content
    os._exit(0)


def _answer(host: Host, packed: Packed) -> tuple[Says, Any]:
    try:
        function, *arguments = unpack(packed, host.storages, host.subject_storages)
    except Exception as error:
        return Says.UNREADABLE, describe_error(error, 200)
    try:
        return Says.RESULT, function(host, *arguments)
    except DeviceLostError as error:
        while isinstance(error.__cause__, DeviceLostError):  # the outer ones advise isolation
            error = error.__cause__
        return Says.RUINED, str(error)
    except Exception as error:
        return Says.RAISED, error


class _Forwarder(logging.Handler):
    def __init__(self, tell: Callable[[Says, Any], None]) -> None:
        super().__init__(logging.WARNING)
        self._tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        self._tell(Says.WARNING, record.getMessage())
