"""`moe`: tunes an engine's fused-MoE kernel for a model, and writes the table that the engine loads."""

import argparse
import os
import shlex
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from disttune.cache import CacheError, check_writable
from disttune.cache.text import counted
from disttune.cli.options import DEFAULT_CACHE, Parser, number
from disttune.cli.output import table, write_lines
from disttune.cli.rows import duration_text, gain_text, notes
from disttune.cli.terminal import refuse, say, width_of, wrapped
from disttune.comm import Communicator, DistributedError
from disttune.integrations.moe.layer import DTYPES, Layer, MoeError, layer_of, read_config
from disttune.log import logger

if TYPE_CHECKING:
    from disttune.integrations.moe.tuning import Row, TableTuner

T = TypeVar("T")

_MAX_TRIALS = 384
_SIZES = ("experts", "top_k", "hidden_size", "intermediate_size", "shared_experts", "dtype", "block_shape")
_COLUMNS = ("tokens", "default", "tuned", "gain", "shipped", "over it", "tile MxNxK", "group", "warps", "stages")


def main(arguments: list[str], prog: str) -> int:
    options, started_s = parser_for(prog).parse_args(arguments), time.monotonic()
    try:
        try:
            layer = layer_in(options)
        except MoeError as error:
            return refuse(str(error), status=2)
        if options.ranks > 1:
            from disttune.cli.job.spawn import start_ranks

            words = [word for word in arguments if word != "--"]
            return start_ranks([sys.executable, "-m", "disttune", "moe", *words, "-n", "1"], options.ranks)
        return _run_rank(options, layer, started_s)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # it comes twice, from the terminal and from the launcher
        return refuse("interrupted, so no table is written", status=128 + signal.SIGINT)


def _run_rank(options: argparse.Namespace, layer: Layer, started_s: float) -> int:
    import disttune
    from disttune.cli.job.relay import WarningRelay
    from disttune.timing import DeviceLostError

    try:
        comm = disttune.init()
        with WarningRelay(comm.mailbox):
            _make_table(options, layer, comm, started_s)
    except (MoeError, DistributedError, DeviceLostError) as error:
        return refuse(str(error))
    return 0


def layer_in(options: argparse.Namespace) -> Layer:
    config = {} if options.model is None else read_config(options.model)
    return layer_of(config, options.engine, options.tp, options.ep, **{name: getattr(options, name) for name in _SIZES})


def parser_for(prog: str) -> Parser:
    description = "Tune the fused-MoE kernel of vLLM or SGLang for a model, and write the table that the engine loads."
    parser, count = Parser(prog=prog, description=description, allow_abbrev=False), number(int, 1)
    add = parser.add_argument
    add("model", nargs="?", help="a name on the hub, or a folder; only its config.json is read")
    add("--engine", required=True, type=str.lower, choices=("vllm", "sglang"), help="it must be installed")
    add("-o", "--output", metavar="DIR", default="moe-tables", help="the folder for the tables (default: %(default)s)")
    add("--tp", metavar="N", type=count, default=1, help="the tensor parallelism that the model is served with")
    add("--ep", metavar="N", type=count, default=1, help="the number of GPUs that its experts are spread over")
    add("--budget", metavar="SECONDS", type=number(float, 0), help="stop searching after this long; a rerun goes on")
    add("--max-trials", metavar="N", type=count, default=_MAX_TRIALS, help="configurations to try (default: 384)")
    add("--tokens", metavar="N,N", type=lambda text: list(map(count, text.split(","))), help="tune only these counts")
    add("--cache", metavar="PATH", help="the cache file (default: disttune-cache.json in the tables' folder)")
    add("--retune", action="store_true", help="tune again what the cache has already")
    add(
        "-n", dest="ranks", metavar="RANKS", type=count, default=1, help="start this many local ranks, one for each GPU"
    )
    add = parser.add_argument_group(
        "sizes", "These overrule config.json. With the first four, no model is needed."
    ).add_argument
    add("--experts", metavar="N", type=count, help="those that the router chooses among")
    add("--top-k", metavar="N", type=count, help="how many it chooses for a token")
    add("--hidden-size", metavar="N", type=count)
    add("--intermediate-size", metavar="N", type=count, help="of one whole expert")
    add("--shared-experts", metavar="N", type=number(int, 0), help="those that the engine runs in the same kernel")
    add("--dtype", type=str.lower, choices=DTYPES, help="of the weights; fp8 is in blocks")
    add("--block-shape", metavar="N,K", type=lambda text: list(map(count, text.split(","))), help="default: 128,128")
    return parser


