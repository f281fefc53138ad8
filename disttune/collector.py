"""Pausing Python's cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Its pauses would land in samples, and it would search a large cache file's containers again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def lasting_imports() -> Iterator[None]:
    """For a process's start. Searching torch's modules for garbage, then and at exit, takes a quarter of its time."""
    with gc_paused():
        yield
        gc.freeze()
