"""The progress of tuning, on stderr.

The thread that tunes draws it, between launches. Another thread draws only once a step has lasted a second. Until then
it sleeps in the kernel, so it never asks for the GIL during a shorter sample.
"""

import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from disttune.cache.text import counted, one_line
from disttune.cli.job.tally import Counts, Tally
from disttune.cli.rows import duration_text, tactic_words
from disttune.cli.terminal import PREFIX, say, width_of, wrapped
from disttune.measure.progress import LAUNCHING, TIMING, Listener

if TYPE_CHECKING:
    from disttune.measure.budget import Deadline
    from disttune.measure.reports import Look
    from disttune.serving.call import Call, Candidate

_BAR_WIDTH = 10
_DRAW_EVERY_S = 0.25
_LINE_EVERY_S = 3.0
_LONG_STEP_S = 3.0  # after which the display names it
_LONG_UNSEEN_STEP_S = 10.0  # the same, for a rank that has no display


@dataclass
class _Step:
    doing: str
    candidates: Sequence["Candidate"]
    since: float = field(default_factory=time.monotonic)
    done: int = 0
    said_at_s: float = 0.0


class Progress(Listener):
    """Redrawn on a terminal, and a line every few seconds elsewhere. Ranks after the first only name a long step."""

    def __init__(self, rank: int = 0, *, may_redraw: bool = True) -> None:
        self.rank, self._may_redraw = rank, may_redraw  # several workers would draw over each other
        self._console = Console(file=sys.stderr)
        self._live: Live | None = None
        self._tally: Tally | None = None
        self._step: _Step | None = None
        self._nested = 0
        self._drawn_at = self._line_at = -math.inf
        self._lock, self._process = threading.RLock(), os.getpid()
        # A child that is forked in the middle of a drawing would find the stream locked for ever.
        release = self._lock.release
        os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)

    @property
    def _current(self) -> Tally | None:
        """An op that is tuned inside a tactic is part of that tactic's step."""
        return None if self._nested else self._tally

    @functools.cached_property
    def _set_alarm(self) -> Callable[[int], object]:
        return _alarm(self._draw)

    @contextlib.contextmanager
    def working(self, call: "Call") -> Iterator[None]:
        is_nested = self._tally is not None or os.getpid() != self._process
        self._nested += is_nested
        if not is_nested:
            compiles = call.traits.is_foreign or call.device.type == "cuda"
            self._tally = Tally(call.op, compiles=compiles, has_several_runners=len(call.runners) > 1)
            self._drawn_at = self._line_at = time.monotonic()
            self._set_alarm(1)
        try:
            yield
        finally:
            self._nested -= is_nested
            if not is_nested:
                self.close()

    def reached(self, done: int, total: int, deadline: "Deadline") -> None:
        if (tally := self._current) is not None:
            tally.reach(done, total, deadline)
            if done == total and self.rank == 0:
                self.close()
                say(self._heading(tally))

    def expect(self, candidates: Iterable["Candidate"], among: int = 0) -> None:
        if (tally := self._current) is not None:
            if among:
                tally.counts.expected, tally.counts.among = set(), among
            tally.counts.expected.update(candidates)

    def exploring(self, total: int | None) -> None:
        if (tally := self._current) is not None:
            tally.counts = Counts(explores=True, limit=total)

    def explored(self, looks: Iterable["Look"]) -> None:
        if (tally := self._current) is not None:
            tally.counts.note_looks(looks)

    @contextlib.contextmanager
    def step(self, doing: str, candidates: Sequence["Candidate"]) -> Iterator[None]:
        if (tally := self._current) is None:
            yield
            return
        outer, self._step = self._step, _Step(doing, candidates)
        tally.counts.samples_due = len(candidates) if doing == TIMING else 0
        try:
            self.pause()
            yield
        finally:
            self._step = outer
        if doing == LAUNCHING:  # and it wasn't abandoned for a compilation
            tally.counts.note_launch(*candidates)

    def sampled(self, outcomes: Sequence[object]) -> None:
        tally, step = self._current, self._step
        if tally is not None and step is not None and step.doing == TIMING:
            now, new = time.monotonic(), slice(step.done, len(outcomes))
            tally.counts.note_samples(step.candidates[new], outcomes[new], now - step.since)
            tally.counts.samples_due = len(step.candidates) - len(outcomes)
            step.done, step.since, step.said_at_s = len(outcomes), now, 0.0
        self.pause()

    def pause(self) -> None:
        if self._tally is not None and time.monotonic() - self._drawn_at >= _DRAW_EVERY_S:
            self._draw()

    def close(self) -> None:
        """Any thread may call."""
        with self._lock:
            if self._tally is not None and os.getpid() == self._process:
                self._set_alarm(0)
                live, self._live, self._tally = self._live, None, None
                if live is not None:
                    with contextlib.suppress(OSError, ValueError):
                        live.stop()

    def _draw(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):  # the terminal has gone, or the script has closed it
            if (tally := self._tally) is None or os.getpid() != self._process:
                return
            self._set_alarm(1)
            self._drawn_at = now = time.monotonic()
            if self.rank:
                if (step := self._step) and now - step.since >= max(_LONG_UNSEEN_STEP_S, 2 * step.said_at_s):
                    step.said_at_s = now - step.since
                    say(f"rank {self.rank} tunes {one_line(tally.op)}, and is {self._long_step(tally)}")
            elif self._may_redraw and self._console.is_terminal:
                self._redraw(self._lines(tally))
            elif now - self._line_at >= _LINE_EVERY_S:
                self._line_at = now
                heading, *details = self._lines(tally)
                say("\n".join(wrapped("; ".join([heading, *details]), width_of(sys.stderr) - len(PREFIX))))

    def _redraw(self, lines: list[str]) -> None:
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
        heading, *details = lines
        self._live.update(Text("\n  ".join([PREFIX + heading, *details])), refresh=True)

    def _lines(self, tally: Tally) -> list[str]:
        counts, parts = tally.counts, []
        if counts.launched or counts.total:
            of = "" if counts.total is None else f"/{counts.total:,}"
            share = f" (rank 0's share of {counts.among:,})" if counts.among else ""
            launched = "compiled" if tally.compiles else "launched"
            parts.append(f"{launched} {len(counts.launched):,}{of}, timed {len(counts.timed):,}{of}{share}")
        if (left_s := tally.left_s()) is not None and left_s >= 1:
            parts.append(f"about {left_s:.0f} s left" if left_s < 120 else f"about {left_s / 60:.0f} min left")
        size = f" at size {'x'.join(map(str, counts.bucket))}" if counts.bucket else ""
        best = counts.best and f"best so far{size}: {duration_text(counts.best[0])} with {_name(counts.best[1], tally)}"
        return list(filter(None, [self._heading(tally), ", ".join(parts), best, self._long_step(tally)]))

    def _heading(self, tally: Tally) -> str:
        # With its module, a library's kernel would fill the line.
        name = one_line(tally.op.rpartition(".")[2] if tally.op.startswith("triton::") else tally.op)
        full, empty = ("━", "·") if self._console.encoding.startswith("utf") else ("#", ".")
        filled = _BAR_WIDTH * tally.done // max(tally.buckets, 1)
        buckets = f"{tally.done}/{tally.buckets} buckets" if tally.buckets else "checking its buckets"
        bar = (full * filled).ljust(_BAR_WIDTH, empty)
        return f"{name} {bar} {buckets}, {time.monotonic() - tally.started_at:.1f} s"

    def _long_step(self, tally: Tally) -> str | None:
        if (step := self._step) is None or (lasted_s := time.monotonic() - step.since) < _LONG_STEP_S:
            return None
        # A GPU runs a round's launches back to back, so only a host timer knows which one it is in.
        left = list(dict.fromkeys(step.candidates[step.done : step.done + 1] if step.done else step.candidates))
        if not left:
            return None
        others = f" and {counted(len(left) - 1, 'other')}" if len(left) > 1 else ""
        doing = "compiling or launching" if step.doing == LAUNCHING and tally.compiles else step.doing
        return f"still {doing} {_name(left[0], tally)}{others}, after {lasted_s:.0f} s"


def _name(candidate: "Candidate", tally: Tally) -> str:
    tactic = "the default" if candidate.is_fallback else tactic_words(candidate.tactic)
    tactic = f"tactic {tactic}" if tactic.isdecimal() else tactic
    return one_line(f"{tactic} of {candidate.runner}" if tally.has_several_runners else tactic)


def _alarm(ring: Callable[[], None]) -> Callable[[int], object]:
    """Returns what sets it to so many seconds from now, or off for 0. Unlike with an `Event`, that wakes no thread."""
    libc = ctypes.CDLL(None)
    timer = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC)

    def wait() -> None:
        with contextlib.suppress(OSError):  # the script has closed it
            while os.read(timer, 8):
                ring()

    threading.Thread(target=wait, name="disttune-progress", daemon=True).start()
    return lambda seconds: libc.timerfd_settime(timer, 0, (ctypes.c_long * 4)(0, 0, seconds, 0), None)
