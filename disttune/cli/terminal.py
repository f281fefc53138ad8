"""Messages. Names and errors come from users, so they are shown as text and never interpreted."""

import contextlib
import difflib
import os
import re
import sys
import textwrap
import time
from collections.abc import Collection
from typing import TextIO

from disttune.cache.text import one_line
from disttune.comm import DistributedError
from disttune.comm.launcher import detect_launch

PREFIX = "disttune: "
_LOG_WIDTH = 100
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


own_stream: TextIO | None = None  # for our messages, on a rank whose stderr is held back


class UsageError(Exception):
    pass


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(message: str) -> None:
    text, stream = PREFIX + printable(message), own_stream or sys.stderr
    if "\n" not in text and is_terminal(stream):  # a terminal would break words, and a log is searched by lines
        text = "\n".join(wrapped(text, width_of(stream)))
    # One write, so that the lines of several ranks don't mix.
    write(stream, f"{text}\n")


def did_you_mean(typed: str, choices: Collection[str]) -> str:
    """The end of a message about `typed`. Empty if no choice contains it, or is close to it."""
    containing = sorted((choice for choice in choices if len(typed.strip("-")) > 1 and typed in choice), key=len)
    close = containing or difflib.get_close_matches(typed, choices, 1, 0.7)
    return f". Did you mean {close[0]}?" if close else ""


def width_of(stream: TextIO | None) -> int:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return (stream and os.get_terminal_size(stream.fileno()).columns) or _LOG_WIDTH
    return _LOG_WIDTH


def wrapped(text: str, width: int, indent: str = "  ") -> list[str]:
    """Broken only at spaces, so that a name can be copied."""
    if len(text) <= width:
        return [text]
    return textwrap.wrap(text, max(width, 1), subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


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
