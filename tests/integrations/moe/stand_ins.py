"""Lets vLLM's and SGLang's MoE code run from their Python files alone. Import this before either.

The modules in `_REAL` are the engines' own: the kernel, its launch code, the default configurations, `override_config`
and the table loader. Every other module of theirs is blank, apart from the compiled helpers and the facts about the GPU
in `_GIVEN`. Without a GPU, `disttune moe` is pointed at the CPU, for Triton's interpreter.

    python -m tests.integrations.moe.stand_ins moe ...    # the command, with these stand-ins
"""

import importlib.machinery
import importlib.metadata
import logging
import os
import re
import sys
import traceback
import types

import torch
import triton
import triton.language as tl

from disttune.cli import main
from disttune.integrations.moe import layer, tuning
from tests.integrations.moe import helpers

HAS_GPU = torch.cuda.is_available()
GPU_NAME = torch.cuda.get_device_name() if HAS_GPU else "NVIDIA H200"
CAPABILITY = torch.cuda.get_device_capability() if HAS_GPU else (9, 0)

_VLLM_MOE, _SGLANG_MOE = "vllm.model_executor.layers.fused_moe", "sglang.srt.layers.moe.moe_runner.triton_utils"
_REAL = re.compile(
    rf"{_VLLM_MOE}(\.(fused_moe|config|activation|utils|moe_align_block_size))?|vllm\.(envs|utils\.math_utils)"
    rf"|{_SGLANG_MOE}(\.\w+)?|sglang\.(kernels\.ops\.moe\.fused_moe_triton_kernels|srt\.environ)"
)


class _Blank(type):
    """Stands for any name. It is false, so that every optional feature is off, and as a decorator it does nothing."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _blank(name)

    def __call__(cls, *arguments, **options):
        return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], types.FunctionType) else cls

    def __bool__(cls):
        return False

    def __getitem__(cls, item):
        return cls

    def __iter__(cls):
        return iter(())


def _blank(name, **members):
    return _Blank(name, (), {key: staticmethod(value) for key, value in members.items()})


def _logger(name):
    logger = logging.getLogger(name)
    logger.info_once = logger.warning_once = logger.debug_once = lambda *arguments, **options: None
    return logger


def _align_for_sglang(ids, groups, height, order, experts, total, *_, **__):
    helpers.align(ids, groups, height, order, experts, total, shift=1)


_SETTINGS = types.SimpleNamespace(enable_deterministic_inference=False, enable_fused_moe_sum_all_reduce=False)
_GIVEN = {
    "vllm.logger": {"init_logger": _logger},
    "vllm.triton_utils": {"HAS_TRITON": True, "triton": triton, "tl": tl},
    "vllm.platforms": {
        "current_platform": _blank(
            "Cuda",
            is_cuda=lambda: True,
            is_cuda_alike=lambda: True,
            is_xpu=lambda: False,
            fp8_dtype=lambda: torch.float8_e4m3fn,
            is_device_capability=lambda number: divmod(number, 10) == CAPABILITY,
            is_device_capability_family=lambda number: number // 10 == CAPABILITY[0],
        )
    },
    "vllm.utils.platform_utils": {"get_device_name_as_file_name": lambda: GPU_NAME.replace(" ", "_")},
    "vllm._custom_ops": {
        "moe_align_block_size": lambda *given: helpers.align(*given[:7]),
        "moe_sum": helpers.sum_choices,
    },
    "vllm.model_executor.layers.quantization.utils.fp8_utils": {"per_token_group_quant_fp8": helpers.quantize},
    f"{_VLLM_MOE}.modular_kernel": {
        "FusedMoEExpertsModular": _blank("Experts", adjust_N_for_activation=lambda width, activation: width // 2)
    },
    "sgl_kernel": {"moe_sum_reduce": helpers.sum_choices},
    "sglang.srt.utils": {
        "is_cuda": lambda: True,
        "is_sm90_supported": lambda: CAPABILITY[0] == 9,
        "get_device_name": lambda: GPU_NAME,
    },
    "sglang.srt.runtime_context": {
        "get_server_args": lambda: _SETTINGS,
        "get_exec": lambda: types.SimpleNamespace(moe=_SETTINGS, deterministic=_SETTINGS),
    },
    "sglang.srt.layers.moe.utils": {"get_moe_padding_size": lambda *_: 0},
    "sglang.kernels.ops.moe": {"moe_align_block_size": _align_for_sglang},
    "sglang.kernels.ops.quantization.fp8_kernel": {"sglang_per_token_group_quant_fp8": helpers.quantize},
    "sglang.jit_kernel.activation": {"silu_and_mul": helpers.silu_and_mul},
    # Where SGLang 1.0 has others.
    "sglang.kernels.ops.activation.activation": {"silu_and_mul": helpers.silu_and_mul},
    "sglang.kernels.ops.moe.moe_align": {"moe_align_single_cta": _align_for_sglang},
}


class _Importer:
    def find_spec(self, name, path, target=None):
        package = name.partition(".")[0]
        if package not in ("vllm", "sglang", "sgl_kernel") or _REAL.fullmatch(name):
            return None
        found = importlib.machinery.PathFinder.find_spec(name, path)
        if found is None and name in ("vllm", "sglang"):
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = list((found and found.submodule_search_locations) or ())
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        name = module.__name__

        def missing(attribute):
            if f"{name}.{attribute}" in _GIVEN or _REAL.fullmatch(f"{name}.{attribute}"):
                return importlib.import_module(f"{name}.{attribute}")
            return getattr(_blank(name), attribute)

        vars(module).update(_GIVEN.get(name, {}), __getattr__=missing)
        if name in ("vllm", "sglang"):
            module.__version__ = importlib.metadata.version(name)


def _error_with_cause(error, *arguments):
    Exception.__init__(error, *arguments)
    if sys.exception() is not None:
        traceback.print_exc()


sys.meta_path.insert(0, _Importer())
torch.ops._C.silu_and_mul = lambda out, x: helpers.silu_and_mul(x, out)
logging.Logger.warning_once = logging.Logger.warning  # SGLang adds this
if not HAS_GPU:
    tuning.find_gpu = lambda: (torch.device("cpu"), 232_448)
    # Importing the compiler would double a test's time.
    torch.compile, torch.compiler.set_stance = _blank("compile"), _blank("set_stance")
if os.environ.get("MOE_TRACEBACKS"):
    layer.MoeError.__init__ = _error_with_cause

if __name__ == "__main__":
    sys.exit(main())
