"""The progress bar."""

import contextlib
import math
import sys
import time

from rich.console import Console
from rich.live import Live
from rich.text import Text

from disttune.cache.text import one_line
from disttune.cli.terminal import say

_WIDTH = 24
_LINE_EVERY_S = 2.0


class ProgressBar:
    """Redrawn only between buckets, so that no thread disturbs the timing. Through a pipe, it is a line at a time."""

    def __init__(self, *, may_redraw: bool = True) -> None:
        self._may_redraw = may_redraw  # several workers would draw over each other
        self._console = Console(file=sys.stderr)
        self._live: Live | None = None
        self._started_at = self._shown_at = -math.inf

    def __call__(self, op: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done == 0:
            self._started_at = now
        full, empty = ("━", "·") if self._console.encoding.startswith("utf") else ("#", ".")
        filled = _WIDTH * done // total
        line = f"{op} {full * filled}{empty * (_WIDTH - filled)} {done}/{total} buckets, {now - self._started_at:.1f} s"
        if done == total:
            self.close()
        elif self._may_redraw and self._console.is_terminal:
            with contextlib.suppress(OSError, ValueError):  # the terminal has gone, or the script has closed it
                if self._live is None:
                    self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
                    self._live.start()
                self._live.update(Text(f"disttune: {one_line(line)}"), refresh=True)
            return
        if done == total or now - self._shown_at >= _LINE_EVERY_S:
            self._shown_at = now
            say(one_line(line))

    def close(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            with contextlib.suppress(OSError, ValueError):
                live.stop()
