"""One rank of a GPU test of the collective ops: `collective_job SCENARIO FOLDER DEVICE`. Writes `FOLDER/RANK.json`."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import disttune
from disttune.ops import all_reduce, row_parallel_linear
from disttune.ops.collectives.all_reduce_runner import AllReduceRunner
from disttune.ops.collectives.host_link import SLOT_BYTES
from disttune.ops.collectives.row_parallel_runner import RowParallelRunner
from tests.ranks.collective_checks import (
    LAYER_TACTICS,
    REDUCTIONS,
    bits_of,
    check_close,
    check_layer,
    check_reduction,
    forced,
    numbers,
    shards,
)
from tests.ranks.gpu_job import TIMEOUT_S, join

OPS = "disttune::all_reduce", "disttune::row_parallel_linear"


def check_shared_sums_in_a_row(device):
    """An upload may still be under way when the next sum, or the next part of this one, begins."""
    for count in (4096, SLOT_BYTES + 5):
        ramp = torch.arange(count, dtype=torch.float32, device=device)
        with forced("disttune::all_reduce", "shared"):
            sums = [all_reduce(ramp + turn + dist.get_rank()) for turn in range(8)]
        assert all(torch.equal(total, 2 * (ramp + turn) + 1) for turn, total in enumerate(sums))


def over_gloo(folder, device):
    join("gloo", folder)
    disttune.init(timeout_s=TIMEOUT_S)
    bits = [check_reduction(tactic, None, device) for tactic in REDUCTIONS]
    bits += [check_layer(tactic, None, device) for tactic in LAYER_TACTICS]
    check_shared_sums_in_a_row(device)
    x, weight, bias, expected = (t.to(device) for t in shards(2, (32, 16), 64, dist.get_rank()))

    def model(x):
        return all_reduce(row_parallel_linear(x, weight, bias) / 2)

    tuner, runs = disttune.AutoTuner.get(), []
    for function in (model, torch.compile(model, fullgraph=True)):
        tuner.clear_cache()
        tuner.reset_statistics()
        with disttune.autotune(cache_path=folder / "cache.json"), torch.inference_mode():
            y = function(x)
        check_close(y, expected, 1e-4)
        assert (tuner.stats.of("disttune::linear").hits == 0) == (device == "cuda")
        bits.append(bits_of([y]))
        runs.append([[tuner.stats[op].samples > 0, tuner.stats[op].hits, tuner.stats[op].failures] for op in OPS])
    for _ in range(4):  # repeated hits take a shorter path
        check_close(model(x), expected, 1e-4)
    return {"bits": bits, "runs": runs}


def captured_on_nccl(folder, device):
    """The public functions don't communicate in a group of one, so the runners are called too."""
    torch.cuda.set_device(0)
    join("nccl", folder)
    x, weight, bias, _ = (t.to(device) for t in shards(7, (16,), 9, 0))
    reducer, layer = (kind(dist.group.WORLD, device) for kind in (AllReduceRunner, RowParallelRunner))

    def step():
        sums = [reducer.forward([x], tactic=tactic) for tactic in REDUCTIONS]
        products = [layer.forward([x, weight], tactic=tactic, bias=bias) for tactic in LAYER_TACTICS]
        sums += reducer.run(x), all_reduce(x)
        products += layer.run(x, weight, bias), row_parallel_linear(x, weight, bias)
        return sums, products

    step()  # NCCL makes its communicator on first use
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread calls CUDA meanwhile.
    with disttune.autotune(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        sums, products = step()
    x.copy_(numbers(x.shape, x.dtype, 7))
    graph.replay()
    for total in sums:
        check_close(total, x, 0)
    for product in products:
        check_close(product, torch.nn.functional.linear(x, weight, bias), 1e-4)
    graph.reset()  # NCCL doesn't shut down while a graph holds its kernels
    return {"backend": reducer.backend, "samples": sum(disttune.AutoTuner.get().stats.of(op).samples for op in OPS)}


if __name__ == "__main__":
    scenario, folder, device = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(globals()[scenario](folder, device)))
    dist.destroy_process_group()
