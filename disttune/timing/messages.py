"""Warnings that a process gives only once."""

import logging

logger = logging.getLogger("disttune")
_said: set[str] = set()


def warn_once(template: str, *args: object) -> None:
    """Log a warning, unless one with the same template has been logged."""
    if template not in _said:
        _said.add(template)
        logger.warning(template, *args)


def brief(error: BaseException) -> str:
    """Describe an error in one line: torch follows CUDA errors with a paragraph of advice."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
