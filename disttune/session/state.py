"""What a tuner keeps between calls, shared with its scopes."""

from collections.abc import Callable, Sequence
from typing import Any

from disttune.cache.launch_notes import Note
from disttune.comm import Communicator, Peers
from disttune.comm.mapping import Mapping, earlier_stages, tensor_parallel_group
from disttune.log import Notices
from disttune.serving.call import Call
from disttune.serving.lookup import Lookup
from disttune.serving.miss_log import MissLog
from disttune.serving.miss_reasons import MissExplainer
from disttune.serving.miss_writer import MissWriter
from disttune.serving.stats import Statistics
from disttune.serving.table import EntryTable
from disttune.session.agreement import Agreement
from disttune.session.deferred import DeferredRaces
from disttune.session.findings import CheckAll
from disttune.session.missed import MissedBuckets
from disttune.spec import TunableRunner, TuningConfig


class TunerState:
    def __init__(self) -> None:
        self.table = EntryTable()
        self.explainer = MissExplainer(self.table)
        self.stats = Statistics()
        self.notices = Notices()
        self.agreement = Agreement(self.notices)
        self.misses: MissLog | None = None  # kept only where a command will list them, or a file gets them
        self.missed: MissedBuckets | None = None  # under `tune --misses`
        self.check_all: CheckAll | None = None  # under `tune --check-all`, and in `check_tactics`
        self.on_tuned: Callable[[], None] = lambda: None  # after a call's tuning
        self.isolate_s: float | None = None  # for ops whose config has no timeout_s
        self.crashes: set[Note] = set()  # what earlier runs were launching when they died
        self.ops_in_progress: list[str] = []  # those being tuned, outermost first
        self.deferred = DeferredRaces()
        self.attach(Mapping(), Communicator())

    @property
    def only_checks(self) -> bool:
        """Then nothing is tuned, so a call without a pick is no miss."""
        return self.check_all is not None and not self.check_all.tunes

    def log_misses(self, path: str | None, *, warns: bool = True) -> MissLog:
        """Count misses from now on, and append them to `path`, if there is one."""
        self.misses = MissLog(warns=warns, writer=MissWriter(path, self.table, self.explainer) if path else None)
        self.table.invalidate()  # a remembered miss has its count
        return self.misses

    def run_deferred(self) -> bool:
        """For what needs all picks now. Not inside a trial, which is being timed. Returns whether any race ran."""
        return not self.ops_in_progress and self.deferred.run_all()

    def attach(self, mapping: Mapping, comm: Communicator) -> None:
        self.comm = comm
        self.is_implicit = False  # whether a command has joined these ranks, and the program never asked for it
        self.group = tuple(comm.processes[rank] for rank in tensor_parallel_group(mapping))
        self.earlier_stages = earlier_stages(mapping)
        self.table.invalidate()

    def agreed(
        self, arguments: tuple[str, Sequence[TunableRunner], TuningConfig, Sequence[Any], dict[str, Any]], own: Lookup
    ) -> Lookup:
        """What a collective op's call runs, given this rank's `own` lookup."""
        config = arguments[2]
        if config.uniform or len(group := self.group_of(config)) == 1:
            return own
        own.is_settled = False  # so that the next call comes here too
        return self.agreement.agreed(Call(*arguments), own, self.comm_of(config), group)

    def decline_pick(self, op: str, config: TuningConfig) -> None:
        """For a collective op's call that makes no lookup. The other members' calls may, and they wait for its vote."""
        if not config.uniform and len(group := self.group_of(config)) > 1:
            self.agreement.vote(op, None, self.comm_of(config), group)

    def comm_of(self, config: TuningConfig) -> Communicator:
        if isinstance(config.comm, Peers):
            return config.comm.communicator(self.comm)
        if config.comm is not None and not isinstance(config.comm, Communicator):
            raise TypeError(f"TuningConfig's comm must be an MPIDist or TorchDist, not {type(config.comm).__name__}")
        return config.comm or self.comm

    def group_of(self, config: TuningConfig) -> tuple[str, ...]:
        """The processes that tune an op together."""
        if isinstance(config.comm, Peers):
            return config.comm.processes(self.comm)
        return self.group if config.comm is None else self.comm_of(config).processes
