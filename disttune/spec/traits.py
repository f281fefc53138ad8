"""What the tuner may ask of disttune's own runners. The defaults describe a user's runner."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from disttune.spec.runner import FALLBACK, TunableRunner


class UnusablePick(Exception):
    """The message says why a call can't run a pick."""


class MinGain(NamedTuple):
    """By how much the default must be beaten, beyond the error of the two times."""

    us: float = 0.0
    share: float = 0.0


class Traits:
    """A runner that derives from this too is the only one of its call."""

    # A tunable function or a Triton kernel. A user's `get_valid_tactics` may be slow, and may touch the GPU.
    knows_its_list = False
    names_its_default = False  # the fallback runs the first of its tactics, or its space's default
    returns_to_program = False  # its results go straight to code that was written for the default's

    def as_listed(self, tactic: Any, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`tactic` as `get_valid_tactics` would give it for this call. Raises UnusablePick if it wouldn't."""
        return tactic

    def fixed_listing(self) -> str | None:
        """The `Listing.digest` of candidates that are the same for every call."""
        return None

    def named_default(self, inputs: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """What users call the fallback, or nothing."""
        return ()

    def variables(self) -> list[Any] | None:
        """What a tunable function can reach besides its arguments."""
        return None

    # A kernel that wasn't written for disttune declares nothing. It may write any argument, and an integer one may be
    # a lock. A launch keeps no state. It has no fallback: one of its tactics is the reference.
    is_foreign = False

    # The program has gone on with this tactic, so a pick must write the same bits.
    went_on_with: Any = None

    def with_arguments(self, others: Mapping[int, Any]) -> TunableRunner | None:
        """For a runner that holds its arguments: the same launch, with the tensors in `others` exchanged by id."""
        return None

    def integers(self) -> list[int] | None:
        """For a kernel that computes with pointers: its integer arguments, which may be addresses or distances."""
        return None

    def overwritable(self) -> list[Any]:
        """The arguments that its author says it may overwrite, which may be outputs or workspaces."""
        return []

    def outputs(self) -> list[Any]:
        """The tensors that it is known never to read. It may leave out floats, which are never locks."""
        return []

    def family_of(self, tactic: Any) -> Hashable:
        """Equal for tactics that differ only in how they are scheduled, and so tend to be right or wrong together."""
        return None

    # A ready-made op writes only what its config declares, and its tactics are right for any strides and any size in
    # their bucket. It knows how it is best timed, and on what terms its default gives way.
    is_ready_made = False
    is_repeatable = False  # two launches give what one does, so a sample can be rehearsed
    waits_for_device = False  # then the host's work is part of its time, and a gate would hide that
    default_equivalent: Any = FALLBACK  # it only reaches the default's routine sooner, and so needs no least gain

    def min_gain(self, bucket: tuple[int, ...], device_type: str) -> MinGain:
        return MinGain()

    def host_flush(self, inputs: list[Any]) -> Callable[[], object] | None:
        """What leaves the CPU's caches as a call in a model finds them. It runs before each sample."""
        return None

    def as_served(self, inputs: list[Any], tactic: Any) -> Callable[[], Any] | None:
        """The launch to time, where a repeated hit costs more or less than `forward`."""
        return None

    def at_size(self, inputs: list[Any], tactic: Any, size: int) -> Callable[[], Any] | None:
        """The launch to time with the bucketed dimension cut to `size`. None trusts a lead for the whole bucket."""
        return None

    def inputs_for(self, inputs: Sequence[Any], key_shapes: tuple[tuple[int, ...], ...]) -> list[Any] | None:
        """For an op that keeps its buckets to itself: the same call in another of them, if `key_shapes` is one."""
        return None

    # The ranks of a collective op can compare their calls while tuning, before anything is launched.
    def share_of(self, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """This rank's part of the call, as plain data."""
        return None

    def check_shares(self, shares: dict[int, Any]) -> None:
        """Raise if they don't fit together. Every rank gets the same shares, so all raise or none."""


_OF_A_USERS_RUNNER = Traits()


def traits_of(runner: TunableRunner) -> Traits:
    return runner if isinstance(runner, Traits) else _OF_A_USERS_RUNNER
