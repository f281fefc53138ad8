"""How an op is tuned."""

import enum
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from disttune.spec.buckets import checked_sizes

_COLLECTIONS = (tuple, list, set, frozenset)


class DistributedTuningStrategy(enum.Enum):
    """How the ranks of a group share the tuning of an op. Its name, as a string, can stand for a member.

    - `INDEPENDENT`: each rank measures every candidate, and keeps its own pick.
    - `BROADCAST`: the group's first rank measures, and all take its pick.
    - `MERGE`: all ranks measure every candidate in step, and each sample counts as that of the slowest rank.
    - `PARALLEL`: the ranks divide the candidates among them, and then measure a few finalists as in `MERGE`.

    While tuning under `BROADCAST` or `MERGE`, all ranks must call the same ops in the same order.

    >>> disttune.DistributedTuningStrategy("parallel")
    <DistributedTuningStrategy.PARALLEL: 'parallel'>
    """

    INDEPENDENT = "independent"
    BROADCAST = "broadcast"
    MERGE = "merge"
    PARALLEL = "parallel"

    @classmethod
    def _missing_(cls, value: object) -> "DistributedTuningStrategy":
        for member in cls:
            if isinstance(value, str) and value.lower() == member.value:
                return member
        raise ValueError(f"unknown strategy {value!r}: use one of {', '.join(member.value for member in cls)}")


def _unchanged(size: int) -> int:
    return size


@dataclass(frozen=True)
class DynamicTensorSpec:
    """A dimension whose size varies between calls. Sizes are rounded into buckets, and each bucket has one pick.

    Args:
        input_idx: The input that has the dimension. A tuple names several, which all take the first one's bucket.
        dim_idx: The dimension, or a tuple with one for each of those inputs.
        gen_tuning_buckets: The sizes to tune, or a function that gives them. The function gets the config's
            `tune_max_num_tokens`, or else the current size. The call's own bucket is tuned too.
        map_to_tuning_buckets: Gives the bucket of a size. By default each size is its own bucket.

    >>> rows = disttune.DynamicTensorSpec(0, 0, (1, 2), disttune.next_positive_power_of_2)
    >>> config = disttune.TuningConfig(dynamic_tensor_specs=[rows])
    >>> profiles = disttune.AutoTuner.get().optimization_profiles(config, [torch.ones(3, 16)])
    >>> sorted(profile.get_opt_shapes() for profile in profiles)
    [((1, 16),), ((2, 16),), ((4, 16),)]
    """

    input_idx: int | Sequence[int]
    dim_idx: int | Sequence[int]
    gen_tuning_buckets: Sequence[int] | Callable[[int], Sequence[int]] = ()
    map_to_tuning_buckets: Callable[[int], int] = _unchanged

    def __post_init__(self) -> None:
        buckets = self.gen_tuning_buckets
        if type(buckets) is not tuple and isinstance(buckets, Iterator):  # checking it would use it up
            object.__setattr__(self, "gen_tuning_buckets", buckets := tuple(buckets))
        arguments = self.input_idx, self.dim_idx, () if callable(buckets) else buckets
        try:
            _check_spec_once(*arguments)
        except TypeError:  # perhaps only because a list can't be hashed
            _check_spec(*arguments)
        if not callable(self.map_to_tuning_buckets):
            raise TypeError(f"map_to_tuning_buckets must be a function, not {self.map_to_tuning_buckets!r}")


def _check_spec(input_idx: Any, dim_idx: Any, buckets: Any) -> None:
    inputs, dims = _indexes(_unnamed(input_idx), "input_idx"), _indexes(dim_idx, "dim_idx")
    if not inputs or len(inputs) != len(dims):
        raise ValueError(
            f"input_idx and dim_idx must be two ints, or two tuples of equal length, not {input_idx!r} and {dim_idx!r}"
        )
    checked_sizes(buckets, "gen_tuning_buckets")


# Some runners make their specs anew for each call.
_check_spec_once = functools.lru_cache(maxsize=256, typed=True)(_check_spec)


