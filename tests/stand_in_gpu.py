"""Lets Triton compile and launch for an H100 that isn't there. Only `libcuda` is replaced, so a launch does nothing.

Triton's compiler, ptxas, its driver and the modules that it builds with gcc are all real. Call `build` once, put its
result in the environment of a process that has no TRITON_INTERPRET, and call `activate` there. Tensors stay on the CPU.
A process that has loaded the real `libcuda` can't use this.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

VARIABLE = "TRITON_LIBCUDA_PATH"
_DO_NOTHING = (
    "cuCtxGetDevice cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDeviceGet cuDevicePrimaryCtxRetain_v2 "
    "cuDevicePrimaryCtxRetain cuFuncSetAttribute cuFuncSetCacheConfig cuGetErrorString cuLaunchKernelEx "
    "cuModuleUnload cuOccupancyMaxActiveClusters cuPointerGetAttributes cuStreamIsCapturing"
)
_SOURCE = """
#include <string.h>
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = 232448; return 0; }  /* shared memory */
int cuFuncGetAttribute(int *value, int which, void *function) { *value = which ? 0 : 1024; return 0; }  /* threads */
int cuModuleLoadData(void **module, const char *image) { *module = (void *)1; return memcmp(image, "\\177ELF", 4); }
int cuModuleGetFunction(void **function, void *module, const char *name) { *function = (void *)1; return 0; }
int cuPointerGetAttribute(void **value, int which, void *pointer) { *value = pointer; return 0; }
""" + "".join(f"int {name}() {{ return 0; }}\n" for name in _DO_NOTHING.split())


def build(folder):
    """Returns the environment variables that `activate` needs."""
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", Path(folder, "libcuda.so.1"), "-xc", "-"]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    return {VARIABLE: str(folder)}


def activate(capability=(9, 0)):
    """As with a real GPU, Triton makes its driver, and so loads `cuda_utils`, only when it first needs it."""
    from triton.backends.nvidia.driver import CudaDriver

    class StandIn(CudaDriver):
        def __init__(self):
            super().__init__()
            self.get_current_device = lambda: 0
            self.get_current_stream = lambda device: 0
            self.get_device_capability = lambda device: capability

    ctypes.CDLL(os.path.join(os.environ[VARIABLE], "libcuda.so.1"))  # from now on the linker finds it by its name
    sys.modules["triton.runtime.driver"]._create_driver = StandIn
