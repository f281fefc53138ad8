"""Tuning an engine's kernel for one layer: a search against its default, and then a race against its shipped table."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from disttune.cache import Entry, decode_tactic
from disttune.integrations.moe.engines import Config, Engine, Table
from disttune.integrations.moe.layer import Layer, MoeError
from disttune.integrations.moe.operands import Operands
from disttune.search import Space
from disttune.spec import FALLBACK, DynamicTensorSpec, OptimizationProfile, TunableRunner, TuningConfig
from disttune.spec.buckets import next_positive_power_of_2
from disttune.timing.compiling import first_launches
from disttune.tuner import AutoTuner, autotune

# The token counts and the values that the engines' own scripts sweep.
TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
PARAMETERS = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
_WIDEST_INSTRUCTION = 64  # rows. A tile may need that many to use it, however few tokens there are
_REGISTERS_OF_WARP = 32 * 255


class Row(NamedTuple):
    """One token count of a table."""

    tokens: int
    config: Config
    down_config: Config
    search: Entry | None  # None if this count wasn't tuned
    race: Entry | None  # against the shipped table
    is_shipped: bool

    @property
    def is_tuned(self) -> bool:
        return self.search is not None or self.race is not None


def find_gpu() -> tuple[torch.device, int]:
    """With the bytes of shared memory that a block can have."""
    if not torch.cuda.is_available() or torch.version.cuda is None:
        raise MoeError("torch finds no NVIDIA GPU, and a table is made on the kind of GPU that will serve with it")
    device = torch.device("cuda", torch.cuda.current_device())
    properties: Any = torch.cuda.get_device_properties(device)
    return device, properties.shared_memory_per_block_optin


def nearest(counts: Iterable[int], tokens: int) -> int:
    """As the engines choose a table's row. A tie goes to the first."""
    return min(counts, key=lambda count: abs(count - tokens))


def parameters_for(layer: Layer) -> dict[str, tuple[int, ...]]:
    """A step along K takes one FP8 scale, so it must stay within a block."""
    if layer.block is None:
        return PARAMETERS
    steps = tuple(step for step in PARAMETERS["BLOCK_SIZE_K"] if layer.block[1] % step == 0)
    return PARAMETERS | {"BLOCK_SIZE_K": steps or (32,)}


def fits_registers(BLOCK_SIZE_M: int, BLOCK_SIZE_N: int, num_warps: int) -> bool:
    """Whether a tile's sums do. The others are slow, and one can take minutes to compile."""
    return num_warps * _REGISTERS_OF_WARP >= BLOCK_SIZE_M * BLOCK_SIZE_N


def space_for(layer: Layer, shared_bytes: int, tokens: int) -> Space:
    """Without the configurations that can't fit, or can't win."""
    most_rows = min(max(next_positive_power_of_2(tokens), _WIDEST_INSTRUCTION), PARAMETERS["BLOCK_SIZE_M"][-1])
    return _space(layer, shared_bytes, most_rows)


@functools.cache
def _space(layer: Layer, shared_bytes: int, most_rows: int) -> Space:
    item_bytes = 2 if layer.block is None else 1

    def has_rows(BLOCK_SIZE_M: int) -> bool:  # an expert gets a token at most once
        return most_rows >= BLOCK_SIZE_M

    def fits_shared_memory(BLOCK_SIZE_M: int, BLOCK_SIZE_N: int, BLOCK_SIZE_K: int, num_stages: int) -> bool:
        return (BLOCK_SIZE_M + BLOCK_SIZE_N) * BLOCK_SIZE_K * item_bytes * (num_stages - 1) <= shared_bytes

    return Space(parameters_for(layer), [has_rows, fits_registers, fits_shared_memory])


class FusedMoe(TunableRunner):
    """The fallback is the engine's default configuration. The weights aren't inputs, which would be copied."""

    def __init__(self, engine: Engine, operands: Operands, rivals: Callable[[int], Config | Space]) -> None:
        self._engine, self._operands, self._rivals = engine, operands, rivals
        self.version = f"{engine.version} {engine.digest}"

    def unique_id(self) -> Any:
        return repr(self._engine.layer)

    def get_valid_tactics(self, inputs: list[Any], profile: OptimizationProfile, **kwargs: Any) -> Any:
        return [FALLBACK, self._rivals(len(inputs[0]))]

    def forward(self, inputs: list[Any], *, tactic: Any = FALLBACK, **kwargs: Any) -> torch.Tensor:
        (x,) = inputs
        return self._engine.launch(self._operands, x, self._fallback(len(x)) if tactic == FALLBACK else tactic)

    def _fallback(self, tokens: int) -> Config | None:
        return self._engine.default(tokens)


class AgainstShipped(FusedMoe):
    """The fallback is what the engine runs today, from its own tables."""

    def _fallback(self, tokens: int) -> Config | None:
        return None


