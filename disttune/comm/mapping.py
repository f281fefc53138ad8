"""How a job's ranks are grouped."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mapping:
    """How a job's ranks are grouped. An op is tuned within a tensor-parallel group.

    Args:
        world_size: The number of ranks, a multiple of `tp_size * pp_size`. Ranks beyond that product are replicas.
        rank: This process's rank.
        tp_size: How many consecutive ranks form a tensor-parallel group.
        pp_size: The number of pipeline stages.

    >>> disttune.Mapping(world_size=8, rank=5, tp_size=4, pp_size=2)  # tunes with ranks 4, 6 and 7
    Mapping(world_size=8, rank=5, tp_size=4, pp_size=2)
    """

    world_size: int = 1
    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1

    def __post_init__(self) -> None:
        for name in ("world_size", "tp_size", "pp_size"):
            check_count(getattr(self, name), name)
        if type(self.rank) is not int or not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank must be an int from 0 to {self.world_size - 1}, not {self.rank!r}")
        if self.world_size % (self.tp_size * self.pp_size):
            raise ValueError(
                f"tp_size ({self.tp_size}) times pp_size ({self.pp_size}) must divide world_size ({self.world_size})"
            )


def check_count(value: object, name: str) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive int, not {value!r}")


def tensor_parallel_group(mapping: Mapping) -> range:
    first = mapping.rank - mapping.rank % mapping.tp_size
    return range(first, first + mapping.tp_size)


def earlier_stages(mapping: Mapping) -> range:
    """The ranks that have this one's place in the stages before its own."""
    stage = mapping.rank // mapping.tp_size % mapping.pp_size
    return range(mapping.rank - stage * mapping.tp_size, mapping.rank, mapping.tp_size)


def fit_mapping(mapping: Mapping, rank: int, size: int, *, whole_job: bool) -> Mapping:
    """The mapping among a communicator's own members. A part of the job is one group."""
    if (mapping.rank, mapping.world_size) == (rank, size):
        return mapping
    if whole_job or mapping.world_size == size:
        raise ValueError(
            f"the mapping says rank {mapping.rank} of {mapping.world_size}, "
            f"but the communicator says rank {rank} of {size}"
        )
    return Mapping(size, rank, tp_size=size)
