"""What the page's script gets, as JSON data. `assets/data.js` reads it.

Rows are lists, and whatever may repeat is an index into `shared`, which keeps a large cache's page small.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from disttune.cache import StorageKey, Trial, describe_tactic
from disttune.cache.text import bucket_name, counted
from disttune.cache.trials import Trials
from disttune.cli.report.comparisons import Comparison, spread_of
from disttune.cli.report.effects import effects_of
from disttune.cli.report.families import Family, families_of
from disttune.cli.report.results import Finalist, Result, name_of, searches
from disttune.cli.report.stragglers import DeviceRanks
from disttune.cli.report.text import elapsed, visible
from disttune.cli.report.totals import totals_of
from disttune.cli.rows import bucket_text, environment_text, tactic_label

_STYLES = 7  # the series that colour and shape can tell apart
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+(\.\d+)?(e[-+]?\d+)?")


def page_data(
    results: Sequence[Result], comparisons: Mapping[StorageKey, Comparison], devices: list[DeviceRanks]
) -> dict[str, Any]:
    by_op = defaultdict(list)
    for result in results:
        by_op[result.entry.key.op].append(result)
    packer = _Packer(comparisons, devices, name_devices=len({result.entry.environment for result in results}) > 1)
    ops = [packer.op(name, by_op[name]) for name in sorted(by_op, key=_counting_order)]
    return {"ops": ops, "devices": [_ranks_on(device) for device in devices], "shared": packer.shared()}


def _counting_order(name: str) -> tuple[str, str]:
    """`layer2` comes before `layer10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def _ranks_on(device: DeviceRanks) -> dict[str, Any]:
    slow = {straggler.rank for straggler in device.stragglers}
    return {
        "name": visible(environment_text(device.environment)),
        "buckets": device.buckets,
        "ranks": [[s.rank, round(s.ratio, 2), s.buckets, s.slow_buckets, s.rank in slow] for s in device.summaries],
    }


class _Packer:
    def __init__(
        self, comparisons: Mapping[StorageKey, Comparison], devices: list[DeviceRanks], *, name_devices: bool
    ) -> None:
        self._comparisons, self._name_devices = comparisons, name_devices
        self._stragglers = {device.environment: {s.rank for s in device.stragglers} for device in devices}
        self._indexes: dict[Hashable, int] = {}

    def shared(self) -> list[Any]:
        return [visible(value) if isinstance(value, str) else value for value in self._indexes]

    def op(self, name: str, results: Sequence[Result]) -> dict[str, Any]:
        totals, names = totals_of(results), _by_merit(results)
        # A candidate keeps its look in all of an op's plots, where there are enough looks to go round.
        styled = names if len(names) <= _STYLES else None
        name_runners = len({result.entry.key.runners for result in results}) > 1
        return {
            "name": visible(name),
            "buckets": totals.buckets,
            "gain": totals.gain and round(totals.gain, 2),
            "withDefault": totals.with_default,
            "seconds": round(totals.tuning_s, 3),
            "spent": self._share(elapsed(totals.tuning_s) if totals.with_clock else "-"),
            "counts": [totals.failed, totals.rejected, totals.unfinished, totals.unverified, totals.pinned],
            "stragglers": sorted({rank for result in results for rank in self._stragglers_in(result)}),
            "families": [self._family(family, styled, name_runners) for family in families_of(results)],
            "failures": self._failures(results),
        }

    def _share(self, value: Hashable) -> int:
        return self._indexes.setdefault(value, len(self._indexes))

    def _stragglers_in(self, result: Result) -> Iterable[int]:
        comparison = self._comparisons.get(result.entry.storage_key)
        return comparison.slow & self._stragglers.get(result.entry.environment, set()) if comparison else ()

    def _family(self, family: Family, styled: list[str] | None, name_runners: bool) -> list[Any]:
        entry = family.results[0].entry
        terms = (
            bucket_name((), entry.key.inputs, entry.key.options),
            ", ".join(entry.key.runners) if name_runners else "",
            f"collective over {counted(entry.group_size, 'rank')}" if entry.group_size else "",
            environment_text(entry.environment) if self._name_devices else "",
        )
        sizes: Sequence[int | None] = family.sizes or [None] * len(family.results)
        return [
            self._share(family.shapes),
            self._share(" · ".join(filter(None, terms))),
            [self._share(name) for name in styled or _by_merit(family.results)[:_STYLES]],
            [self._row(result, size) for result, size in zip(family.results, sizes, strict=True)],
        ]

    def _row(self, result: Result, size: int | None) -> list[Any]:
        comparison = self._comparisons.get(result.entry.storage_key)
        ranks = None
        if comparison is not None:
            ratios = tuple(round(ratio, 2) for ratio in comparison.ratios.values())
            ranks = [self._share(tuple(comparison.ratios)), self._share(ratios), sorted(comparison.slow)]
        can_be_slow = comparison is not None and not comparison.caveat
        return [
            size,
            result.entry.rank,
            result.gain and round(result.gain, 2),
            self._share(", ".join(_notes(result))),
            self._share(" · ".join(_method(result, comparison))),
            _short(result.entry.evidence.tuning_s, digits=3),
            ranks,
            [self._finalist(finalist, can_be_slow) for finalist in result.finalists],
            *([self._search(trials)] if (trials := result.entry.evidence.trials).rows else []),
        ]

    def _search(self, trials: Trials) -> list[Any]:
        """People count trials from 1."""
        timed = [[row.number + 1, _short(row.time_us)] for row in trials.rows if 0 < row.time_us < math.inf]
        failed = [row.number + 1 for row in trials.rows if row.time_us == math.inf]
        effects = [
            [*map(self._share, (parameter, describe_tactic(best), describe_tactic(worst))), round(ratio, 2)]
            for parameter, best, worst, ratio in effects_of(trials.rows)
        ]
        return [trials.total, timed, failed, effects]

    def _finalist(self, finalist: Finalist, can_be_slow: bool) -> list[Any]:
        times = _short(finalist.time_us), _short(finalist.margin_us)
        packed: list[Any] = [self._share(finalist.name), int(finalist.is_default), *times, finalist.samples]
        if spread := spread_of(finalist):
            packed += [self._share(tuple(spread.rank_us)), [_short(time_us) for time_us in spread.rank_us.values()]]
            packed += [_short(spread.typical_us), sorted(spread.slow) if can_be_slow else []]
        return packed

    def _failures(self, results: Sequence[Result]) -> list[Any]:
        """Grouped by the error, whatever numbers are in its message. Wrong results come first."""
        groups: dict[tuple[str, str], list[tuple[Trial, Result]]] = defaultdict(list)
        for result in searches(results):
            for failure in result.entry.evidence.failures:
                groups[failure.kind, _NUMBER.sub("0", failure.message)].append((failure, result))
        return [
            [
                self._share(group[0][0].kind or "unknown"),
                int(group[0][0].is_rejection),
                [self._failure(failure, result) for failure, result in group],
            ]
            for group in sorted(groups.values(), key=lambda group: (not group[0][0].is_rejection, -len(group)))
        ]

    def _failure(self, failure: Trial, result: Result) -> list[Any]:
        device = result.entry.environment.device if self._name_devices else ""
        name, place = name_of(result.entry, failure), " · ".join(filter(None, (bucket_text(result.entry), device)))
        return [self._share(name), self._share(place), failure.rank, self._share(failure.message)]


def _by_merit(results: Sequence[Result]) -> list[str]:
    """The finalists' names, the most frequent winners first. The default has a look of its own."""
    wins = Counter(result.pick.name for result in results)
    finals = Counter(f.name for result in results for f in result.finalists if not f.is_default)
    return sorted(finals, key=lambda name: (-wins[name], -finals[name]))


def _notes(result: Result) -> Iterable[str]:
    if result.entry.pin:
        yield "pinned"
    if result.is_unfinished:
        yield "unfinished"
    if result.is_unverified:
        yield "unverified"
    if unreadable := result.entry.evidence.unreadable:
        yield f"{counted(unreadable, 'unreadable item')} of evidence"


def _method(result: Result, comparison: Comparison | None) -> Iterable[str]:
    entry, evidence = result.entry, result.entry.evidence
    yield f"strategy {entry.strategy}"
    if evidence.tried is not None and evidence.listed is not None:
        yield f"{evidence.tried:,} of {counted(evidence.listed, 'candidate')} tried"
    if evidence.timer.name:
        yield f"{evidence.timer.name} timer{', cold L2' if evidence.timer.cold_l2 else ''}"
    if evidence.verified:
        yield "verified"
    elif evidence.unverified_because:
        yield f"unverified: {evidence.unverified_because}"
    if result.pick.is_default and not entry.pin and len(result.finalists) > 1:
        yield "the default keeps its place unless another is clearly faster"
    for trial in evidence.set_aside:
        yield f"{tactic_label(entry, trial.tactic)} led here, but lost to the default on fewer rows"
    if entry.parts > 1:
        yield f"one search made {entry.parts:,} entries, and each shows the slowest rank's times"
    if comparison is not None and comparison.caveat:
        yield f"no rank counts as slow here, because {comparison.caveat}"


def _short(value: float | None, digits: int = 4) -> float | None:
    if value is None:
        return None
    rounded = float(f"{value:.{digits}g}")
    return int(rounded) if rounded.is_integer() else rounded