def linked_dims(spec: DynamicTensorSpec) -> list[tuple[int, int]]:
    return list(zip(_indexes(spec.input_idx, "input_idx"), _indexes(spec.dim_idx, "dim_idx"), strict=True))


@dataclass(frozen=True)
class ConstraintSpec:
    """A dimension whose size follows from other sizes, as a workspace's may. It isn't part of the cache key.

    Args:
        input_idx: The input that has the dimension.
        dim_idx: The dimension.
        infer_shape: Gets the list of all the inputs' shapes in a bucket, and returns this dimension's size.

    >>> rows = disttune.DynamicTensorSpec(0, 0, (1, 2))
    >>> workspace = disttune.ConstraintSpec(1, 0, lambda shapes: 10 * shapes[0][0])
    >>> config = disttune.TuningConfig(dynamic_tensor_specs=[rows], constraint_specs=[workspace])
    >>> profiles = disttune.AutoTuner.get().optimization_profiles(config, [torch.ones(2), torch.ones(20)])
    >>> sorted(profile.get_opt_shapes() for profile in profiles)
    [((1,), (10,)), ((2,), (20,))]
    """

    input_idx: int
    dim_idx: int
    infer_shape: Callable[[Any], int]

    def __post_init__(self) -> None:
        _indexes((_unnamed(self.input_idx), self.dim_idx), "input_idx and dim_idx")
        if not callable(self.infer_shape):
            raise TypeError(f"infer_shape must be a function, not {self.infer_shape!r}")


@dataclass(kw_only=True)
class TuningConfig:
    """How an op is tuned. All fields are optional keywords. Make it once, as lookups are remembered on it.

    Args:
        dynamic_tensor_specs: A `DynamicTensorSpec` for each dimension that varies. Their buckets are combined.
        constraint_specs: A `ConstraintSpec` for each dimension that follows from others.
        tune_max_num_tokens: The largest size to tune. Larger calls use the largest bucket's pick.
        tensor_initializers: Pairs of an input's index and `fn(shape, dtype, device)`, which makes that input for a
            bucket. Without one, a resized input is made of the caller's values.
        inputs_pre_hook: Turns each bucket's list of inputs into the list that the runners get while tuning.
        use_cold_l2_cache: Start each CUDA sample with a cold L2 cache.
        use_cuda_graph: Time each tactic as the replay of a CUDA graph.
        distributed_tuning_strategy: How ranks share the tuning. By default that of `autotune`, or else `INDEPENDENT`.
        collective: The tactics communicate, so all ranks of the group must run the same one together.
        uniform: Promises that all ranks of a collective op always make the same call, so they needn't compare picks.
        comm: The ranks that tune this op together, if they aren't the tuner's group.
        mutates: The indexes of the inputs that the op writes.
        scratch: The indexes of workspaces, such as locks and counters, which are never compared or restored.
        key_ignore: Input indexes and kwarg names to leave out of the cache key.
        verify: Whether a winner's result is checked against the default's. `fn(actual, expected)` may judge it.
        timeout_s: Run the candidates in a worker process, with this limit on each launch.

    >>> powers = disttune.get_power_of_2_num_tokens_buckets
    >>> rows = disttune.DynamicTensorSpec(0, 0, powers, disttune.next_positive_power_of_2)
    >>> config = disttune.TuningConfig(dynamic_tensor_specs=[rows], tune_max_num_tokens=4)
    >>> profiles = disttune.AutoTuner.get().optimization_profiles(config, [torch.ones(100)])
    >>> sorted(profile.get_opt_shapes() for profile in profiles)
    [((1,),), ((2,),), ((4,),)]
    """

    dynamic_tensor_specs: Sequence[DynamicTensorSpec] = ()
    constraint_specs: Sequence[ConstraintSpec] = ()
    tune_max_num_tokens: int | None = None
    tensor_initializers: Sequence[tuple[int, Callable[..., Any]]] = ()
    inputs_pre_hook: Callable[[list[Any]], list[Any]] | None = None
    use_cold_l2_cache: bool = False
    use_cuda_graph: bool = False
    distributed_tuning_strategy: DistributedTuningStrategy | None = None
    collective: bool = False
    uniform: bool = False
    comm: Any = None
    mutates: Sequence[int] = ()
    scratch: Sequence[int] = ()
    key_ignore: Sequence[int | str] = ()
    verify: bool | Callable[[Any, Any], bool] = True
    timeout_s: float | None = None

    if TYPE_CHECKING:
        hit_cache: dict[Any, Any] = field(init=False)
    else:
        # Unlike the generated one, this costs nothing for a field that is left out. Some configs last one call.
        def __init__(self, **fields: Any) -> None:
            state = self.__dict__
            for name, value in fields.items():
                if name not in TuningConfig.__dataclass_fields__:
                    raise TypeError(f"TuningConfig() got an unexpected keyword argument {name!r}")
                check = _CHECKS.get(name)
                state[name] = value if check is None else check(value, name)
            state["hit_cache"] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        check = _CHECKS.get(name)
        self.__dict__[name] = value if check is None else check(value, name)
        # Hits are remembered here so that they die with the config, and with any change to it.
        self.__dict__["hit_cache"] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "hit_cache": {}}


