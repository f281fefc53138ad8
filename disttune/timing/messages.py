"""Warnings that a process gives only once."""

from disttune.log import Notices

_notices = Notices()


def warn_once(template: str, *args: object) -> None:
    """Log a warning, unless one with the same template has been logged."""
    _notices.warn(template, template, *args)


def brief(error: BaseException) -> str:
    """Describe an error in one line: torch follows CUDA errors with a paragraph of advice."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
