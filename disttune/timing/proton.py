"""Kernel time as Triton's Proton profiler reports it."""

import importlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from disttune.timing.messages import brief

_UNTIMED = "disttune.untimed"


class ProtonProfile:
    """Adds up the time of all kernels but those launched in `untimed()`.

    It marks what to leave out, not what to count, because scopes belong to a thread and would miss autograd's.
    """

    def __init__(self, timer_name: str) -> None:
        self._timer_name = timer_name
        self.total_us = 0.0
        try:
            self._proton = importlib.import_module("triton.profiler")
        except Exception as error:
            raise self._unusable(brief(error)) from error

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Profile the block, which must wait for its kernels, and set `total_us`."""
        with tempfile.TemporaryDirectory(prefix="disttune-proton-") as folder:
            stem = Path(folder) / "profile"
            try:
                session = self._proton.start(str(stem), context="shadow", data="tree")
            except Exception as error:
                raise self._unusable(brief(error)) from error
            if session is None:
                raise self._unusable("Proton is disabled, or already runs this script")
            try:
                yield
            finally:
                self._proton.finalize(session)
            root = json.loads(stem.with_suffix(".hatchet").read_text())[0]
        self.total_us = sum(_total_ns(node) for node in root["children"] if node["frame"]["name"] != _UNTIMED) / 1e3
        if self.total_us == 0:
            raise self._unusable("it saw no kernel: none was launched, or another profiler is attached")

    def untimed(self) -> AbstractContextManager[object]:
        return self._proton.scope(_UNTIMED)

    def _unusable(self, reason: str) -> RuntimeError:
        return RuntimeError(f"timer={self._timer_name!r} can't be used ({reason}). Try timer='event'.")


def _total_ns(node: dict[str, Any]) -> float:
    return node["metrics"].get("time (ns)", 0) + sum(_total_ns(child) for child in node["children"])
