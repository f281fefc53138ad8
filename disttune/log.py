"""The package's logger, and warnings that are said once."""

import logging
from collections.abc import Hashable

logger = logging.getLogger("disttune")


class Notices:
    """Says each topic once. Bounded, because topics can come from the shapes of live traffic."""

    LIMIT = 4096

    def __init__(self) -> None:
        self._said: set[Hashable] = set()

    def is_new(self, topic: Hashable) -> bool:
        return topic not in self._said and len(self._said) < self.LIMIT

    def warn(self, topic: Hashable, message: str, *args: object) -> None:
        if self.is_new(topic):
            self._said.add(topic)
            logger.warning(message, *args)

    def said(self, topic: Hashable) -> None:
        """Another message has covered `topic`."""
        self._said.add(topic)

    def clear(self) -> None:
        self._said.clear()


def describe_error(error: BaseException, limit: int = 400) -> str:
    """One line with the error's type and message."""
    try:
        message = " ".join(str(error).split())
    except Exception:
        message = ""
    if len(message) > limit:
        message = f"{message[: limit // 2]} … {message[-limit // 2 :]}"
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
