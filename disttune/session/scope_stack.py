"""The `autotune` blocks that a tuner is in."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from disttune.session.scope import Scope
from disttune.session.session import Session
from disttune.session.settings import Settings
from disttune.session.state import TunerState


class ScopeStack:
    """`autotune` holds for the whole process, so a tuner with no scope follows the one that `leader` gives."""

    def __init__(self, state: TunerState, leader: Callable[[], Scope | None] | None) -> None:
        self.entered: list[Scope] = []  # outermost first
        self.leader = leader
        self.opener: Callable[[], None] | None = None  # enters an outermost block when one is first needed
        self._state = state
        self._following: tuple[Scope, Scope] | None = None
        self._joining = threading.Lock()

    def innermost(self) -> Scope | None:
        if (opener := self.opener) is not None:
            opener()
        if self.entered:
            return next(reversed(self.entered), None)  # another thread may be leaving it
        if self.leader is None or (leading := self.leader()) is None:
            return None
        return self._follow(leading)

    @contextlib.contextmanager
    def open(
        self,
        settings: Settings,
        path: str | os.PathLike[str] | None,
        *,
        must_be_sound: bool = False,
        implicit: bool = False,
    ) -> Iterator[Scope]:
        if (opener := self.opener) is not None:
            opener()
        outer = self.entered[-1] if self.entered else None
        tuning = next((scope.session for scope in reversed(self.entered) if scope.session.tunes), None)
        with contextlib.ExitStack() as exits:
            if tuning is not None and path is None:
                # Not collective, so that a library may open a block on some ranks of a job that is already tuning.
                session = tuning
            else:
                session = Session(
                    self._state, settings.tune, path, tuning, must_be_sound=must_be_sound, implicit=implicit
                )
                settings = exits.enter_context(session.opened(settings))
            scope = Scope(self._state, session, settings, outer)
            exits.enter_context(scope.cleanups)
            self.entered.append(scope)
            exits.callback(self._leave, scope)
            self._state.table.invalidate()  # sizes may round differently in here
            with self._running_deferred(scope):
                yield scope

    @contextlib.contextmanager
    def _running_deferred(self, scope: Scope) -> Iterator[None]:
        """After an error or Ctrl-C they are dropped: the GPU may be unusable, and the user is waiting."""
        state = self._state
        try:
            yield
            state.deferred.run_all(scope)
        except SystemExit as end:
            if not end.code:
                state.deferred.run_all(scope)
            raise
        finally:
            state.deferred.drop_all(scope)

    def _leave(self, scope: Scope) -> None:
        if scope in self.entered:  # not in a forked child
            self.entered.remove(scope)
        scope.session.lone.given_up |= scope.given_up
        self._state.table.invalidate()

    def _follow(self, leading: Scope) -> Scope:
        """With its settings, but not its file."""
        with self._joining:
            if self._following is None or self._following[0] is not leading:
                session = Session(self._state, False, None, None)
                leading.cleanups.callback(self._stop_following, session)
                self._following = leading, Scope(self._state, session, leading.settings, None)
                self._state.table.invalidate()
            return self._following[1]

    def _stop_following(self, session: Session) -> None:
        self._following = None
        self._state.table.invalidate()
        session.close()
