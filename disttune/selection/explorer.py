"""One rank's side of an exploration: it takes candidates as it has room for them, and times each in every bucket.

Only one bucket is open at a time, so memory peaks as in a plain race. The rank goes round the buckets, and at each
visit launches the candidates that wait there. One that needs a compilation is passed over until that has ended.
"""

import contextlib
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from disttune.measure import progress
from disttune.measure.budget import Deadline, now_s
from disttune.measure.reports import Failure, Look
from disttune.selection.participant import Participant
from disttune.selection.scheduler import SLOW_LAUNCH_S
from disttune.serving.call import Candidate
from disttune.spec.space import Bucket
from disttune.timing.compiling import Launches, most_threads

GUIDED_BATCH = 16  # more at a time, and too many are proposed without the others' results
_LIST_BATCH = 256
_OVERHEAD = 0.2  # the share of the time that opening buckets and asking for work may take
_BACKLOG = 3  # candidates in hand, for each thread that compiles
_DELAYED = 3.15  # one sample can be this many times too slow
_CHEAP_SHARE = 0.001  # of the budget, for one sample
_CLEAR_LEAD = 0.95
_ALIKE, _ALIKE_IN_A_ROW = 1.15, 4

Work = dict[Candidate, list[Bucket]]


class Question(NamedTuple):
    looks: list[Look]
    wanted: int  # more candidates
    launch_s: float  # the mean time that a candidate's first launch has taken, with its compilation
    compiles_again: bool  # a candidate that it has launched has needed more compiling, for another size
    shares_kernels: bool  # they are Triton's, which other ranks can load
    is_awaited: bool


class Answer(NamedTuple):
    work: Work
    left_s: float
    best_us: dict[Bucket, float]
    has_stalled: bool = False  # so what is still compiling isn't worth the wait


class Rules(NamedTuple):
    is_guided: bool
    budget_s: float

    def is_cheap(self, time_us: float) -> bool:
        return time_us / 1e6 <= _CHEAP_SHARE * self.budget_s

    def wants_second_sample(self, time_us: float, best_us: float) -> bool:
        """A tight budget goes to new candidates. A leader that was only lucky loses the final race anyway."""
        return time_us < _DELAYED * best_us and self.is_cheap(time_us)

    def wants_check(self, time_us: float, best_us: float) -> bool:
        """A candidate that is fast because it is wrong would draw a guided search to others of its kind."""
        return self.is_guided and time_us < _CLEAR_LEAD * best_us


def explore(participant: Participant, buckets: Sequence[Bucket], rules: Rules) -> None:
    stateless = participant.call.names if participant.call.traits.is_foreign else ()
    launches = Launches[Candidate](most_threads(), lambda c: c.runner, stateless, forks=rules.is_guided)
    with contextlib.closing(launches):
        _Explorer(participant, buckets, rules, launches).run()


def reopen(participant: Participant, bucket: Bucket, candidates: Sequence[Candidate]) -> list[Candidate] | Failure:
    """Returns those of `candidates` that this rank lists there."""
    if not participant.is_open(bucket) and isinstance(failure := participant.open(bucket), Failure):
        return failure
    return participant.evaluator.admit(candidates)


