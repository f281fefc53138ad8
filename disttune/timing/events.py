"""CUDA events as a timer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from disttune.collector import gc_paused
from disttune.timing.base import Before, DeviceLostError, Launch, Timer, current_device, raise_if_lost
from disttune.timing.flush import L2Flush
from disttune.timing.gate import Gate, make_gate
from disttune.timing.graphs import Graphs
from disttune.timing.locks import gpu_lock
from disttune.timing.messages import brief, warn_once

Span = tuple[torch.cuda.Event, torch.cuda.Event]

# Events outlive timers, which are made for every bucket. They take no device memory.
_idle_spans: defaultdict[torch.device, list[Span]] = defaultdict(list)
_MAX_IDLE_SPANS = 4096
_REHEARSE_BELOW_US = 100.0  # fetching a kernel's code takes under 1 µs, which is lost in a longer launch


class EventTimer(Timer):
    """Device time of a launch on the current stream. A round is queued behind gates, and waited for once."""

    def __init__(
        self,
        device: torch.device,
        *,
        cold_l2: bool,
        graph: bool,
        lockstep: bool = False,
        flush_bytes: int | None = None,
        rehearse: bool = False,
    ) -> None:
        super().__init__(lockstep=lockstep)
        self._device = current_device() if device.index is None else device
        self._cold_l2 = cold_l2
        self._flush_bytes = flush_bytes
        self._graphs = Graphs(self._device) if graph else None
        self._flush: L2Flush | None = None
        self._gate: Gate | None = None
        self._rehearse = rehearse and not lockstep
        self._short: set[Launch] = set()

    @property
    def graph(self) -> bool:
        return self._graphs is not None

    @graph.setter
    def graph(self, value: bool) -> None:
        if value and self._graphs is None:
            raise ValueError("graph can be switched off, but not on")
        if not value and self._graphs is not None:
            self._graphs.free()
            self._graphs = None

    def describe(self) -> dict[str, Any]:
        return {"name": "cuda_graph" if self.graph else "cuda_event", "cold_l2": self._cold_l2}

    def close(self) -> None:
        self._flush = None
        self._short.clear()
        if self._graphs is not None:
            self._graphs.free()

    def first_launch(self, launch: Launch, before: Before | None = None) -> Exception | None:
        with torch.cuda.device(self._device):
            raise_if_lost(self._device, ())  # damage done earlier isn't this launch's
            error = self._run_untimed(launch, launch, before)
            if error is None and self._graphs is not None and launch not in self._graphs:
                return self._capture(self._graphs, launch, before)
            return error

    def sample(self, batch: Sequence[Launch], before: Before | None = None) -> list[float | Exception]:
        failed: dict[Launch, Exception] = {}
        for launch in dict.fromkeys(batch):
            lacks_graph = self._graphs is not None and launch not in self._graphs
            if lacks_graph and (error := self.first_launch(launch, before)) is not None:
                failed[launch] = error
        results = iter(self._time_round([launch for launch in batch if launch not in failed], before))
        samples = [failed[launch] if launch in failed else next(results) for launch in batch]
        if self._rehearse:
            timed = zip(batch, samples, strict=True)
            self._short.update(launch for launch, us in timed if isinstance(us, float) and us < _REHEARSE_BELOW_US)
        return samples

    def _run_untimed(self, launch: Launch, run: Launch, before: Before | None) -> Exception | None:
        if before is not None:
            before()
        try:
            run()
            torch.cuda.synchronize(self._device)
        except Exception as error:
            raise_if_lost(self._device, [launch], wait=not self.lockstep)
            return self._failure(error)
        return None

    def _capture(self, graphs: Graphs, launch: Launch, before: Before | None) -> Exception | None:
        try:
            graphs.capture(launch)
        except Exception as error:
            raise_if_lost(self._device, [launch])
            warn_once(
                "A tactic can't be captured in a CUDA graph (%s), so it and its rivals are timed with plain events.",
                brief(error),
            )
        else:
            # The first replay uploads the graph, and is slow. In lockstep, a rank whose capture failed would miss it.
            return None if self.lockstep else self._run_untimed(launch, graphs[launch].replay, before)
        self.graph = False
        return None

    def _time_round(self, batch: Sequence[Launch], before: Before | None) -> list[float | Exception]:
        if not batch:
            return []
        lock = nullcontext() if self.lockstep else gpu_lock(self._device)
        with torch.cuda.device(self._device), _borrow_spans(self._device, len(batch)) as spans:
            gate = self._gate = self._gate or make_gate(self._device, lockstep=self.lockstep)
            if self._cold_l2 and self._flush is None:
                self._flush = L2Flush(self._device, self._flush_bytes)
            tickets: list[int] = []
            with lock, gc_paused():
                try:
                    errors = self._queue(batch, before, spans, gate, tickets)
                    torch.cuda.synchronize(self._device)
                except DeviceLostError:
                    raise
                except Exception:
                    self._raise_if_lost(batch, gate, tickets)
                    raise
            return [
                start.elapsed_time(end) * 1e3 if error is None else error
                for error, (start, end) in zip(errors, spans, strict=True)
            ]

    def _queue(
        self, batch: Sequence[Launch], before: Before | None, spans: list[Span], gate: Gate, tickets: list[int]
    ) -> list[Exception | None]:
        """Queue a round, noting in `tickets` the gate that each launch stands behind."""
        stream = torch.cuda.current_stream(self._device)
        errors: list[Exception | None] = [None] * len(batch)
        try:
            for position, (launch, (start, end)) in enumerate(zip(batch, spans, strict=True)):
                run = launch if self._graphs is None else self._graphs[launch].replay
                if before is not None:
                    before()
                gate.hold(stream)
                tickets.append(gate.ticket)
                if launch in self._short:
                    with suppress(Exception):  # the timed launch reports it
                        run()
                if self._flush is not None:
                    self._flush(stream)
                start.record(stream)
                try:
                    run()
                except Exception as error:
                    # If the context is ruined, the next CUDA call raises too, and this result is never seen.
                    errors[position] = self._failure(error)
                end.record(stream)
                gate.queued()
        finally:
            gate.release()
        return errors

    def _raise_if_lost(self, batch: Sequence[Launch], gate: Gate, tickets: list[int]) -> None:
        # The device stopped between the last gate that it reached and the next. Lazy, so as to look after the wait.
        suspects = (launch for launch, ticket in zip(batch, tickets, strict=False) if ticket == gate.reached)
        try:
            raise_if_lost(self._device, suspects, wait=not self.lockstep)
        except DeviceLostError as error:
            error.suspects = error.suspects or tuple(dict.fromkeys(batch[: len(tickets)]))
            raise


@contextmanager
def _borrow_spans(device: torch.device, count: int) -> Iterator[list[Span]]:
    idle = _idle_spans[device]
    spans = []
    for _ in range(count):
        try:
            spans.append(idle.pop())
        except IndexError:
            spans.append((torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
    yield spans
    idle.extend(spans[: max(_MAX_IDLE_SPANS - len(idle), 0)])
