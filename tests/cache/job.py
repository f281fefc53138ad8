"""A job that saves to a cache, and prints what it has finished: `job.py MODE PATH OP`."""

import itertools
import os
import sys

from disttune.cache import CacheWriter, save_entries
from tests.cache.samples import make_entry

SAVES = 20


def say(word: object) -> None:
    os.write(1, f"{word}\n".encode())


def wait_for_the_test() -> None:
    sys.stdin.readline()


def stop_halfway_through_a_write(fd: int, data: bytes, write=os.write) -> int:
    write(fd, data[: len(data) // 2])
    write(1, b"mid-write\n")
    wait_for_the_test()
    os._exit(1)


def main(mode: str, path: str, op: str) -> None:
    writer = CacheWriter(path, owns_file=False)
    say("ready")
    wait_for_the_test()
    if mode == "finish":
        for size in range(SAVES):
            save_entries(path, [make_entry(size, op)])
    elif mode == "endless":
        for size in itertools.count():
            if size % 3 == 1:
                writer.add([make_entry(size, op)])
            else:
                writer.save([make_entry(size, op)])
            say(size)
    else:
        save_entries(path, [make_entry(0, op)])
        writer.add([make_entry(1, op)])
        if mode == "stall-with-child" and os.fork() == 0:
            say("child")
            os.read(int(os.environ["CHILD_PIPE"]), 1)
            os._exit(0)
        os.write = stop_halfway_through_a_write
        writer.save([make_entry(2, op)])


if __name__ == "__main__":
    main(*sys.argv[1:])
