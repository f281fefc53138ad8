"""Runs jobs of two ranks, each in a fork, on a stand-in for a host with eight GPUs.

As with CUDA, the driver reads `CUDA_VISIBLE_DEVICES` once, and each thread has its own current device, at first 0.
It replaces only torch's native calls and NVIDIA's libraries, so torch's Python code runs as it is.
"""

import ctypes
import importlib
import itertools
import json
import os
import runpy
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.launch import jobs

driver, contexts, _thread = {}, set(), threading.local()


def run_jobs(folder, described):
    """For each pair of arguments and variables, both ranks' status and output."""
    (folder / "jobs.json").write_text(json.dumps(described))
    starter = f"import {__name__} as module; module.main()"
    return json.loads(jobs.run([sys.executable, "-c", starter], folder))


def gpu(index=None):
    """The GPU that "cuda" or "cuda:index" is."""
    torch.cuda.init()
    index = torch.cuda.current_device() if index is None else index
    if index >= len(_visible()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return int(_visible()[index])


def gpu_of_a_thread():
    with ThreadPoolExecutor() as pool:
        return pool.submit(gpu).result()


def gpu_of_a_child(source="", **options):
    """That of "cuda:0" in a new Python process, which has the stand-in before the command's hooks, as it would CUDA."""
    source = f"from {__name__} import *\n{source}\nprint(gpu(0))"
    return subprocess.check_output([sys.executable, "-c", source], text=True, **options).strip()


def start_natively():
    """As CuPy does, or an MPI library with CUDA support."""
    _visible()


def run_op(index=None):
    import disttune  # not before a child has the stand-in
    from tests.cli.job.ops import CONFIG, Sleeper

    device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    disttune.AutoTuner.get().choose_one("op", [Sleeper()], CONFIG, [disttune.FakeTensor(torch.float32, device, [2])])
    disttune.init().barrier()
    return gpu(index)


def show(*values):
    print("@", *values, flush=True)


def _listed():
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
    return list(itertools.takewhile(lambda name: name and int(name) < 8, names))


def _visible():
    return driver.setdefault("visible", _listed())


def _set_device(index):
    contexts.add(gpu(index))
    _thread.index = index


def _current_device():
    torch.cuda.init()
    return getattr(_thread, "index", 0)


def _properties(index):
    return types.SimpleNamespace(name="stand-in", uuid=f"GPU-{gpu(index)}")


def install():
    cuda, load = torch.cuda, ctypes.CDLL
    library = types.SimpleNamespace(cuDeviceGetCount=lambda _: 0 if driver else 3)
    ctypes.CDLL = lambda name, *args, **kwargs: library if name == "libcuda.so.1" else load(name, *args, **kwargs)
    torch._C._cuda_init = _visible
    torch._C._cuda_getDeviceCount = lambda: len(_visible())
    torch._C._cuda_setDevice, torch._C._cuda_getDevice = _set_device, _current_device
    torch._C._accelerator_setDeviceIndex = _set_device
    torch._C._cuda_hasPrimaryContext = lambda index: gpu(index) in contexts
    cuda._cudart, cuda._queued_calls[:] = object(), []
    cuda._raw_device_count_nvml = lambda: int(os.environ.get("NVML_COUNT", 8))
    cuda.is_current_stream_capturing = lambda: False
    cuda._get_device_properties = _properties


def _start_rank(rank, arguments, variables):
    if child := os.fork():
        return child
    del os.environ["CUDA_VISIBLE_DEVICES"]
    os.environ.update({"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"})
    os.environ.update({name: text.format(rank=rank) for name, text in variables.items()})
    with open(f"output{rank}", "w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    install()
    if "MPI_STARTS_CUDA" in variables:
        start_natively()
    status = 0
    try:
        if arguments[0] in ("tune", "run"):
            status = importlib.import_module("disttune.cli").main(arguments)
        else:
            runpy.run_path(arguments[0])
    except Exception as error:
        print(error)
        status = 1
    sys.stdout.flush()
    os._exit(status)


def main():
    for name in ("disttune.cli.job.run", "disttune.cli.job.tune", "tests.cli.job.ops"):
        importlib.import_module(name)
    Path("site").mkdir(exist_ok=True)
    start_up = f"import tests.quick_start.sitecustomize, {__name__} as module; module.install()"
    Path("site/sitecustomize.py").write_text(start_up)
    os.environ["PYTHONPATH"] = os.path.abspath("site") + os.pathsep + os.environ["PYTHONPATH"]
    outcomes = []
    for arguments, variables in json.loads(Path("jobs.json").read_text()):
        variables["MASTER_PORT"] = str(jobs.free_port())
        children = [_start_rank(rank, arguments, variables) for rank in (0, 1)]
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        outcomes.append([statuses, [Path(f"output{rank}").read_text() for rank in (0, 1)]])
    print(json.dumps(outcomes))
