"""The function from `triton.set_allocator`, which gives kernels their scratch memory, as for tensor descriptors."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

_MODULE = "triton.runtime._allocation"


def current() -> Any:
    """None if this thread has set none."""
    return sys.modules[_MODULE]._allocator.get(None) if _MODULE in sys.modules else None


@contextlib.contextmanager
def using(allocator: Any) -> Iterator[None]:
    variable = importlib.import_module(_MODULE)._allocator
    token = variable.set(allocator)
    try:
        yield
    finally:
        variable.reset(token)
