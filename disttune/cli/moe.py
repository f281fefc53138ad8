"""`moe`: tunes an engine's fused-MoE kernel for a model, and writes the table that the engine loads."""

import argparse
import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from disttune.cache import CacheError, check_writable
from disttune.cache.text import counted
from disttune.cli.options import Parser, number
from disttune.cli.output import table, write_lines
from disttune.cli.rows import duration_text, gain_text, notes
from disttune.cli.terminal import refuse, say
from disttune.comm import Communicator, DistributedError
from disttune.integrations.moe.layer import DTYPES, Layer, MoeError, layer_of, read_config
from disttune.log import logger

if TYPE_CHECKING:
    from disttune.integrations.moe.tuning import Row, TableTuner

T = TypeVar("T")

_MAX_TRIALS = 384
_SIZES = ("experts", "top_k", "hidden_size", "intermediate_size", "shared_experts", "dtype", "block_shape")
_COLUMNS = ("tokens", "default", "tuned", "gain", "shipped", "gain over it", "configuration", "notes")


def main(arguments: list[str], prog: str) -> int:
    options, started_s = parser_for(prog).parse_args(arguments), time.monotonic()
    try:
        layer = layer_in(options)
    except MoeError as error:
        return refuse(str(error), status=2)
    import disttune
    from disttune.timing import DeviceLostError

    try:
        return _make_table(options, layer, disttune.init(), started_s)
    except (MoeError, DistributedError, DeviceLostError) as error:
        return refuse(str(error))
    except KeyboardInterrupt:
        return refuse("interrupted, so no table is written", status=128 + signal.SIGINT)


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


def _make_table(options: argparse.Namespace, layer: Layer, comm: Communicator, started_s: float) -> int:
    from disttune.cli.job.progress import Progress
    from disttune.integrations.moe import tuning
    from disttune.integrations.moe.engines import engine_class
    from disttune.integrations.moe.tables import write_tables
    from disttune.measure import progress

    folder = Path(os.path.abspath(os.path.expanduser(options.output)))
    cache = Path(os.path.expanduser(options.cache)) if options.cache else folder / "disttune-cache.json"

    def prepare() -> "TableTuner":
        kind, gpu = engine_class(options.engine), tuning.find_gpu()
        if comm.rank == 0:
            check_writable(folder / "disttune-cache.json")
        return tuning.TableTuner(kind(layer), options.tokens or tuning.TOKENS, *gpu)

    tuner = _on_every_rank(comm, prepare)
    engine, progress.listener = tuner.engine, Progress(comm.rank)
    if len(names := sorted(set(comm.allgather(f"{tuner.path.name} for {engine}")))) > 1:
        raise MoeError(f"the ranks must have one kind of GPU and one engine, but would make {' and '.join(names)}")
    if comm.rank == 0:
        say(f"tuning the fused-MoE kernel of {engine} on {counted(comm.world_size, 'rank')}: {layer}")
    # In every run some configurations don't fit the GPU.
    logger.addFilter(lambda record: "OutOfResources" not in record.getMessage())
    rows = tuner.tune(cache, options.budget, options.max_trials, retune=options.retune)

    def conclude() -> None:
        if comm.rank != 0:
            return
        if not any(row.search for row in rows):
            raise MoeError("no token count was tuned, so no table is written")
        paths = write_tables(engine, rows, folder)
        write_lines(table(_COLUMNS, map(_cells, rows), right=_COLUMNS[:-2]))
        write_lines([f"Wrote {path}" for path in paths])
        write_lines(_advice(rows, options.tokens or tuning.TOKENS, time.monotonic() - started_s))
        write_lines([f"    export {engine.variable}={shlex.quote(str(folder))}"])

    _on_every_rank(comm, conclude)
    return 0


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


def _cells(row: "Row") -> list[str]:
    search, race = row.search, row.race
    ours, theirs = ["", "", ""], ["", ""]
    if search is not None:
        ours = [duration_text(search.evidence.default_us), duration_text(search.evidence.time_us), gain_text(search)]
    if race is not None:
        theirs = [duration_text(race.evidence.default_us), "" if row.is_shipped else gain_text(race)]
    remarks = [note for note in notes(search) if not note.endswith("failed")] if search else ["not tuned"] * (not race)
    config = " ".join(f"{name.removeprefix('BLOCK_SIZE_')}={value}" for name, value in row.config.items())
    config = config.replace("GROUP_SIZE_M", "group").replace("num_", "")
    return [str(row.tokens), *ours, *theirs, config, ", ".join([*remarks, *["kept the shipped row"] * row.is_shipped])]


def _advice(rows: Sequence["Row"], tokens: Sequence[int], seconds: float) -> Iterator[str]:
    if not all(row.search and row.search.complete for row in rows if row.tokens in tokens):
        yield "The search isn't finished. The same command goes on from here."
    yield f"That took {seconds:.0f} s. To serve with the table, set:"
