"""Every rank's warnings, shown by rank 0, each once."""

import logging
import os
from typing import Any

from disttune.cli.terminal import say
from disttune.comm import Address, DistributedError, Mailbox
from disttune.log import logger

_ADDRESS = ("command", "log")


class WarningRelay(logging.Handler):
    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__()
        self._mailbox, self._process = mailbox, os.getpid()
        self._shown: set[str] = set()
        mailbox.listen(_ADDRESS, self._hear)

    def __enter__(self) -> None:
        logger.addHandler(self)
        logger.propagate = False

    def __exit__(self, *_: object) -> None:
        logger.removeHandler(self)
        logger.propagate = True

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # Notes on waiting must come from the rank itself, as it may be rank 0 that is stuck.
        # A forked child must leave its parent's connections alone.
        if (
            self._mailbox.rank == 0
            or (record.levelno < logging.WARNING and record.module == "mailbox")
            or os.getpid() != self._process
        ):
            self._show(message)
            return
        try:
            self._mailbox.send([0], _ADDRESS, message)
        except DistributedError:
            self._show(message)

    def _hear(self, address: Address, sender: int, message: Any) -> None:
        self._show(message)

    def _show(self, message: str) -> None:
        if message not in self._shown:
            self._shown.add(message)
            say(message)
