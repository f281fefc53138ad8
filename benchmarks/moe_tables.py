"""The time that `disttune moe` takes, and how good its table is. Needs a GPU, and the engine.

    python benchmarks/moe_tables.py [options] (qwen3 | deepseek | a model) --engine vllm [the command's options]

1. The command runs in a new process, with an empty Triton cache and no cache file. Its time includes its imports.
2. The engine's own loader must return the table's rows.
3. The rows are timed against the engine's default, and against the table that it ships, if any.
4. At three sizes an exhaustive search samples every configuration of the engine's space that fits, and those near the
   best again. Regret is how much slower a pick is than the best, with the kernel compiled as it is when serving.
5. A few random configurations go through the steps of the engine's own tuning script, and their time is scaled up.

Steps 3 and 4 compare medians of 40 shuffled replays of CUDA graphs with a cold L2, and don't use disttune's timer. A
time is that of the whole layer but its router.
"""

import argparse
import contextlib
import importlib
import itertools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import triton

from disttune.cache import decode_tactic, read_stored
from disttune.cli.moe import layer_in, parser_for
from disttune.integrations.moe import tuning
from disttune.integrations.moe.engines import Config, Engine, engine_class
from disttune.integrations.moe.operands import Operands
from disttune.timing.compiling import Launches, most_threads
from disttune.triton_internals.compiler import PASS_FAILURE

MODELS = {  # what the command reads of Qwen3-30B-A3B's and DeepSeek-V3's config.json
    "qwen3": {"num_experts": 128, "num_experts_per_tok": 8, "hidden_size": 2048, "moe_intermediate_size": 768},
    "deepseek": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "hidden_size": 7168,
        "moe_intermediate_size": 2048,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
}
NEAR, NEAR_SAMPLES = 1.15, 3
LEADERS, LEADER_SAMPLES = 12, 40
BRIEF = ("GROUP_SIZE_M", "num_stages")
ROUND = 24  # launches that are queued at a time
HEAD_START_CYCLES = {"launch": 30_000_000, "replay": 4_000_000}  # about 15 and 2 ms, in which the host queues a round
# The scripts capture 10 launches of a configuration in a graph, and replay it 5 times untimed and then 20 or 10 times.
SCRIPT_LAUNCHES, SCRIPT_REPLAYS = 10, {"vllm": 25, "sglang": 15}

Job = tuple[int, Config | None]  # a token count, and a configuration or None for the engine's own lookup
STARTED = time.perf_counter()


def show(text: str) -> None:
    print(f"[{time.perf_counter() - STARTED:4.0f} s] {text}", flush=True)


