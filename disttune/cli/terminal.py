"""Messages. Names and errors come from users, so they are shown as text and never interpreted."""

import contextlib
import os
import re
import sys
import time
from typing import TextIO

from disttune.cache.text import one_line
from disttune.comm import DistributedError
from disttune.comm.launcher import detect_launch

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UsageError(Exception):
    pass


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str) -> None:
    # One write, so that the lines of several ranks don't mix.
    write(sys.stderr, f"disttune: {printable(message)}\n")


def write(stream: TextIO | None, text: str) -> None:
    """A stream that is closed, or whose reader has gone, loses the text. The job goes on."""
    if stream is None:
        return
    with contextlib.suppress(ValueError):
        try:
            stream.write(text)
            stream.flush()
        except OSError:
            # Python flushes again at exit, and would change the status.
            with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def is_terminal(stream: TextIO | None) -> bool:
    with contextlib.suppress(ValueError, AttributeError):
        return stream is not None and stream.isatty()
    return False


def refuse(message: str, status: int = 1) -> int:
    """Report what every rank finds before they have met, once for each host."""
    try:
        speaks = not detect_launch().local_rank
    except DistributedError:
        speaks = True
    if speaks:
        say(one_line(message))
    else:
        time.sleep(1.0)  # a launcher may kill the rank that speaks as soon as another exits
    return status