class TableTuner:
    """Making one launches what the engine runs today, so that faults show before the ranks tune together."""

    def __init__(self, engine: Engine, tokens: Sequence[int], device: torch.device, shared_bytes: int) -> None:
        self.engine, self._tokens, self._shared_bytes = engine, sorted(set(tokens)), shared_bytes
        # Other counts get rows too, or the engine would use the pick of one that is far away.
        self._counts = sorted({*TOKENS, *tokens})
        with engine.as_known():
            self.path, self._operands = engine.path_of_table(), Operands(engine.layer, device)
            self._defaults = {count: engine.default(count) for count in self._counts}
            shipped, self._shipped_down = engine.loaded_tables()
            theirs = {*shipped, *self._shipped_down}  # which may be other counts than ours
            self._shipped = {count: engine.looked_up(count) for count in sorted({*self._counts, *theirs}) if theirs}
            raced = [(count, None) for count in self._shipped if nearest(self._counts, count) in tokens]
            self._compile([*((count, self._defaults[count]) for count in self._tokens), *raced])
        if self._shipped_down and not engine.launches_down_table:
            raise MoeError(
                f"{engine} ships a table for each projection of this layer, and a new one can't be compared with "
                "that pair: keep the engine's own"
            )

    def tune(self, cache: Path, budget_s: float | None, max_trials: int, *, retune: bool) -> list[Row]:
        """Every rank calls it. The budget is for the search."""
        engine, options = self.engine, dict[str, Any](cache_path=cache, strategy="parallel", retune=retune)
        spaces = functools.partial(space_for, engine.layer, self._shared_bytes)
        runner = FusedMoe(engine, self._operands, lambda tokens: spaces(nearest(self._counts, tokens)))
        with autotune(budget_s=budget_s, max_trials=max_trials, **options):
            searches = self._entries(f"{engine.package}.fused_moe", runner, self._tokens, self._counts)
        picks = {count: _config_in(searches.get(count)) or self._defaults[count] for count in self._counts}
        if not self._shipped:
            return [Row(count, pick, pick, searches.get(count), None, False) for count, pick in picks.items()]
        with autotune(**options):
            return self._race_shipped(picks, searches)

    def _race_shipped(self, picks: Table, searches: Mapping[int, Entry]) -> list[Row]:
        """A shipped row stays unless the pick is clearly faster, or the default is faster at all."""
        engine, counts = self.engine, list(self._shipped)
        rivals = {count: picks[own] for count in counts if (own := nearest(picks, count)) in searches}
        runner = AgainstShipped(engine, self._operands, lambda tokens: rivals[nearest(rivals, tokens)])
        races = self._entries(f"{engine.package}.fused_moe.shipped", runner, list(rivals), counts) if rivals else {}
        rows = []
        for count, theirs in self._shipped.items():
            down = self._shipped_down[nearest(self._shipped_down, count)] if self._shipped_down else theirs
            search, race = searches.get(count), races.get(count)
            is_slow = search and race and (race.evidence.default_us or 0) > (search.evidence.default_us or math.inf)
            ours = picks[count] if is_slow else _config_in(race)
            rows.append(Row(count, ours or theirs, ours or down, search, race, ours is None))
        return rows

    def _entries(self, op: str, runner: FusedMoe, tokens: Sequence[int], counts: Sequence[int]) -> dict[int, Entry]:
        """Tunes `tokens`, of a table with `counts`. The timer keeps the host's work out, as a CUDA graph does."""
        spec = DynamicTensorSpec(0, 0, tuple(tokens), functools.partial(nearest, counts))
        config, tuner = TuningConfig(dynamic_tensor_specs=[spec], use_cold_l2_cache=True), AutoTuner.get()
        tuner.choose_one(op, [runner], config, [self._operands.tokens(tokens[-1])])
        cache, entries = tuner.profiling_cache, {}
        stored = cache.get_specific_custom_op(op)
        for count in tokens:
            shapes = [(count, self.engine.layer.hidden_size)]
            entry = stored.get(cache.get_cache_key(op, runner, shapes, config))
            # One that the budget didn't reach may be of another release, or another GPU.
            if entry is not None and tuner.search_cache(op, [runner], shapes, config)[0]:
                entries[count] = entry
        return entries

    def _compile(self, launches: Sequence[tuple[int, Config | None]]) -> None:
        """On all cores. The tuner would compile its references one by one."""

        def launch(index: int) -> None:
            count, config = launches[index]
            with contextlib.suppress(self.engine.too_large):  # a reference that doesn't fit loses to any that does
                self.engine.launch(self._operands, self._operands.tokens(count), config)

        first_launches(range(len(launches)), launch, stateless=[None])


def _config_in(entry: Entry | None) -> Config | None:
    return None if entry is None or entry.tactic == FALLBACK else dict(decode_tactic(entry.tactic))