class Bench:
    def __init__(self, engine: Engine) -> None:
        device = tuning.find_gpu()[0]
        self.engine, self.operands = engine, Operands(engine.layer, device)
        self.x = self.operands.tokens(tuning.TOKENS[-1])
        self._twice_l2 = torch.zeros(torch.cuda.get_device_properties(0).L2_cache_size // 2, device=device)
        self._spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(ROUND)]

    def launch(self, tokens: int, config: Config | None) -> bool:
        """Whether it compiles and fits."""
        try:
            self.engine.launch(self.operands, self.x[:tokens], config)
        except (triton.OutOfResources, RuntimeError) as error:
            if isinstance(error, RuntimeError) and str(error) != PASS_FAILURE:
                raise
            return False
        return True

    def compile(
        self, jobs: Iterable[Job], successors: Callable[[Job], list[Job]] = lambda job: [], deadline: float = math.inf
    ) -> tuple[list[Job], list[Job]]:
        """In order, on all cores. Returns those that fit, each of which brings in its `successors`, and those left."""
        left, busy, fitting, numbers = deque(jobs), {}, [], itertools.count()
        with contextlib.closing(Launches[int](most_threads(), lambda _: "moe", ["moe"], forks=True)) as launches:
            while (left or busy) and time.perf_counter() < deadline:
                while left and len(busy) < 2 * launches.threads:
                    busy[next(numbers)] = left.popleft()
                launches.wait()
                for number in itertools.filterfalse(launches.is_compiling, list(busy)):
                    for fits in launches.attempt(number, lambda number: self.launch(*busy[number])):
                        job = busy.pop(number)
                        fitting += [job] * fits
                        left.extendleft(successors(job) * fits)
        return fitting, [*busy.values(), *left]

    def graph(self, job: Job, launches: int = 1) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            for _ in range(launches):
                self.launch(*job)
            graph.capture_end()
        return graph

    def sampled_us(self, jobs: Sequence[Job], samples: int) -> np.ndarray:
        return self.medians_us([lambda job=job: self.launch(*job) for job in jobs], samples, "launch")

    def replayed_us(self, jobs: Sequence[Job]) -> np.ndarray:
        medians_us = self.medians_us([self.graph(job).replay for job in jobs], LEADER_SAMPLES, "replay")
        torch.cuda.empty_cache()
        return medians_us

    def medians_us(self, runs: Sequence[Callable[[], object]], samples: int, kind: str) -> np.ndarray:
        shuffler, times_us = random.Random(0), [[] for _ in runs]
        order = [index for _ in range(samples) for index in shuffler.sample(range(len(runs)), len(runs))]
        for first in range(0, len(order), ROUND):
            batch = list(zip(order[first : first + ROUND], self._spans, strict=False))
            torch.cuda._sleep(HEAD_START_CYCLES[kind])
            for index, (start, end) in batch:
                self._twice_l2.max()
                start.record()
                runs[index]()
                end.record()
            torch.cuda.synchronize()
            for index, (start, end) in batch:
                times_us[index].append(1000 * start.elapsed_time(end))
        return np.array([np.median(own) for own in times_us])


def check_loader(engine: Engine, folder: Path) -> None:
    table = json.loads((folder / engine.path_of_table()).read_text())
    with engine.as_known():
        engine.load_from(folder)
        found = {count: engine.looked_up(int(count)) for count in table}
    if found != table:
        sys.exit(f"the loader of {engine} returns {found}, and not {table}")
    show(f"the loader of {engine} returns all {len(table)} rows of {engine.path_of_table()}")


def show_gains(bench: Bench, folder: Path, counts: Sequence[int]) -> None:
    """The engine looks the rows up itself, so a table for the down projection counts too."""
    engine, sources = bench.engine, {"default": folder, "ours": folder}
    with engine.as_known():
        engine.load_from(None)
        sources |= {"shipped": None} if any(engine.loaded_tables()) else {}
    graphs = {}
    for name, source in sources.items():
        with engine.as_known():
            engine.load_from(source)
            jobs = [(count, engine.default(count) if name == "default" else None) for count in counts]
            bench.compile(jobs)
            graphs[name] = [bench.graph(job).replay for job in jobs]
    runs = zip(*graphs.values(), strict=True)
    times_us = np.array([bench.medians_us(own, LEADER_SAMPLES, "replay") for own in runs]).T
    for name, gains in zip(sources, times_us / times_us[1], strict=True):
        if name != "ours":
            each = " ".join(f"{count}:{gain:.2f}" for count, gain in zip(counts, gains, strict=True))
            show(f"gain over {name}: {np.exp(np.log(gains).mean()):.3f}x in the geometric mean; by tokens {each}")


