"""Running a race against the clock."""

from collections.abc import Callable, Sequence
from time import monotonic

from disttune.search.engine import Race

_FIRST_ROUND_PIECES = 64
_SMALL_PIECE = 4


def run_within(race: Race, sample: Callable[[list[int]], Sequence[float | BaseException]], budget_s: float) -> None:
    """Run `race` until it is settled or the budget is spent, but at least until one candidate has succeeded.

    A call of `sample` can't be interrupted, so rounds are cut into pieces that fit into half of the time left.
    """
    deadline = monotonic() + budget_s
    seconds_each = 0.0
    tried: set[int] = set()
    while batch := race.next_round():
        is_first_round = not tried
        # Any first sample may hide a compilation, however quick the ones before it were.
        largest = max(_SMALL_PIECE, len(batch) // _FIRST_ROUND_PIECES) if is_first_round else len(batch)
        size = 1 if is_first_round else largest
        done = 0
        while done < len(batch):
            started = monotonic()
            left_s = deadline - started
            if left_s <= 0 and len(tried) > len(race.failures):
                return
            if left_s <= 2 * size * seconds_each:
                size = max(int(left_s / (2 * seconds_each)), 1) if left_s > 0 else 1
            piece = [index for index in batch[done : done + size] if index not in race.failures]
            done += size
            if piece:
                race.record(piece, sample(list(piece)))
                tried.update(piece)
                seconds_each = (monotonic() - started) / len(piece)
            size = min(2 * size, largest)
