"""Running a race against the clock."""

from collections.abc import Callable, Sequence

from disttune.search.engine import Race

_FIRST_ROUND_PIECES = 64
_SMALL_PIECE = 4


def run_within(
    race: Race, sample: Callable[[list[int]], Sequence[float | BaseException]], time_left_s: Callable[[], float]
) -> bool:
    """Run `race` until it is settled (`True`) or the time is up, but at least until one candidate has succeeded.

    A call of `sample` can't be interrupted, so rounds are cut into pieces that fit into half of the time left.
    """
    seconds_each: float | None = None
    tried = set(race.ranking()) | set(race.failures)
    while batch := race.next_round():
        # Any first sample may hide a compilation, however quick the ones before it were.
        largest = len(batch) if tried else max(_SMALL_PIECE, len(batch) // _FIRST_ROUND_PIECES)
        size = 1 if seconds_each is None else largest
        done = 0
        while done < len(batch):
            left_s = time_left_s()
            if left_s <= 0 and len(tried) > len(race.failures):
                return False
            if seconds_each is not None and left_s <= 2 * size * seconds_each:
                size = max(int(left_s / (2 * seconds_each)), 1) if left_s > 0 else 1
            piece = [index for index in batch[done : done + size] if index not in race.failures]
            done += size
            if piece:
                race.record(piece, sample(list(piece)))
                tried.update(piece)
                seconds_each = (left_s - time_left_s()) / len(piece)
            size = min(2 * size, largest)
    return True
