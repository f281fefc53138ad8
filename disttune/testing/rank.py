"""A pool's rank: it runs each task that the test sends, and replies."""

import contextlib
import faulthandler
import importlib.util
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, NamedTuple

from disttune.collector import lasting_imports
from disttune.log import describe_error

SOCKET = "socket"
STACK_SIGNAL = signal.SIGUSR2  # MPI libraries use the first


class Task(NamedTuple):
    call: bytes  # unpickled last, as it may need the rest
    resets: int
    variables: dict[str, str | None]
    module: tuple[str, str] | None  # the test's: its name and file
    directory: str
    path: list[str]


class Reply(NamedTuple):
    result: bytes = b""
    error: str = ""
    traceback: str = ""
    is_secondary: bool = False  # it may only follow from another rank's failure
    skip: str | None = None  # the reason


def output_file(folder: Path, rank: int | None) -> Path:
    return folder / f"{rank}.txt"


def main(folder: str, backend: str, size: int) -> None:
    if backend == "mpi":
        from disttune.comm.mpi_pool import run_on_workers

        run_on_workers(size, _serve, Path(folder), backend)
    else:
        _serve(int(os.environ["RANK"]), Path(folder), backend)


def _serve(rank: int, folder: Path, backend: str) -> None:
    with lasting_imports():
        from disttune.tuner.fronts import start_over

    if os.getpgrp() != os.getpid():
        os.setpgrp()
    with open(output_file(folder, rank), "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL)
    connection, resets = Client(str(folder / SOCKET)), None
    os.register_at_fork(after_in_child=connection.close)  # or the test wouldn't see this process die
    connection.send((rank, os.getpid()))
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    # By this name, a tuning doesn't take it for one of the program's threads.
    threading.Thread(target=_receive, args=(connection, tasks), name="disttune-tasks", daemon=True).start()
    while data := tasks.get():
        task: Task = pickle.loads(data)
        try:
            _take_surroundings(task)
            if task.resets != resets:
                resets = task.resets
                start_over()
                if backend == "gloo":
                    _new_group(rank, folder / f"{resets}.store")
            reply = Reply(_result_of(task))
        except BaseException as error:
            reply = _failure(error)
        connection.send(reply)


def _receive(connection: Connection, tasks: "queue.SimpleQueue[bytes]") -> None:
    """On a thread, so that a rank ends with a test process that was killed, even if it hangs."""
    with contextlib.suppress(EOFError, OSError):
        while data := connection.recv_bytes():
            tasks.put(data)
        return tasks.put(b"")
    os.killpg(0, signal.SIGKILL)


def _take_surroundings(task: Task) -> None:
    os.chdir(task.directory)
    sys.path[:] = task.path
    for name, text in task.variables.items():
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text


def _new_group(rank: int, store: Path) -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store=dist.FileStore(str(store), size), rank=rank, world_size=size)


def _result_of(task: Task) -> bytes:
    import cloudpickle

    function, args, kwargs = _call_of(task)
    result: bytes = cloudpickle.dumps(function(*args, **kwargs))
    return result


def _call_of(task: Task) -> Any:
    try:
        return pickle.loads(task.call)
    except ModuleNotFoundError:  # as under pytest's --import-mode=importlib
        spec = task.module and importlib.util.spec_from_file_location(*task.module)
        if not spec or not spec.loader or spec.name in sys.modules:
            raise
    parts = spec.name.split(".")
    for package in (".".join(parts[:count]) for count in range(1, len(parts))):
        sys.modules.setdefault(package, type(sys)(package))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return pickle.loads(task.call)


def _failure(error: BaseException) -> Reply:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    kind = type(error).__name__
    skip = str(error) if kind in ("Skipped", "SkipTest") else None
    return Reply(b"", f"raised {describe_error(error, 160)}", text, kind == "DistributedError", skip)
