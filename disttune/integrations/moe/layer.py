"""The sizes of a model's mixture-of-experts layer on one GPU, from its `config.json`."""

import importlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from disttune.log import describe_error

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp8": "bfloat16"}  # of the activations
# What models call each size. An expert's own width comes before that of the dense layers.
_FIELDS = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts"),
    "top_k": ("num_experts_per_tok",),
    "hidden_size": ("hidden_size",),
    "intermediate_size": ("moe_intermediate_size", "intermediate_size"),
}
_FP8_BLOCK = 128, 128
_FP8_SIDES = 32, 64, 128, 256  # the engines' default tile is one block, and Triton's tiles are powers of two
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class MoeError(Exception):
    """No table can be made. The message is one line for the user."""


class Layer(NamedTuple):
    experts: int  # those that the router chooses among, on all GPUs
    top_k: int
    hidden_size: int
    width: int  # this GPU's part of an expert's intermediate size: the N in a table's name
    dtype: str = "bfloat16"
    block: tuple[int, int] | None = None  # for FP8: the rows and columns of a weight that share a scale
    ep: int = 1
    shared_experts: int = 0  # those that every token goes to, where the same kernel runs them

    @property
    def local_experts(self) -> int:
        """The E in a table's name."""
        return self.experts // self.ep + self.shared_experts

    @property
    def choices(self) -> int:
        return self.top_k + self.shared_experts

    @property
    def weight_shapes(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """Of the gate and up projections together, and of the down projection."""
        experts = self.local_experts
        return (experts, 2 * self.width, self.hidden_size), (experts, self.hidden_size, self.width)

    def __str__(self) -> str:
        kind = self.dtype if self.block is None else "FP8 in blocks of {}x{}".format(*self.block)
        return f"E={self.local_experts}, N={self.width}, hidden size {self.hidden_size}, top {self.choices}, {kind}"


def read_config(model: str) -> dict[str, Any]:
    """`model` is a folder, its `config.json`, or a name on the hub."""
    path = Path(os.path.expanduser(model))
    if not os.path.exists(path) and _HUB_NAME.fullmatch(model) and not os.path.isdir(path.parent):
        try:
            path = Path(importlib.import_module("huggingface_hub").hf_hub_download(model, "config.json"))
        except Exception as error:
            cause = describe_error(error, 200)
            raise MoeError(f"{model}: no such folder, and the hub gave no config.json for it ({cause})") from error
    path = path / "config.json" if os.path.isdir(path) else path
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise MoeError(f"{path}: can't be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise MoeError(f"{path}: isn't JSON: {error}") from error
    if not isinstance(config, dict):
        raise MoeError(f"{path}: isn't a model's config, which is a JSON object")
    # A model that also takes images keeps its language model's sizes apart.
    return config | text if isinstance(text := config.get("text_config"), dict) else config


def layer_of(config: Mapping[str, Any], engine: str, tp: int = 1, ep: int = 1, **given: Any) -> Layer:
    """`given` has the command's flags. Those that aren't None overrule `config`."""
    experts, top_k, hidden_size, intermediate_size = (given.get(name) or _size(config, name) for name in _FIELDS)
    dtype, block = _precision(config, given.get("dtype"), given.get("block_shape"))
    if top_k > experts:
        raise MoeError(f"a token can't go to {top_k} of {experts} experts")
    if experts % ep:
        raise MoeError(f"--ep {ep} doesn't divide the {experts} experts")
    if tp % ep and ep % tp:
        raise MoeError(f"one of --tp {tp} and --ep {ep} must divide the other")
    if engine == "vllm" and 1 < ep < tp:
        raise MoeError(f"vLLM spreads the experts over all its GPUs or not at all, so --ep must be 1, or from {tp} up")
    width, rest = divmod(intermediate_size, max(tp // ep, 1))
    if rest:
        raise MoeError(f"--tp {tp} doesn't divide the experts' intermediate size, {intermediate_size}")
    if block is not None and any(size % side for size in (width, hidden_size) for side in block):
        raise MoeError(
            f"a GPU's part of an expert is {width}x{hidden_size}, which isn't whole FP8 blocks of "
            f"{block[0]}x{block[1]}: use a lower --tp, or --ep. If the engine splits the blocks, pass --block-shape"
        )
    if (shared := given.get("shared_experts")) is None:
        shared = int(engine == "sglang" and _sglang_fuses_shared_expert(config, ep))
    return Layer(experts, top_k, hidden_size, width, dtype, block, ep, shared)


def _size(config: Mapping[str, Any], name: str) -> int:
    flag = f"--{name.replace('_', '-')}"
    if not config:
        raise MoeError(f"name a model, or give all its sizes: {flag} is missing")
    field = next((field for field in _FIELDS[name] if config.get(field)), None)
    if field is None:
        lack = "the model has no experts" if name == "experts" else "a size is missing"
        raise MoeError(
            f"{lack}: its config.json sets no {' or '.join(_FIELDS[name])}. If it has another name, pass {flag}"
        )
    if type(config[field]) is not int or config[field] < 1:
        raise MoeError(f"the model's {field} is {config[field]!r}, and not a size: pass {flag}")
    return int(config[field])


def _precision(
    config: Mapping[str, Any], dtype: str | None, block: list[int] | None
) -> tuple[str, tuple[int, int] | None]:
    own = "float16" if (config.get("dtype") or config.get("torch_dtype")) == "float16" else "bfloat16"
    if dtype not in (None, "fp8"):
        if block is not None:
            raise MoeError(f"--block-shape is for --dtype fp8, not {dtype}")
        return DTYPES[dtype], None
    quantization = config.get("quantization_config")
    if not (dtype or block or quantization):
        return own, None
    fields = quantization if isinstance(quantization, dict) else {}
    method = fields.get("quant_method")
    sides = block or (method == "fp8" and fields.get("weight_block_size")) or (dtype and _FP8_BLOCK)
    if not sides:
        kind = "FP8 without blocks" if method == "fp8" else repr(method)
        raise MoeError(
            f"the model is quantised with {kind}, but tables are made only for bf16, fp16 and block FP8. "
            "If its experts are one of those, pass --dtype"
        )
    if (
        not isinstance(sides, list | tuple)
        or [type(side) is int and side in _FP8_SIDES for side in sides] != [True] * 2
    ):
        raise MoeError(f"an FP8 block needs two sides, each 32, 64, 128 or 256, not {sides!r}")
    return own, (sides[0], sides[1])


def _sglang_fuses_shared_expert(config: Mapping[str, Any], ep: int) -> bool:
    """It goes by the architecture's name, so not for DeepSeek-V3.2 or Qwen3.5, whose layers are like these."""
    if config.get("architectures") == ["Qwen3NextForCausalLM"]:
        return config.get("shared_expert_intermediate_size") == config.get("moe_intermediate_size")
    is_v3 = config.get("architectures") == ["DeepseekV3ForCausalLM"]
    return is_v3 and ep == 1 and config.get("n_routed_experts") == 256 and config.get("n_shared_experts") == 1
