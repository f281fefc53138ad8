"""One start of the example engine, on each rank. Rank 0 writes what it measured to a file."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import tp_engine
import tp_llama

import disttune


@torch.no_grad()
def measure(rounds: int, args, comm: disttune.Communicator, device: torch.device) -> dict:
    source = tp_engine.find_source(args, comm)
    prompt = source.encode(args.prompt)
    capacity = tp_engine.capacity_for(len(prompt) + args.new_tokens)
    tp_llama.check_fits(source.config, comm.world_size, capacity)
    whole = source.load(device, getattr(torch, args.dtype))
    names = ["tuned", "untuned"] if rounds else ["tuned"]
    engines = {name: tp_engine.Engine(whole, capacity, device, tuned=name == "tuned") for name in names}
    del whole

    # Only the first warm-up is timed, since a second would find the libraries loaded.
    if device.type == "cuda":
        torch.cuda.synchronize()
    comm.barrier()
    start = time.perf_counter()
    engines["tuned"].warm_up(args.cache)
    warm_up_s = max(comm.allgather(time.perf_counter() - start))

    rates: dict[str, list[float]] = {name: [] for name in names}
    if rounds:
        engines["untuned"].warm_up(None)
    with disttune.autotune(False, strict=True):
        for turn in range(rounds):
            for name in names[:: -1 if turn % 2 else 1]:
                rates[name].append(tp_engine.timed(engines[name].generate(prompt, args.new_tokens))[1])

    where = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} thread(s) a rank"
    )
    graphs = "no CUDA graph" if engines["tuned"].graph is None else "CUDA graph"
    weights = args.model if source.folder else f"{args.random or args.model} with random weights"
    setup = f"{weights}, {args.dtype}, {comm.world_size} rank(s), {where}, {dist.get_backend()}, {graphs}"
    return {"setup": setup, "warm_up_s": warm_up_s, "buckets": tp_engine.buckets_tuned(), "rates": rates}


def main() -> None:
    report, rounds, *arguments = sys.argv[1:]
    args = tp_engine.parse_arguments(arguments)
    comm, device = tp_engine.join_ranks(args.device)
    result = measure(int(rounds), args, comm, device)
    if comm.rank == 0:
        Path(report).write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
