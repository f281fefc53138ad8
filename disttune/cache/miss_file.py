"""The miss log: JSON lines that any number of processes append to. Lines for the same miss add up."""

import codecs
import fcntl
import json
import os
import re
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from disttune.cache.entry import Environment, Key, Shapes
from disttune.cache.errors import CacheError
from disttune.cache.locks import POLL_S, LockableFile

FORMAT = 1
MAX_BYTES = 4 << 20
LOCK_WAIT_S = 1.0

_MARK = "disttune_miss"
_START = f'{{"{_MARK}"'
# A record also starts in mid-line, where a log whose last line was cut short has had another one joined to it.
_BOUNDARY = re.compile(rf"[\r\n\0\ufeff]+|(?={re.escape(_START)})")
_TEXTS = ("op", "inputs", "options", "device", "libraries", "reason", "refused")


class LoggedMiss(NamedTuple):
    key: Key
    environment: Environment  # empty for the misses that a process had no room to tell apart
    group_size: int | None
    shapes: Shapes  # of the largest call
    reason: str
    refused: str  # the `tuning_id` of the bucket's entry, if it had one that the calls couldn't use
    calls: int


def lines_of(misses: Iterable[LoggedMiss]) -> list[bytes]:
    lines = []
    for (op, runners, bucket, inputs, options), (device, libraries), group_size, shapes, *rest in misses:
        reason, refused, calls = rest
        record = {
            _MARK: FORMAT, "op": op, "calls": calls, "shapes": shapes, "bucket": bucket, "inputs": inputs,
            "options": options, "runners": runners, "device": device, "libraries": libraries,
            "group_size": group_size, "reason": reason, "refused": refused,
        }  # fmt: skip
        lines.append(f"{json.dumps(record)}\n".encode())
    return lines


def summed(misses: Iterable[LoggedMiss]) -> list[LoggedMiss]:
    """One for each distinct miss, with its latest reason. The most frequent come first."""
    distinct: dict[tuple[Any, ...], LoggedMiss] = {}
    for miss in misses:
        if (known := distinct.get(miss[:3])) is not None:
            miss = miss._replace(shapes=max(known.shapes, miss.shapes), calls=known.calls + miss.calls)
        distinct[miss[:3]] = miss
    return sorted(distinct.values(), key=lambda miss: (-miss.calls, miss.key, miss.environment, miss.group_size or 0))


def read_misses(path: str) -> tuple[list[LoggedMiss], int]:
    """The misses, summed, and the number of lines that can't be read."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise CacheError(f"{path}: isn't a regular file")
        data = Path(path).read_bytes()
    except OSError as error:
        raise CacheError(f"{path}: the miss log can't be read: {error.strerror}") from None
    misses, unreadable = _parse(data, path)
    if unreadable and not misses and not _is_a_log(data):
        raise CacheError(f"{path}: isn't a miss log. Make one with disttune run --miss-log")
    return misses, unreadable


def append_misses(path: str, misses: Iterable[LoggedMiss]) -> int:
    """Returns how many rare misses were dropped to make room. The file is opened anew, as it may have been rotated."""
    try:
        file = LockableFile(Path(os.path.realpath(path)), os.O_RDWR | os.O_APPEND | os.O_CREAT)
        try:
            return _append(file, b"".join(lines_of(misses)))
        finally:
            file.close()
    except OSError as error:
        raise CacheError(f"{path}: the miss log can't be written: {error.strerror}") from None


def _append(file: LockableFile, data: bytes) -> int:
    if not stat.S_ISREG(os.fstat(file.fd).st_mode):
        raise OSError(0, "it isn't a regular file")
    # Appending alone isn't atomic between the hosts of a network file system.
    deadline = time.monotonic() + LOCK_WAIT_S
    while file.try_lock() is False:
        if time.monotonic() > deadline:
            raise OSError(0, "another process keeps it locked")
        time.sleep(POLL_S)
    if not _is_a_log(os.pread(file.fd, 1 << 16, 0)):
        raise OSError(0, "it holds something other than misses in UTF-8")
    size = os.fstat(file.fd).st_size
    if data and size and os.pread(file.fd, 1, size - 1) != b"\n":
        data = b"\n" + data
    if not data or size + len(data) <= MAX_BYTES:
        file.write(data)
        return 0
    lines = lines_of(_parse(os.pread(file.fd, size, 0) + data, str(file.path))[0])
    room = MAX_BYTES // 2
    kept = [line for line in lines if (room := room - len(line)) >= 0]
    # In place, so that it keeps its owner and its mounts. It is cut last, so that a kill only repeats some lines.
    fcntl.fcntl(file.fd, fcntl.F_SETFL, 0)
    os.lseek(file.fd, 0, os.SEEK_SET)
    file.write(data := b"".join(kept))
    os.ftruncate(file.fd, len(data))
    return len(lines) - len(kept)


def _is_a_log(start: bytes) -> bool:
    start = start.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")
    return f'"{_MARK}":'.encode() in start or _START.encode().startswith(start)


def _parse(data: bytes, path: str) -> tuple[list[LoggedMiss], int]:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    misses, unreadable = [], 0
    for line in filter(str.strip, _BOUNDARY.split(data.decode("utf-16" if is_wide else "utf-8", "replace"))):
        try:
            record = json.loads(line)
            if _number(record[_MARK], 1) > FORMAT:
                raise CacheError(f"{path}: the miss log has a newer format version: upgrade disttune")
            misses.append(_miss_of(record))
        except (ValueError, TypeError, KeyError, RecursionError):
            unreadable += 1
    return summed(misses), unreadable


def _miss_of(record: dict[str, Any]) -> LoggedMiss:
    op, inputs, options, device, libraries, reason, refused = (_of_type(record[name], str) for name in _TEXTS)
    runners = tuple(_of_type(runner, str) for runner in _of_type(record["runners"], list))
    key = Key(op, runners, _shapes(record["bucket"], -1), inputs, options)
    group_size = None if record["group_size"] is None else _number(record["group_size"], 1)
    shapes, calls = _shapes(record["shapes"], 0), _number(record["calls"], 1)
    return LoggedMiss(key, Environment(device, libraries), group_size, shapes, reason, refused, calls)


def _shapes(value: Any, least: int) -> Shapes:
    return tuple(tuple(_number(size, least) for size in _of_type(shape, list)) for shape in _of_type(value, list))


def _number(value: Any, least: int) -> int:
    if not least <= _of_type(value, int) < 1 << 63:
        raise ValueError(value)
    return int(value)


def _of_type(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(value)
    return value
