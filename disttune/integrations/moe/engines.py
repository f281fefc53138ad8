"""All use of the engines' insides: their launch code, their default configurations and their table loaders."""

import contextlib
import hashlib
import importlib
import importlib.util
import inspect
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch

from disttune.integrations.moe.layer import Layer, MoeError
from disttune.integrations.moe.operands import Operands
from disttune.log import describe_error

Config = dict[str, Any]
Table = dict[int, Config]  # by token count

# Triton would compile each configuration again for every token count that changes whether 16 divides one of these.
# They only bound the grid and mask rows that are gathered anyway, so the machine code is the same without that.
_TOKEN_COUNTS = ("EM", "num_valid_tokens")


class Engine(ABC):
    """One engine's fused-MoE kernel, for one layer. The engine is left unfit to serve in this process.

    With `specializes`, the kernel is compiled for each kind of token count, as it is when serving.
    """

    package: ClassVar[str]
    title: ClassVar[str]
    variable: ClassVar[str]  # names the folder of a user's tables
    releases: ClassVar[str]  # those that this was written against
    launches_down_table: ClassVar[bool]  # whether `launch` follows a table for the down projection, as serving does
    _MODULES: ClassVar[tuple[str, str, str, str]]  # with override_config, the launch code, the loader, and the kernel

    def __init__(self, layer: Layer, *, specializes: bool = False) -> None:
        self.layer = layer
        self._dtype = None if layer.block is None else "fp8_w8a8"
        self._block = None if layer.block is None else list(layer.block)
        try:
            self.version = importlib.import_module(self.package).__version__
        except Exception as error:
            raise MoeError(f"{self.title} can't be imported: {describe_error(error)}") from error
        with self.as_known():
            modules: list[Any] = list(map(importlib.import_module, self._MODULES))
            self._front, self._launcher, self._loader, self._kernels = modules
            self._set_up()
            source = inspect.getsource(self._launcher) + inspect.getsource(self._kernels)
            self.digest = hashlib.sha256(source.encode()).hexdigest()[:16]
            kernel = self._kernels.fused_moe_kernel.fn
            self._triton = importlib.import_module("triton")
            self.too_large: type[Exception] = self._triton.OutOfResources
            self._kernels.fused_moe_kernel = self._triton.jit(
                kernel, do_not_specialize=() if specializes else _TOKEN_COUNTS
            )
            self.load_from(None)

    def __str__(self) -> str:
        return f"{self.title} {self.version}"

    @contextlib.contextmanager
    def as_known(self) -> Iterator[None]:
        """An error in here means that the release isn't like the known ones. The engine's advice to tune is hushed."""
        logging.disable(logging.WARNING)
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise MoeError(f"the GPU has too little free memory for one layer ({self.layer})") from error
        except Exception as error:
            raise MoeError(
                f"the insides of {self} differ from those that disttune knows ({self.releases}), or its install is "
                f"broken: {describe_error(error)}"
            ) from error
        finally:
            logging.disable(logging.NOTSET)

    def launch(self, operands: Operands, x: torch.Tensor, config: Config | None) -> torch.Tensor:
        """The whole layer but its router. Without `config`, the engine looks one up as it does when serving."""
        # The engines' `override_config` doesn't undo itself after an exception, so it must never see one.
        override = self._front.override_config(config and dict(config))
        override.__enter__()
        try:
            weights = {"w1": operands.w1, "w2": operands.w2, "w1_scale": operands.w1_scale}
            weights["w2_scale"] = operands.w2_scale
            return self._launch(operands, x, use_fp8_w8a8=bool(self._block), block_shape=self._block, **weights)
        finally:
            override.__exit__(None, None, None)

    def load_from(self, folder: Path | None) -> None:
        """Have the engine's loader look in `folder`, or with None only at the tables that the engine ships."""
        os.environ.pop(self.variable, None)
        if folder is not None:
            os.environ[self.variable] = str(folder)
        self._loader.get_moe_configs.cache_clear()

    def looked_up(self, tokens: int) -> Config:
        """What the engine would serve with."""
        shapes, choices = self.layer.weight_shapes, self.layer.choices
        return dict(
            self._loader.try_get_optimal_moe_config(*shapes, choices, self._dtype, tokens, block_shape=self._block)
        )

    def loaded_tables(self) -> tuple[Table, Table]:
        """For both projections, and for the down projection if that has its own. Each may be empty."""
        load = self._loader.get_moe_configs
        arguments = self.layer.local_experts, self.layer.width, self._dtype, *(self._block or (0, 0))
        table = load(*arguments) or {}
        down = load(*arguments, down_moe=True) if "down_moe" in inspect.signature(load).parameters else None
        return table, down if down and down != table else {}

    def default(self, tokens: int) -> Config:
        """What the engine uses where it has no table."""
        layer = self.layer
        return self._default(tokens, layer.local_experts, layer.width, layer.hidden_size, layer.choices, self._dtype)

    def path_of_table(self) -> Path:
        """Within the folder that `variable` names."""
        return Path(
            self._loader.get_config_file_name(self.layer.local_experts, self.layer.width, self._dtype, self._block)
        )

    def hidden_tables(self) -> dict[Path, Path]:
        """Shipped tables that the engine no longer finds once `variable` is set, by where it then looks for them."""
        return {}

    def _set_up(self) -> None:  # noqa: B027 - not every engine needs it
        pass

    def _default(self, *arguments: Any, **more: Any) -> Config:
        return dict(self._loader.get_default_config(*arguments, block_shape=self._block, **more))

    @abstractmethod
    def _launch(self, operands: Operands, x: torch.Tensor, **common: Any) -> torch.Tensor: ...