def _make_table(options: argparse.Namespace, layer: Layer, comm: Communicator, started_s: float) -> None:
    from disttune.cli.job.progress import Progress
    from disttune.integrations.moe import tuning
    from disttune.integrations.moe.engines import engine_class
    from disttune.integrations.moe.tables import write_tables
    from disttune.measure import progress

    folder = Path(os.path.abspath(os.path.expanduser(options.output)))
    cache = Path(os.path.expanduser(options.cache)) if options.cache else folder / DEFAULT_CACHE
    tokens = options.tokens or tuning.TOKENS

    def prepare() -> "TableTuner":
        kind, gpu = engine_class(options.engine), tuning.find_gpu()
        if comm.rank == 0:
            check_writable(folder / DEFAULT_CACHE)
        return tuning.TableTuner(kind(layer), tokens, *gpu)

    tuner = _on_every_rank(comm, prepare)
    engine, progress.listener = tuner.engine, Progress(comm.rank)
    if len(names := sorted(set(comm.allgather(f"{tuner.path.name} for {engine}")))) > 1:
        raise MoeError(f"the ranks must have one kind of GPU and one engine, but would make {' and '.join(names)}")
    if comm.rank == 0:
        say(f"tuning the fused-MoE kernel of {engine} on {counted(comm.world_size, 'rank')}, for\n  {layer}")
    # In every run some configurations don't fit the GPU.
    logger.addFilter(lambda record: "OutOfResources" not in record.getMessage())
    rows = tuner.tune(cache, options.budget, options.max_trials, retune=options.retune)

    def conclude() -> None:
        if comm.rank != 0:
            return
        if not any(row.search for row in rows):
            has_budget = options.budget is not None
            raise MoeError(f"no token count was tuned{' within --budget' * has_budget}, so no table is written")
        files = write_tables(engine, rows, folder)
        write_lines(_result(rows, tokens))
        for path, copy in files.items():
            write_lines(
                [f"Wrote {path}", *([f"  The table that it replaced is beside it, as {copy.suffix}"] if copy else [])]
            )
        write_lines([f"That took {time.monotonic() - started_s:.0f} s. To serve with the table, set:"])
        write_lines([f"    export {engine.variable}={shlex.quote(str(folder))}"])

    _on_every_rank(comm, conclude)


def _on_every_rank(comm: Communicator, step: Callable[[], T]) -> T:
    """If it fails on one rank, all raise that error."""
    results, fault = [], ""
    try:
        results.append(step())
    except (MoeError, CacheError) as error:
        fault = str(error)
    for rank, text in enumerate(comm.allgather(fault)):
        if text:
            raise MoeError(f"{text} (on rank {rank})" if rank else text)
    return results[0]


def _result(rows: Sequence["Row"], tokens: Sequence[int]) -> Iterator[str]:
    yield from table(_COLUMNS, (_cells(row) for row in rows if row.is_tuned), right=_COLUMNS)
    remarks = defaultdict[str, list[int]](list)
    for row in rows:
        own = [note for note in notes(row.search) if not note.endswith("failed")] if row.search else []
        for remark in own if row.is_tuned else ["not tuned, so left as they were"]:
            remarks[remark].append(row.tokens)
    lines = [f"At {', '.join(map(str, counts))} tokens: {remark}." for remark, counts in remarks.items()]
    if any(row.race for row in rows):
        lines.insert(0, "shipped: the engine's own table. Where it is kept, its row is shown and written.")
    if not all(row.search and row.search.complete for row in rows if row.tokens in tokens):
        lines.append("The search isn't finished. The same command goes on from here.")
    for line in lines:
        yield from wrapped(line, width_of(sys.stdout))


def _cells(row: "Row") -> list[str]:
    search, race, config = row.search, row.race, row.config
    ours, theirs = ["", "", ""], ["", ""]
    if search is not None:
        ours = [duration_text(search.evidence.default_us), duration_text(search.evidence.time_us), gain_text(search)]
    if race is not None:
        theirs = [duration_text(race.evidence.default_us), "kept" if row.is_shipped else gain_text(race)]
    tile = "x".join(str(config[f"BLOCK_SIZE_{side}"]) for side in "MNK")
    others = (str(config.get(name, "-")) for name in ("GROUP_SIZE_M", "num_warps", "num_stages"))
    return [str(row.tokens), *ours, *theirs, tile, *others]
