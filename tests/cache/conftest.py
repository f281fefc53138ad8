import errno
import fcntl
import logging

import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.json"


@pytest.fixture
def warnings():
    """The messages that have been logged so far."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("disttune").addHandler(handler)
    yield messages
    logging.getLogger("disttune").removeHandler(handler)


@pytest.fixture
def no_locks(monkeypatch):
    def refuse(fd, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
