"""Forked processes that compile what a search proposes, since threads take turns on the GIL.

Unlike a `CompilePool`, they don't know their work when they start. All that they leave is in Triton's disk cache, and
nothing depends on them: their caller goes on to compile the same kernel, and usually finds it there.
"""

import contextlib
import functools
import os
import queue
import signal
import socket

from disttune.timing.forks import LONGEST_S, NICENESS, end_manager, fork, start_manager
from disttune.triton_internals import compiler as triton_compiler
from disttune.triton_internals.compiler import Compilation, Recipes

_LENGTH_BYTES = 4
_DONE, _PASS_FAILED = b".", b"!"


class CompileWorkers:
    """For compilations of the same function as `first`. Raises OSError if they can't be started."""

    def __init__(self, count: int, first: Compilation) -> None:
        self._owner, self._recipes = os.getpid(), Recipes(first)
        set_up = triton_compiler.prepare_to_fork()
        (self._link, theirs), *pairs = (socket.socketpair() for _ in range(count + 1))
        self._connections = [ours for ours, _ in pairs]
        self._idle: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        for connection in self._connections:
            self._idle.put(connection)
        ends = [end for _, end in pairs]

        def manage() -> None:
            os.nice(NICENESS)
            for end in ends:
                with end:
                    fork(functools.partial(_serve, end, [theirs, *ends], self._recipes))
            theirs.recv(1)

        try:
            start_manager(manage, (theirs, *ends), set_up)
        except OSError:
            self.close()
            raise
        finally:
            for end in (theirs, *ends):
                end.close()

    def compile(self, compilation: Compilation) -> None:
        """Returns when a worker has done it, or can't. For as many threads as there are workers.

        Raises if one of the compiler's passes has failed, which would print all its IR if it were repeated here.
        """
        if (recipe := self._recipes.write(compilation)) is None or compilation.is_cached():
            return
        connection, reply = self._idle.get(), b""
        with contextlib.suppress(OSError):
            connection.sendall(len(recipe).to_bytes(_LENGTH_BYTES, "little") + recipe, socket.MSG_NOSIGNAL)
            reply = connection.recv(1)
        self._idle.put(connection)
        if reply == _PASS_FAILED:
            raise RuntimeError(triton_compiler.PASS_FAILURE)

    def close(self) -> None:
        """Ends what is still running."""
        end_manager(self._link, self._owner)
        for connection in self._connections:
            connection.close()


def _serve(own: socket.socket, inherited: list[socket.socket], recipes: Recipes) -> None:
    for other in inherited:
        if other is not own:
            other.close()  # or the end of its process wouldn't show
    with own.makefile("rb") as stream:
        while length := int.from_bytes(stream.read(_LENGTH_BYTES), "little"):
            recipe = stream.read(length)
            signal.alarm(LONGEST_S)
            reply = _DONE
            try:
                recipes.run(recipe)
            except Exception as error:  # the caller meets any other again, and reports it
                reply = _PASS_FAILED if str(error) == triton_compiler.PASS_FAILURE else _DONE
            signal.alarm(0)
            own.sendall(reply)
