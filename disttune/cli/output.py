"""Plain tables and lines on stdout. rich's tables take a millisecond a row, and a cache can have 500,000."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence

from rich.cells import cell_len

from disttune.cache.text import one_line
from disttune.cli.terminal import UsageError, is_terminal

_WIDEST_COLUMN = 100  # a longer cell pushes only its own row out of line


class Heading(str):
    """A line that is bold on a terminal."""


def cells_of(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def table(names: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()) -> Iterator[str]:
    """Its lines, without the columns that are empty. Nothing is cut or wrapped, so a cell can be copied."""
    columns = []
    for name, *cells in zip(names, *rows, strict=True):
        if any(cells):
            cells = [one_line(cell) for cell in (name, *cells)]
            sizes = list(map(cells_of, cells))
            width = max(size for size in sizes if size <= _WIDEST_COLUMN)
            padded = ((cell, " " * (width - size)) for cell, size in zip(cells, sizes, strict=True))
            columns.append([gap + cell if name in right else cell + gap for cell, gap in padded])
    return ("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def write_lines(lines: Iterable[str]) -> None:
    """Each stays one line of text, whatever it holds. A reader that has gone, as `head` does, is no error."""
    if sys.stdout is None:
        return
    # Open MPI makes a rank's stdout a terminal even when the job's output goes to a log, but not its stderr.
    is_styled = is_terminal(sys.stdout) and is_terminal(sys.stderr) and os.environ.get("TERM") != "dumb"
    forms: dict[type, str] = {Heading: "\x1b[1m{}\x1b[0m\n"} if is_styled else {}
    text = "".join(forms.get(type(line), "{}\n").format(one_line(line)) for line in lines)
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        # Python flushes again at exit, and would complain.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise UsageError(f"the output can't be written: {error.strerror or error}") from error
