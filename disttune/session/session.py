"""What the ranks do together when they enter and leave `autotune`, and the file that it saves to."""

import contextlib
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from disttune.cache import (
    CacheError,
    CacheWriter,
    Entry,
    Pins,
    StorageKey,
    Stored,
    check_writable,
    merge_into,
    read_stored,
)
from disttune.cache.launch_notes import Note
from disttune.comm import Address, Channel, Communicator, DistributedError, Meetings, Rendezvous
from disttune.comm.channel import blame
from disttune.log import logger
from disttune.measure.crashes import CrashLog
from disttune.serving.call import Candidate
from disttune.serving.environment import environment_of, local_environment
from disttune.serving.profiling_cache import read_existing
from disttune.serving.table import lookup_key_of
from disttune.session.lone_picks import LonePicks
from disttune.session.settings import Settings, joint_settings
from disttune.session.stages import Stages
from disttune.session.state import TunerState
from disttune.session.summary import RunSummary
from disttune.spec import FALLBACK, TuningConfig

_NOT_SAVED = "%s; the finished entries stay in the journal beside it"


class _Offer(NamedTuple):
    """What a rank brings when it enters."""

    wishes: Settings
    held: Stored
    leftovers: list[Entry]
    deaths: set[Note]


class Session:
    def __init__(
        self,
        state: TunerState,
        tunes: bool,
        path: str | os.PathLike[str] | None,
        outer: "Session | None",
        *,
        must_be_sound: bool = False,
        implicit: bool = False,
    ) -> None:
        """With `must_be_sound`, a missing, empty or damaged file is an error.

        `implicit` is for the block that a command opens in one process. Only that block uses an implicit group.
        """
        self.tunes, self.is_implicit = tunes, implicit
        is_collective = (tunes or path is not None) and not (implicit or state.is_implicit)
        self.comm: Communicator = state.comm if is_collective else Communicator()
        if outer is not None and outer.comm.world_size > 1:
            self.comm = outer.comm
        self.summary: RunSummary = outer.summary if outer else RunSummary()
        self.lone = LonePicks(state.table, self.summary, state.notices)
        self.crashes = CrashLog(state.crashes)
        self.owners: dict[Any, dict[Candidate, int]] = {}
        self._state, self._path, self._must_be_sound = state, path, must_be_sound
        self._mailbox, self._ranks = self.comm.mailbox, range(self.comm.world_size)
        self._outer = outer if outer is not None and outer.comm is self.comm else None
        self._writer: CacheWriter | None = None
        self._synced: dict[StorageKey, Entry] = {}
        self._rendezvous_of: dict[tuple[Communicator, tuple[str, ...]], Rendezvous] = {}
        self._guests: dict[Communicator, Address] = {}
        self._exits = contextlib.ExitStack()
        self._inner_sessions = 0
        self._adopted: list[Entry] = []
        self._is_abandoned = False
        if self._outer is None:
            self.comm.scopes_opened += 1
            self._scope: Address = ("autotune", self.comm.scopes_opened)
            self._mailbox.forget(("autotune", self.comm.scopes_opened - 1))  # messages that came too late for it
        else:
            self._outer._inner_sessions += 1
            self._scope = (*self._outer._scope, "inner", self._outer._inner_sessions)
        self._channel = Channel(self._mailbox, self._ranks, (*self._scope, "world"))
        earlier = state.earlier_stages if self.comm is state.comm else ()
        self._meetings_of = {self.comm: Meetings(self._mailbox, self._scope)}  # now, as the others may miss first
        self.stages = Stages(self._mailbox, self._scope, earlier, self.summary)

    @contextlib.contextmanager
    def opened(self, wishes: Settings) -> Iterator[Settings]:
        """Load on entry, and save on exit. An exception on any rank is raised on all, but this one never waits."""
        process = os.getpid()  # a forked child that unwinds through here isn't a rank
        with self._exits:
            self._exits.callback(self._mailbox.forget, self._scope)
            self._exits.enter_context(self._mailbox.answering())
            try:
                settings = self._enter(wishes)
                if not self.tunes:
                    self.close()  # serving is inert
                yield settings
                if self.tunes and os.getpid() == process and not self._is_abandoned:
                    self._leave()
            except BaseException as error:
                if self.tunes and os.getpid() == process:
                    self._salvage(error)
                raise

    @contextlib.contextmanager
    def sharing(self) -> Iterator[None]:
        """Meanwhile, searches are shared with the tuner's implicit group."""
        comm = self._state.comm
        self._guests[comm] = ("workers",)
        self.meetings(comm)
        rendezvous = self.rendezvous(TuningConfig())
        try:
            with comm.mailbox.answering():
                yield
        finally:
            del self._guests[comm], self._meetings_of[comm]
            self._rendezvous_of = {key: value for key, value in self._rendezvous_of.items() if key[0] is not comm}
            with contextlib.suppress(DistributedError):
                rendezvous.leave()

    @property
    def job(self) -> Communicator:
        """The ranks that this block tunes with. They may have met only since it was entered."""
        is_apart = self._state.is_implicit and not self.is_implicit
        return self.comm if self.comm.world_size > 1 or is_apart else self._state.comm

    def group_of(self, config: TuningConfig) -> tuple[str, ...]:
        return self.job.processes if config.comm is None and self.job.world_size == 1 else self._state.group_of(config)

    def comm_for(self, config: TuningConfig) -> Communicator:
        """The job's own communicator also knows who has left, so it serves any group that lies within the job."""
        return self.comm if self.ranks_of(self._state.group_of(config)) else self._state.comm_of(config)

    def ranks_of(self, group: Sequence[str]) -> tuple[int, ...]:
        """Empty unless the whole group is in the job."""
        rank_of = self.comm.rank_of
        return tuple(sorted(rank_of[process] for process in group)) if set(group) <= rank_of.keys() else ()

    def rendezvous(self, config: TuningConfig) -> Rendezvous:
        comm, group = self.comm_for(config), self._state.group_of(config)
        if (comm, group) not in self._rendezvous_of:
            scope = self._scope if comm is self.comm else self._visit(comm)
            members = sorted(comm.rank_of[process] for process in group)
            self._rendezvous_of[comm, group] = Rendezvous(comm.mailbox, members, scope, comm.grace_s)
        return self._rendezvous_of[comm, group]

    def meetings(self, comm: Communicator) -> Meetings:
        if comm not in self._meetings_of:
            self._meetings_of[comm] = Meetings(comm.mailbox, self._visit(comm))
        return self._meetings_of[comm]

    def note_work(self, doing: str | None) -> str | None:
        for comm in self._guests:
            comm.mailbox.note_work(doing)
        return self._mailbox.note_work(doing)

    def journal(self, entries: list[Entry]) -> None:
        if self._writer is not None:
            self._writer.add(entries)

    def abort(self, doing: str, error: BaseException) -> None:
        for comm, scope in ((self.comm, self._scope), *self._guests.items()):
            comm.mailbox.abort(range(comm.world_size), scope, blame(comm.rank, doing, error))

    def stop_saving(self) -> None:
        """The process is about to end. Rank 0 folds the journals that it can see into the file. Any thread may call."""
        self.crashes.close()
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.closing(writer):
                if writer.owns_file:
                    writer.save(())

    def abandon(self) -> None:
        """Makes leaving wait for no rank. The entries are in the journals."""
        self._is_abandoned = True
        for rendezvous in self._rendezvous_of.values():
            with contextlib.suppress(DistributedError):
                rendezvous.leave()
        try:
            self.stop_saving()
        except CacheError as problem:
            logger.warning(_NOT_SAVED, problem)

    def adopt(self, summaries: Iterable[RunSummary]) -> None:
        """What other processes have settled is shown and saved with this rank's own."""
        for summary in summaries:
            self.summary.include(summary)
            self._adopted += summary.entries.values()

    def close(self) -> None:
        self._exits.close()

    def _visit(self, comm: Communicator) -> Address:
        if comm not in self._guests:
            comm.visits += 1
            self._guests[comm] = scope = ("guest", comm.visits)
            self._exits.callback(comm.mailbox.forget, scope)
            self._exits.enter_context(comm.mailbox.answering())
        return self._guests[comm]

    def _enter(self, wishes: Settings) -> Settings:
        leftovers: list[Entry] = []
        if self._path is not None and (self.tunes or self.comm.rank != 0):
            writer = CacheWriter(self._path, owns_file=self.comm.rank == 0)
            self._exits.callback(writer.close)
            self._writer = writer if self.tunes else None
            if self.tunes:
                self.crashes = CrashLog(self._state.crashes, writer.path)
                self._exits.callback(self.crashes.close)
            if self.comm.rank != 0:  # this host may have journals that rank 0 can't see
                with contextlib.suppress(CacheError):
                    leftovers = writer.leftovers()
        # On the outer session's channel, a rank that is leaving that one instead is noticed at once.
        channel = self._channel if self._outer is None else self._outer._channel
        step = f"entering autotune() to {'tune' if self.tunes else 'load a cache'}"
        table = self._state.table
        held = Stored(table.all(), table.pins.own) if self.comm.world_size > 1 else Stored([], Pins())
        answer = channel.exchange_each(
            step, _Offer(wishes, held, leftovers, set(self.crashes.found.values())), self._load
        )
        if isinstance(answer, CacheError):
            self._writer = None
            raise answer
        settings, shared, own, pins, owners, deaths = answer
        self._state.crashes |= deaths
        entries = [*(pickle.loads(shared) if isinstance(shared, bytes) else shared), *own]
        if self.comm.world_size == 1:  # one rank alone must not part with a pick that an op's own group runs together
            entries = [entry for entry in entries if not self._state.table.has_agreed_entry(lookup_key_of(entry))]
        else:  # what only some ranks have cleared is among `entries`
            table.drop_kept()
        table.put(entries)
        everyone = (*self.comm.processes, self.comm.everyone) if self.comm.world_size > 1 else ()
        table.put_pins(pins, everyone if everyone and self._pins_apply_alike(pins) else ())
        table.owners |= owners
        if self.comm.rank != 0:
            self._synced = {entry.storage_key: entry for entry in entries}
        if self.comm.world_size > 1 and any(entry.group_size is not None for entry in entries):
            accepted = self._state.table.acceptable_collectives(self.comm.rank)
            agreed = self._channel.exchange("agreeing on collective ops", accepted, self._tally)
            self._state.table.note_acceptance(agreed, replace=True)
        if everyone:
            rivals = (e for e in entries if e.group_size and (e.tactic != FALLBACK or len(e.key.runners) > 1))
            self._state.agreement.expect_picks({entry.key.op for entry in rivals} | pins.ops, everyone)
        return Settings(*settings)._replace(strict=wishes.strict)

    def _pins_apply_alike(self, pins: Pins) -> bool:
        """A pin for a device that only some ranks have would part the members of a collective op."""
        if not (devices := {pin.device for pin in pins.active()} - {None}):
            return True
        own = frozenset(devices & {local_environment().device, environment_of(torch.device("cpu")).device})
        return bool(self._channel.exchange("agreeing on pins", own, lambda all_own: len(set(all_own)) == 1))

    def _load(self, offers: list[_Offer]) -> list[Any]:
        settings = joint_settings([offer.wishes for offer in offers])
        stored: dict[StorageKey, Entry] = {}
        earlier = self.note_work("reading the cache")
        try:
            in_file = self._read()
        except CacheError as error:
            return [error] * len(offers)
        finally:
            self.note_work(earlier)
        merge_into(stored, in_file.entries)
        for rank, (_, held, leftovers, _) in enumerate(offers):
            merge_into(self._synced, (e if e.rank is None else e._replace(rank=rank) for e in held.entries))
            merge_into(stored, leftovers)
        self._synced.update(stored)
        shared: Any = [entry for entry in self._synced.values() if entry.rank is None]
        own: dict[int | None, list[Entry]] = {}
        owners: dict[str, set[int]] = {}
        for entry in self._synced.values():
            own.setdefault(entry.rank, []).append(entry)
            if entry.rank is not None:
                owners.setdefault(entry.key.op, set()).add(entry.rank)
        pins = Pins(pin for offer in offers for pin in offer.held.pins).replaced_by(in_file.pins)
        pickled = pickle.dumps(shared) if len(offers) > 1 else None  # once, not for each rank
        common = pins, owners, set().union(*(offer.deaths for offer in offers))
        return [(settings, pickled if rank else shared, own.get(rank, []), *common) for rank in range(len(offers))]

    def _read(self) -> Stored:
        if self._path is None:
            return Stored([], Pins())
        if self.tunes:
            check_writable(self._path)
        if self.tunes or self._must_be_sound:
            return read_stored(self._path, strict=self._must_be_sound)
        return read_existing(self._path)

    def _tally(self, accepted: list[set[str]]) -> dict[str, frozenset[str]]:
        by_rank = list(zip(self.comm.processes, accepted, strict=True))
        by_rank.append((self.comm.everyone, set.intersection(*accepted)))
        return {name: frozenset(p for p, names in by_rank if name in names) for name in set().union(*accepted)}

    def _leave(self) -> None:
        self.crashes.close()  # now, so that no rank goes on while another's note is still beside the file
        if cause := self._mailbox.abort_cause(self._scope):
            raise DistributedError(cause)
        Rendezvous.turn_away(self._mailbox, self._scope)
        for (comm, _), rendezvous in self._rendezvous_of.items():
            if comm is not self.comm:
                rendezvous.leave()
            else:
                rendezvous.turn_away_waiting()
        step = "leaving autotune()"
        if lone := self._channel.exchange(step, self.lone.tuned, lambda own: list(set().union(*own)), patient=True):
            self.lone.unify(self._channel, lone)
        news = [entry for entry in self._state.table.all() if self._synced.get(entry.storage_key) is not entry]
        saved, cleared = self._channel.exchange("saving the cache", (news + self._adopted, self.summary), self._save)
        self.crashes.forget(cleared)
        if saved:
            if self._writer is not None:
                self._writer.discard()
            # So that no rank goes on while another's journal is still beside the file.
            self._channel.exchange("finishing the cache", None, list)

    def _save(self, offers: list[tuple[list[Entry], RunSummary]]) -> tuple[bool, set[str]]:
        for news, summary in offers:
            merge_into(self._synced, news)
            if summary is not self.summary:
                self.summary.include(summary)
        if self._writer is None:
            return False, set()
        earlier = self.note_work("writing the cache")
        try:
            self._writer.save(self._synced.values(), self.summary.unwanted(), self._state.table.pins.own)
        finally:
            self.note_work(earlier)
        settled = {key.op for key, *_ in (*self.summary.entries, *self.summary.pinned)}
        return True, self.crashes.cleared(settled, self.summary.untuned, self._synced.values())

    def _salvage(self, error: BaseException) -> None:
        self.abort("inside autotune()", error)
        if self._writer is not None and self._writer.owns_file and not isinstance(error, CacheError):
            try:
                table = self._state.table
                self._writer.save([*self._synced.values(), *table.all()], self.summary.unwanted(), table.pins.own)
            except CacheError as problem:
                logger.warning(_NOT_SAVED, problem)