def _indexes(value: Any, name: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, value if isinstance(value, tuple | list | set | range) else (value,)))
    except TypeError:
        raise TypeError(f"{name} must be ints, not {value!r}") from None


def _unnamed(input_idx: Any) -> Any:
    """With 0 for each argument name. `tunable` turns those into indexes before it makes a config."""
    if isinstance(input_idx, tuple | list):
        return [0 if isinstance(item, str) else item for item in input_idx]
    return 0 if isinstance(input_idx, str) else input_idx


def _specs_of(kind: type) -> Callable[[Any, str], tuple[Any, ...]]:
    as_tuple = _tuple_of(kind)

    def check(value: Any, name: str) -> tuple[Any, ...]:
        specs = as_tuple(value, name)
        for spec in specs:
            if type(spec.input_idx) is not int:
                _indexes(spec.input_idx, "outside tunable(), input_idx")
        return specs

    return check


def _tuple_of(*kinds: type) -> Callable[[Any, str], tuple[Any, ...]]:
    def check(value: Any, name: str) -> tuple[Any, ...]:
        items = tuple(value) if isinstance(value, _COLLECTIONS) else (value,)
        for item in items:
            if not isinstance(item, kinds):
                raise TypeError(f"{name} must hold {' or '.join(kind.__name__ for kind in kinds)}, not {item!r}")
        return items

    return check


def _initializers(value: Any, name: str) -> tuple[Any, ...]:
    pairs = tuple(value.items() if isinstance(value, dict) else value)
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], int) and callable(pair[1])):
            raise TypeError(f"{name} must hold pairs of an input index and fn(shape, dtype, device), not {pair!r}")
    return pairs


def _optional_limit(value: Any, name: str) -> int | None:
    if value is not None and checked_sizes((value,), name) == (0,):
        raise ValueError(f"{name} must be positive")
    return value


def _optional_seconds(value: Any, name: str) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value > 0):
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
    return value


def _optional_function(value: Any, name: str) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")
    return value


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "dynamic_tensor_specs": _specs_of(DynamicTensorSpec),
    "constraint_specs": _specs_of(ConstraintSpec),
    "tune_max_num_tokens": _optional_limit,
    "tensor_initializers": _initializers,
    "inputs_pre_hook": _optional_function,
    "distributed_tuning_strategy": lambda value, _: None if value is None else DistributedTuningStrategy(value),
    "mutates": _indexes,
    "scratch": _indexes,
    "key_ignore": _tuple_of(int, str),
    "timeout_s": _optional_seconds,
    "verify": lambda value, name: value if isinstance(value, bool) else _optional_function(value, name),
}