class Vllm(Engine):
    package, title, variable, releases = "vllm", "vLLM", "VLLM_TUNED_CONFIG_FOLDER", "0.26 and 0.36"
    launches_down_table = False
    _MODULES = ("vllm.model_executor.layers.fused_moe", *("vllm.model_executor.layers.fused_moe.fused_moe",) * 3)

    def _launch(self, operands: Operands, x: torch.Tensor, **common: Any) -> torch.Tensor:
        weights, ids = operands.routes(len(x))
        experts = {
            "global_num_experts": self.layer.experts + self.layer.shared_experts,
            "expert_map": operands.expert_map,
        }
        return self._launcher.fused_experts_impl(x, topk_weights=weights, topk_ids=ids, **experts, **common)


class Sglang(Engine):
    package, title, variable, releases = "sglang", "SGLang", "SGLANG_MOE_CONFIG_DIR", "0.5.16 and 1.0.1"
    launches_down_table = True
    _MODULES = (
        "sglang.srt.layers.moe.moe_runner.triton_utils",
        "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe",
        "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config",
        "sglang.kernels.ops.moe.fused_moe_triton_kernels",
    )

    def path_of_table(self) -> Path:
        return Path("configs", f"triton_{self._triton.__version__.replace('.', '_')}", super().path_of_table())

    def hidden_tables(self) -> dict[Path, Path]:
        home = Path(inspect.getfile(self._loader)).parent
        own = _device_in(self.path_of_table())
        return {
            path.relative_to(home): path for path in home.glob("configs/triton_*/*.json") if _device_in(path) == own
        }

    def _set_up(self) -> None:
        # The launch code reads a server's settings. These are the defaults.
        importlib.import_module("sglang.srt.runtime_context").get_context().override_server_args().install()
        # It sums a few tokens' results under torch.compile, which is slow to start and the same for all candidates.
        torch.compiler.set_stance("force_eager")

    def _default(self, *arguments: Any, **more: Any) -> Config:
        return super()._default(*arguments, is_marlin=False)

    def _launch(self, operands: Operands, x: torch.Tensor, **common: Any) -> torch.Tensor:
        weights, ids = operands.routes(len(x), local=True)
        # In place, as when serving. For a new output it would ask for its process group.
        options = {"inplace": True, "filter_expert": self.layer.ep > 1}
        return self._launcher.fused_experts_impl(x.clone(), topk_weights=weights, topk_ids=ids, **options, **common)


def engine_class(package: str) -> type[Engine]:
    """Raises MoeError if it isn't installed."""
    kind: type[Engine] = Vllm if package == Vllm.package else Sglang
    if importlib.util.find_spec(package) is None:
        raise MoeError(f"{kind.title} isn't installed. Run this where the engine serves, since its own kernel is tuned")
    return kind


def _device_in(table: Path) -> str:
    return table.stem.removesuffix("_down").partition("device_name=")[2].partition(",")[0]