class _Explorer:
    def __init__(
        self, participant: Participant, buckets: Sequence[Bucket], rules: Rules, launches: Launches[Candidate]
    ) -> None:
        self._participant, self._rules, self._launches = participant, rules, launches
        self._buckets = deque(sorted(buckets, key=lambda bucket: not participant.is_open(bucket)))
        self._waiting: Work = {}
        self._looks: list[Look] = []  # not yet reported
        self._best_us: dict[Bucket, float] = {}
        self._deadline = Deadline(math.inf)
        self._visited: set[Bucket] = set()
        self._started_s, self._overhead_s, self._asked = now_s(), 0.0, 0
        self._taken_at: dict[Candidate, float] = {}  # of those that have yet to be launched
        self._launched, self._launch_s, self._finished, self._timed = 0, 0.0, 0, 0
        self._compiles_again = False
        self._alike_us: deque[float] = deque(maxlen=_ALIKE_IN_A_ROW)  # first launches that took as long as a sample

    def run(self) -> None:
        while True:
            if wanted := self._room():
                self._exchange(wanted)
            if not self._waiting or self._is_out_of_time():
                break
            ready = [candidate for candidate in self._waiting if not self._launches.is_compiling(candidate)]
            if not ready:
                self._launches.wait()
                continue
            due = {bucket for candidate in ready for bucket in self._waiting[candidate]}
            while self._buckets[0] not in due:
                self._buckets.rotate(-1)
            bucket = self._buckets[0]
            self._visit(bucket, [candidate for candidate in ready if bucket in self._waiting[candidate]])
            # New candidates keep coming while others compile, and mustn't hold the rank in one bucket.
            if self._launches.has_deferred:
                self._buckets.rotate(-1)
        self._exchange(0)

    def _is_out_of_time(self) -> bool:
        """Not before one result, or a rerun might never get further."""
        return self._deadline.passed() and self._timed > 0

    def _mean_launch_s(self) -> float:
        return self._launch_s / max(self._launched, 1)

    def _room(self) -> int:
        if self._launches.has_deferred:
            threads = self._launches.threads
            unlaunched = sum(c in self._taken_at or self._launches.is_compiling(c) for c in self._waiting)
            return max(min(threads + threads // 4 - unlaunched, _BACKLOG * threads - len(self._waiting)), 0)
        if self._waiting or not self._finished:
            return int(not self._waiting)
        each_s = max(now_s() - self._started_s - self._overhead_s, 1e-9) / self._finished
        worth = self._overhead_s / self._asked / (_OVERHEAD * each_s)
        most = GUIDED_BATCH if self._rules.is_guided else _LIST_BATCH
        return max(int(min(worth, most, self._finished, self._deadline.left_s / (2 * each_s))), 1)

    def _exchange(self, wanted: int) -> None:
        participant, started_s = self._participant, now_s()
        looks, self._looks = self._looks, []
        participant.looks += looks
        costs = self._mean_launch_s(), self._compiles_again, self._launches.has_deferred
        answer: Answer = participant.service.ask(Question(looks, wanted, *costs, participant.is_awaited()))
        self._deadline, self._best_us = Deadline(answer.left_s), answer.best_us
        self._waiting.update(answer.work)
        self._taken_at.update(dict.fromkeys(answer.work, math.inf))
        if answer.has_stalled:
            for candidate in list(filter(self._launches.is_compiling, self._waiting)):
                del self._waiting[candidate]
                self._launches.forget(candidate)
        self._overhead_s, self._asked = self._overhead_s + now_s() - started_s, self._asked + 1

    def _visit(self, bucket: Bucket, candidates: list[Candidate]) -> None:
        if failure := self._open(bucket, candidates):
            self._report(bucket, dict.fromkeys(candidates, failure))
            return
        evaluator, first_us = self._participant.evaluator, dict[Candidate, float]()
        for candidate in candidates:
            if first_us and self._deadline.passed():
                break
            progress.listener.pause()  # now, as this launch may count as a sample
            started_s = now_s()
            if is_new := candidate in self._taken_at:
                self._taken_at[candidate] = min(self._taken_at[candidate], started_s)
            results = evaluator.try_first_launch(candidate, self._launches)
            if not is_new and (not results or now_s() - started_s > max(SLOW_LAUNCH_S, self._mean_launch_s() / 2)):
                self._compiles_again = True
            for failure in results:
                if is_new:
                    self._launched += 1
                    self._launch_s += now_s() - self._taken_at.pop(candidate)
                if failure is None:
                    first_us[candidate] = (now_s() - started_s) * 1e6
                else:
                    self._report(bucket, {candidate: failure})
        self._report(bucket, self._checked(bucket, self._timed_after(bucket, first_us)))

    def _open(self, bucket: Bucket, candidates: list[Candidate]) -> Failure | None:
        participant, started_s = self._participant, now_s()
        was_open = participant.is_open(bucket)
        if isinstance(failure := reopen(participant, bucket, candidates), Failure):
            return failure
        if not was_open or bucket not in self._visited:
            listed = participant.evaluator.listing.tactics
            if failure_to_prepare := participant.prepare(dict.fromkeys(candidate.runner for candidate in listed)):
                participant.close()
                return failure_to_prepare
        self._overhead_s += now_s() - started_s
        if bucket not in self._visited:
            self._visited.add(bucket)
            self._launches.note_memory()
            # As in a race, the default runs first: it is the reference, and may set up what the others use.
            for fallback in filter(lambda c: c.is_fallback, participant.evaluator.listing.tactics):
                participant.evaluator.try_first_launch(fallback, self._launches, may_defer=False)
        started_s = now_s()
        participant.evaluator.get_ready()
        self._overhead_s += now_s() - started_s
        self._launches.note_memory()
        return None

    def _timed_after(self, bucket: Bucket, first_us: dict[Candidate, float]) -> dict[Candidate, float | Failure]:
        """Where first launches have shown that they set nothing up, a tight budget lets one count as a sample."""
        is_trusted = len(self._alike_us) == _ALIKE_IN_A_ROW
        usual = (min(self._alike_us) / _ALIKE, max(self._alike_us) * _ALIKE) if is_trusted else (0, 0)
        outcomes: dict[Candidate, float | Failure] = {
            c: us for c, us in first_us.items() if usual[0] < us < usual[1] and not self._rules.is_cheap(us)
        }
        sampled = self._sample([candidate for candidate in first_us if candidate not in outcomes])
        times_us = {c: outcome for c, outcome in sampled.items() if not isinstance(outcome, Failure)}
        for candidate, time_us in times_us.items():
            if first_us[candidate] < _ALIKE * time_us:
                self._alike_us.append(first_us[candidate])
            else:
                self._alike_us.clear()
        best_us = min([self._best_us.get(bucket, math.inf), *times_us.values()])
        again = [c for c, time_us in times_us.items() if self._rules.wants_second_sample(time_us, best_us)]
        for candidate, second in self._sample(again).items():
            sampled[candidate] = second if isinstance(second, Failure) else min(second, times_us[candidate])
        return outcomes | sampled

    def _sample(self, batch: list[Candidate]) -> dict[Candidate, float | Failure]:
        return dict(zip(batch, self._participant.sample(batch, graph=True), strict=True)) if batch else {}

    def _checked(self, bucket: Bucket, outcomes: dict[Candidate, float | Failure]) -> dict[Candidate, float | Failure]:
        times_us = {c: outcome for c, outcome in outcomes.items() if not isinstance(outcome, Failure)}
        best_us = self._best_us.get(bucket, math.inf)
        for candidate in sorted(times_us, key=times_us.__getitem__):
            is_due = self._rules.wants_check(times_us[candidate], best_us) and not self._deadline.passed()
            if not is_due or (failure := self._participant.evaluator.mismatch(candidate)) is None:
                self._best_us[bucket] = min(best_us, times_us[candidate])
                break
            outcomes[candidate] = failure
        return outcomes

    def _report(self, bucket: Bucket, outcomes: dict[Candidate, float | Failure]) -> None:
        for candidate, outcome in outcomes.items():
            self._looks.append(Look(candidate, bucket, outcome))
            self._timed += 1
            self._launches.forget(candidate)
            self._taken_at.pop(candidate, None)
            self._waiting[candidate].remove(bucket)
            if not self._waiting[candidate]:
                del self._waiting[candidate]
                self._finished += 1