def search_exhaustively(bench: Bench, sizes: Sequence[int], limit_s: float) -> list[list[Config]]:
    """Each size's leaders. One stage more only takes more memory, and `GROUP_SIZE_M` takes none."""
    values, started = tuning.parameters_for(bench.engine.layer), time.perf_counter()
    first = space_of(values | {name: values[name][:1] for name in ("GROUP_SIZE_M", "num_stages")})
    first = [config for config in first if not spills(config)]

    def with_a_stage_more(job: Job) -> list[Job]:
        stages = job[1]["num_stages"] + 1
        return [(job[0], job[1] | {"num_stages": stages})] * (stages in values["num_stages"])

    def sampled(jobs: list[Job]) -> tuple[list[Config], np.ndarray]:
        configs = [config for _, config in jobs]
        return configs, np.array([bench.sampled_us([(size, config) for config in configs], 1) for size in sizes])

    # The largest are the slowest to compile, so they start first.
    configs, micros = sampled(bench.compile([(sizes[0], config) for config in first[::-1]], with_a_stage_more)[0])
    show(f"exhaustive search: {len(configs)} configurations with GROUP_SIZE_M=1 fit, and are timed")
    behind = (micros / micros.min(1, keepdims=True)).min(0)
    siblings = [(index, group) for index in np.argsort(behind) for group in values["GROUP_SIZE_M"][1:]]
    jobs = [(sizes[0], configs[index] | {"GROUP_SIZE_M": group}) for index, group in siblings]
    last = [(sizes[0], config) for config in space_of(values) if spills(config)]
    fitting, left = bench.compile(jobs + last, deadline=started + limit_s)
    more, more_micros = sampled(fitting)
    configs, micros, leaders = configs + more, np.hstack([micros, more_micros]), []
    for size, row in zip(sizes, micros, strict=True):
        near = np.flatnonzero(row < NEAR * row.min())
        row[near] = bench.sampled_us([(size, configs[index]) for index in near], NEAR_SAMPLES)
        leaders.append([configs[index] for index in np.argsort(row)[:LEADERS]])
    seconds, total = time.perf_counter() - started, len(space_of(values))
    fates = f"{len(configs):,} are timed, {len(left)} are left out by --limit, and the others don't fit or compile"
    show(f"exhaustive search, {seconds:.0f} s: of {total:,} configurations, {fates}")
    if spilling := [job for job in left if job in last]:
        show(f"  {len(spilling)} of those left have tiles whose sums alone need more registers than there are")
    if others := [behind[siblings[jobs.index(job)][0]] for job in left if job not in last]:
        least = f"at least {min(others):.2f} times slower than the best at all three sizes"
        show(f"  {len(others)} of those left differ only in GROUP_SIZE_M from one that is {least}")
    return leaders


def show_regret(bench: Bench, folder: Path, sizes: Sequence[int], leaders: list[list[Config]]) -> None:
    """A table's row is the search's pick, or else the shipped row, which may even beat the whole space."""
    engine, entries = bench.engine, read_stored(folder / "disttune-cache.json").entries
    tactics = {e.key.shapes[0][0]: decode_tactic(e.tactic) for e in entries if e.key.op.endswith("fused_moe")}
    with engine.as_known():
        engine.load_from(folder)
        picks = [engine.default(size) if tactics.get(size, -1) == -1 else tactics[size] for size in sizes]
        rivals = zip(sizes, picks, leaders, strict=True)
        jobs = [[(size, config) for config in (pick, None, *own)] for size, pick, own in rivals]
        bench.compile(itertools.chain(*jobs))
    regrets = []
    for size, pick, own in zip(sizes, picks, jobs, strict=True):
        times_us = bench.replayed_us(own)
        best = 2 + int(times_us[2:].argmin())
        regrets.append(np.maximum(times_us[:2] / times_us[best] - 1, 0))
        named = {"best": (best, own[best][1]), "pick": (0, pick), "row": (1, engine.looked_up(size))}
        each = (f"{name} {times_us[index]:.1f} us {tuple(config.values())}" for name, (index, config) in named.items())
        show(f"{size} tokens: {', '.join(each)}")
    for name, own in zip(("the search's picks", "the table's rows"), np.transpose(regrets), strict=True):
        show(f"regret of {name}: mean {own.mean():.2%}, by size {' '.join(f'{regret:.2%}' for regret in own)}")


