"""What has happened in this process, or under a command in any of its workers. A fact is an empty file there."""

import os
from pathlib import Path

from disttune import startup
from disttune.kernels.claims import digest

_own: set[str] = set()


def note(fact: str) -> bool:
    """Returns whether it is news."""
    if fact in _own:
        return False
    _own.add(fact)
    try:
        if (path := _path_of(fact)) is not None:
            path.touch(exist_ok=False)
    except OSError as error:  # or else the command has ended
        return not isinstance(error, FileExistsError)
    return True


def is_noted(fact: str) -> bool:
    return fact in _own or ((path := _path_of(fact)) is not None and os.path.exists(path))


def _path_of(fact: str) -> Path | None:
    return None if startup.job is None else Path(startup.job.folder, f"{digest(fact)}.fact")
