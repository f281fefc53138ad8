"""A program that knows only FlashInfer, with an op in the manner of its MoE. It reports what each rank has launched."""

import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from flashinfer import autotuner as fi

from tests.integrations.flashinfer_takeover import no_cuda

TACTICS, BEST, WRONG = 24, 17, 5
CONFIG = fi.TuningConfig(
    dynamic_tensor_specs=(fi.DynamicTensorSpec((0, 2), (0, 0), (8, 16), fi.make_bucket_mapper((8, 16), True)),)
)
launches = Counter()


class Experts(fi.TunableRunner):
    def __init__(self, tp_rank):
        self.tp_rank, self.tiles = tp_rank, [64, 128]  # the base class hashes a list's address

    def cost(self, tactic):
        return {WRONG: 0.0, BEST: 0.001}.get(tactic, 0.012 + 0.0005 * tactic)

    def get_valid_tactics(self, inputs, profile):
        return list(range(TACTICS))

    def forward(self, inputs, tactic=-1, do_preparation=False):
        x, weight, out = inputs
        if not do_preparation:
            launches[tactic] += 1
            time.sleep(self.cost(tactic))
            torch.mm(x, weight, out=out).add_(tactic == WRONG)


class Brief(Experts):
    def get_valid_tactics(self, inputs, profile):
        return [0, BEST]


class TimingOnly(Brief):
    def forward(self, inputs, tactic=-1):
        time.sleep(self.cost(tactic))


class Reducing(Brief):
    def forward(self, inputs, tactic=-1):
        super().forward(inputs, tactic)
        dist.all_reduce(inputs[2])


class Outer(Brief):
    def forward(self, inputs, tactic=-1):
        fi.AutoTuner.get().choose_one("inner", [Brief(self.tp_rank)], fi.TuningConfig(), inputs)
        super().forward(inputs, tactic)


class Staged(Experts):
    def get_valid_tactics(self, inputs, profile):
        return fi.AutoTuner.get().rank_tactics("stage", [Experts(self.tp_rank)], fi.TuningConfig(), inputs, k=3)


class Uneven(Experts):
    """The ranks have different keys, so each tunes alone, and they have different favourites."""

    def get_cache_key_extras(self, inputs):
        return (self.tp_rank,)

    def get_valid_tactics(self, inputs, profile):
        return [0, 1]

    def cost(self, tactic):
        return 0.0005 if tactic == self.tp_rank else 0.005


def call(name, runner, rows):
    inputs = [torch.randn(rows, 4), torch.randn(4, 4), torch.empty(rows, 4)]
    runner, tactic = fi.AutoTuner.get().choose_one(name, [runner], CONFIG, inputs)
    runner(inputs, tactic=tactic)
    if not isinstance(runner, Brief):
        torch.testing.assert_close(inputs[2], inputs[0] @ inputs[1])
    return tactic


def main(rank):
    no_cuda.stand_in()
    tuner, inputs = fi.AutoTuner.get(), [torch.ones(7, 4), torch.ones(4, 4), torch.ones(7, 4)]
    shapes = tuple(tuple(value.shape) for value in inputs)
    report = {"found before": tuner.search_cache("moe", [Experts(rank)], shapes, CONFIG, inputs=inputs)[:3]}
    with fi.autotune():
        call("moe", Experts(rank), 16)
    report["launches"] = dict(launches)
    report["found"] = tuner.search_cache("moe", [Experts(rank)], shapes, CONFIG, inputs=inputs)[:3]
    report["served"] = [call("moe", Experts(rank), rows) for rows in (3, 13)]
    if dist.is_initialized():
        with fi.autotune():
            report["outer"] = call("outer", Outer(rank), 16)
            report["staged"] = call("staged", Staged(rank), 16)
    report["timed by FlashInfer"] = list(no_cuda.own_timings)
    if dist.is_initialized():
        uneven = Uneven(rank)  # FlashInfer's own cache knows it by an address
        with fi.autotune():
            report["uneven"] = [call("uneven", uneven, 16)]
            report["reducing"] = call("reducing", Reducing(rank), 16)
            report["unchecked"] = call("unchecked", TimingOnly(rank), 16)
        report["uneven"].append(call("uneven", uneven, 16))
    Path(f"rank{rank}.report").write_text(json.dumps(report))


def worker(rank, port):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    fi.set_autotune_process_group(dist.group.WORLD)
    main(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1:]:
        torch.multiprocessing.start_processes(worker, (sys.argv[1],), nprocs=2, start_method="fork")
    else:
        main(int(os.environ.get("PMI_RANK") or os.environ.get("RANK", 0)))