def show_script_time(bench: Bench, counts: Sequence[int], sample: int) -> None:
    """A low estimate. It leaves out the tiles that spill, and the scripts' new weights for each configuration."""
    space = list(itertools.filterfalse(spills, space_of(tuning.parameters_for(bench.engine.layer))))
    replays = SCRIPT_REPLAYS[bench.engine.package]
    bench.compile([(count, bench.engine.default(count)) for count in counts])  # the helpers, and Triton's launchers
    seconds = []
    for config in random.Random(0).sample(space, sample):
        started, further_s = time.perf_counter(), 0.0
        for count in counts:
            if bench.launch(count, config):
                graph = bench.graph((count, config), SCRIPT_LAUNCHES)
                torch.cuda.synchronize()
                replayed = time.perf_counter()
                graph.replay()
                torch.cuda.synchronize()
                further_s += (replays - 1) * (time.perf_counter() - replayed)
        seconds.append(time.perf_counter() - started + further_s)
        show(f"the engine's protocol: {seconds[-1]:.1f} s for {tuple(config.values())}")
    error = np.std(seconds, ddof=1) / math.sqrt(sample)
    mean_min, error_min = (len(space) * each / 60 for each in (np.mean(seconds), error))
    show(
        f"the engine's protocol, SCALED from {sample} of {len(space):,} configurations at {len(counts)} sizes and from "
        f"1 replay of {replays}: {mean_min:.0f} ± {error_min:.0f} min on one GPU, without the tiles that spill"
    )


def spills(config: Config) -> bool:
    return not tuning.fits_registers(config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"], config["num_warps"])


def space_of(values: dict[str, tuple[int, ...]]) -> list[Config]:
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--sizes", type=int, nargs=3, default=[16, 512, 4096], help="of the exhaustive search (default: 16 512 4096)")
    add("--limit", type=float, default=math.inf, metavar="SECONDS", help="then it leaves out the least promising")
    add("--sample", type=int, default=6, help="configurations for the engine's protocol (default: 6)")
    add("--brief", action="store_true", help="steps 4 and 5 take a tiny space, only to see that they run")
    add("--keep", type=Path, metavar="DIR", help="a new folder, for the tables and the cache file")
    add("--through", default="disttune", metavar="MODULE", help="runs the command, and is imported here too")
    options, arguments = parser.parse_known_args()
    if options.sample < 2 or (options.keep and options.keep.exists()):
        parser.error("--sample must be at least 2, and --keep must name a new folder")
    importlib.import_module(options.through)
    with tempfile.TemporaryDirectory() as scratch:
        folder, os.environ["TRITON_CACHE_DIR"] = options.keep or Path(scratch, "tables"), f"{scratch}/triton"
        for name, config in MODELS.items():
            Path(scratch, name).write_text(json.dumps(config))
        arguments = [f"{scratch}/{word}" if word in MODELS else word for word in arguments]
        command = parser_for("disttune moe").parse_args(arguments)
        layer, kind, counts = layer_in(command), engine_class(command.engine), command.tokens or tuning.TOKENS
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", options.through, "moe", *arguments, "-o", folder], check=True)
        show(f"the command took {time.perf_counter() - started:.1f} s")
        bench = Bench(kind(layer))
        versions = f"torch {torch.__version__}, Triton {triton.__version__}"
        show(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, {versions}")
        check_loader(bench.engine, folder)
        show_gains(bench, folder, counts)
        if options.brief:
            tuning.PARAMETERS = {
                name: values[: 2 if name in BRIEF else 1] for name, values in tuning.PARAMETERS.items()
            }
        leaders = search_exhaustively(bench, options.sizes, options.limit)
        bench.engine = kind(layer, specializes=True)
        show_regret(bench, folder, options.sizes, leaders)
        os.environ["TRITON_CACHE_DIR"], bench.engine = f"{scratch}/empty", kind(layer, specializes=True)
        show_script_time(bench, counts, options.sample)


if __name__ == "__main__":
    main()
