"""Names that one process of a host holds at a time, so that no two compile the same thing or take the same core.

A claim is a socket in Linux's abstract namespace. It leaves no file, and is free once its holders have died.
"""

import contextlib
import errno
import hashlib
import socket
import time
from collections.abc import Iterator

_WAIT_S = 120.0
_POLL_S = 0.01


def try_claim(name: str) -> socket.socket | None:
    """None if another holds it. Closing the socket gives it up."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0disttune-{hashlib.sha256(name.encode()).hexdigest()}")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            claim.close()
            return None
    return claim


@contextlib.contextmanager
def claimed(name: str) -> Iterator[None]:
    """Waits for the holder, but not for ever: doing its work again is better than a hang."""
    deadline = time.monotonic() + _WAIT_S
    while (claim := try_claim(name)) is None and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    with claim or contextlib.nullcontext():
        yield
