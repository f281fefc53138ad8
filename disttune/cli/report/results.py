"""An entry with its finalists, named as the page shows them."""

from collections.abc import Iterable
from typing import NamedTuple

from disttune.cache import Entry, Trial
from disttune.cache.pins import name_among
from disttune.cli.rows import pick_text


class Finalist(NamedTuple):
    name: str
    is_default: bool
    time_us: float | None
    margin_us: float | None
    samples: int | None
    rank_us: dict[int, float]


class Result(NamedTuple):
    entry: Entry
    finalists: list[Finalist]  # the pick is always there, and first

    @property
    def pick(self) -> Finalist:
        return self.finalists[0]

    @property
    def gain(self) -> float | None:
        return self.entry.evidence.gain

    @property
    def is_unfinished(self) -> bool:
        return not self.entry.complete and not self.entry.pin

    @property
    def is_unverified(self) -> bool:
        return self.entry.evidence.verified is False and not self.entry.pin


def read_result(entry: Entry) -> Result:
    """Under a pin, the pick is the pinned tactic, which has a time only if it was a finalist."""
    evidence = entry.evidence
    tactic = -1 if entry.tactic in evidence.named_default else entry.tactic
    runner = name_among(entry.runner, entry.key.runners)
    picks = (trial for trial in evidence.finalists if trial.tactic == tactic and trial.runner in (runner, entry.runner))
    pick = next(picks, None) or Trial(evidence.data | {"runner": runner, "tactic": tactic})
    trials = [pick, *(trial for trial in evidence.finalists if trial is not pick)]
    finalists = [
        Finalist(name_of(entry, t), t.tactic == -1, t.time_us, t.margin_us, t.samples, t.rank_us) for t in trials
    ]
    return Result(entry, finalists)


def name_of(entry: Entry, trial: Trial) -> str:
    return pick_text(entry._replace(runner=trial.runner, tactic=trial.tactic, pin=None))


def searches(results: Iterable[Result]) -> list[Result]:
    """One result for each search. Ranks that differ in shape or device get an entry each, with the same evidence."""
    return list({_search(result.entry): result for result in results}.values())


def _search(entry: Entry) -> object:
    return (entry.key.op, entry.tuning_id) if entry.parts > 1 else entry.storage_key
