"""Time limits on tuning."""

import contextlib
import math
import time
from collections.abc import Iterator


def now_s() -> float:
    """The clock that budgets are kept by."""
    return time.monotonic()


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds

    @property
    def left_s(self) -> float:
        return self._at - time.monotonic()

    def passed(self) -> bool:
        return self.left_s <= 0


class Budget:
    """The time that a scope may spend tuning. It is spent from the enclosing scopes' budgets too."""

    def __init__(self, limit_s: float | None, outer: "Budget | None" = None) -> None:
        self._left_s = math.inf if limit_s is None else limit_s
        self._outer = outer
        self._running_since: float | None = None

    @property
    def left_s(self) -> float:
        running_s = 0.0 if self._running_since is None else time.monotonic() - self._running_since
        return min(self._left_s - running_s, self._outer.left_s if self._outer else math.inf)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        if self._running_since is not None:  # an op inside another's tactic
            yield
            return
        self._running_since = started = time.monotonic()
        try:
            with self._outer.spending() if self._outer else contextlib.nullcontext():
                yield
        finally:
            self._running_since = None
            self._left_s -= time.monotonic() - started
