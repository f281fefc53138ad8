"""A small tensor-parallel engine that tunes its ops while it warms up. It needs transformers.

python examples/tp_engine.py
mpirun -n 3 python examples/tp_engine.py --check
torchrun --nproc-per-node 3 examples/tp_engine.py
"""

import argparse
import os
import socket
import sys
import time
import traceback
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
import tp_llama
import tp_source
from torch import Tensor
from transformers import GenerationConfig

import disttune

CHUNK = 32  # a prompt is read this many tokens at a time
BUCKETS = (1, CHUNK)  # so these are the only sizes worth tuning


class Engine:
    """Generates one sequence at a time, greedily. Every rank makes the same calls."""

    def __init__(self, source: Any, capacity: int, device: torch.device, tuned: bool) -> None:
        self.model = tp_llama.ShardedLlama(source, capacity, tp_llama.TUNED if tuned else tp_llama.PLAIN).to(device)
        if tuned:
            # The other layers call tuned ops themselves.
            disttune.tune_module(torch.nn.ModuleList(m for m in self.model.modules() if isinstance(m, torch.nn.Linear)))
        self.token = torch.zeros(1, dtype=torch.long, device=device)
        self.length = torch.zeros_like(self.token)
        self.graph: torch.cuda.CUDAGraph | None = None

    def warm_up(self, cache_path: str | None) -> None:
        with disttune.autotune(cache_path=cache_path, strategy="parallel", tuning_buckets=BUCKETS):
            list(self.generate([0] * (CHUNK - 1), 2))
        # A graph keeps the picks of the moment, so it comes after tuning. Gloo's collectives can't be captured.
        if dist.get_backend() == "nccl":
            self.capture()

    def capture(self) -> None:
        self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self.length.zero_()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.step(self.token)  # libraries set themselves up for a new stream on first use
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):  # NCCL has threads
            self.step(self.token)

    def step(self, tokens: Tensor) -> None:
        """Append `tokens`, and leave the next one in `self.token`."""
        positions = self.length + torch.arange(len(tokens), device=tokens.device)
        self.token.copy_(self.model(tokens, positions).argmax(dim=-1))
        self.length += len(tokens)

    def generate(self, prompt: list[int], count: int, stops: Collection[int] = ()) -> Iterator[int]:
        self.length.zero_()
        for chunk in torch.tensor(prompt, device=self.token.device).split(CHUNK):
            self.step(chunk)
        yield (token := int(self.token))
        for _ in range(count - 1):
            if token in stops:
                return
            if self.graph is None:
                self.step(self.token)
            else:
                self.graph.replay()
            yield (token := int(self.token))


def join_ranks(device_type: str) -> tuple[disttune.Communicator, torch.device]:
    """Start the tuner and the model's process group, under any launcher or none."""
    comm = disttune.init("gloo")  # This binds the rank's GPU. The tuner talks through torch.distributed's store.
    on_gpu = device_type == "cuda"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    hosts = comm.allgather(socket.gethostname())
    gpus = comm.allgather(str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // hosts.count(hosts[comm.rank]), 1))

    # mpirun gives torch.distributed no address to meet at, so rank 0 offers one.
    host, bound = ("127.0.0.1", "127.0.0.1") if len(set(hosts)) == 1 else (os.environ.get("MASTER_ADDR", hosts[0]), "")
    listener = socket.create_server((bound, 0)) if comm.rank == 0 else None
    port = comm.broadcast(listener and listener.getsockname()[1])
    store = dist.TCPStore(host, port, comm.world_size, comm.rank == 0, master_listen_fd=listener and listener.detach())
    backend = "nccl" if on_gpu and len(set(gpus)) == len(gpus) else "gloo"  # NCCL refuses ranks that share a GPU
    dist.init_process_group(backend, store=store, rank=comm.rank, world_size=comm.world_size)
    return comm, device


def find_source(args: argparse.Namespace, comm: disttune.Communicator) -> tp_source.Source:
    if args.random is not None:
        return tp_source.random_weights(args.random)
    source, problem = None, None
    try:
        source = tp_source.pretrained(args.model)
    except (OSError, ValueError) as error:
        problem = f"can't load {args.model}: {error}"
    # If one host lacks the model, no rank may use it.
    if not (problem := next(filter(None, comm.allgather(problem)), None)):
        if source.tokenizer is None:
            say(f"{args.model} has no tokenizer, so the prompt's bytes are its tokens")
        return source
    if args.model != tp_source.DEFAULT_MODEL:
        raise SystemExit(problem)
    say(f"{problem}\nusing RANDOM WEIGHTS in its shape instead")
    return tp_source.random_weights(tp_source.DEFAULT_SHAPE)


def capacity_for(tokens: int) -> int:
    return -(-tokens // CHUNK) * CHUNK


def timed(tokens: Iterator[int]) -> tuple[list[int], float]:
    """The tokens, and how many a second came after the first."""
    first, start = next(tokens), time.perf_counter()
    rest = list(tokens)
    return [first, *rest], len(rest) / (time.perf_counter() - start)


def buckets_tuned() -> int:
    return sum(stats.tuned for stats in disttune.AutoTuner.get().stats.values())


def plain_tokens(model: Any, prompt: list[int], count: int, stops: list[int]) -> list[int]:
    # The model's own settings may sample, or penalise repeats.
    model.generation_config = GenerationConfig(eos_token_id=stops or None, pad_token_id=0)
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
    return output[0, len(prompt) :].tolist()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


@torch.no_grad()
def serve(args: argparse.Namespace, comm: disttune.Communicator, device: torch.device) -> None:
    source = find_source(args, comm)
    if not (prompt := source.encode(args.prompt)):
        raise SystemExit("the prompt is empty")
    tp_llama.check_fits(source.config, comm.world_size, length := len(prompt) + args.new_tokens)
    whole = source.load(device, getattr(torch, args.dtype))
    ends = whole.generation_config.eos_token_id
    stops = [ends] if isinstance(ends, int) else ends or []
    engine = Engine(whole, capacity_for(length), device, tuned=not args.untuned)
    checks = args.check and comm.rank == 0
    expected = plain_tokens(whole.to(device), prompt, args.new_tokens, stops) if checks else None
    del whole

    comm.barrier()
    start = time.perf_counter()
    engine.warm_up(None if args.untuned else args.cache)
    graphs = "no CUDA graph" if engine.graph is None else "CUDA graph"
    say(f"{comm.world_size} rank(s) on {device.type}, {args.dtype}, {dist.get_backend()}, {graphs}")
    say(f"warm-up: {time.perf_counter() - start:.2f} s, {buckets_tuned()} buckets tuned")

    with disttune.autotune(False, strict=args.check):  # in a check, a size that the warm-up missed is a failure too
        tokens, rate = timed(engine.generate(prompt, args.new_tokens, stops))
    say(f"{source.decode(tokens)}\n{len(tokens)} tokens, {rate:.1f} tokens/s")
    if args.check:
        expected = comm.broadcast(expected)
        if wrong := [theirs for theirs in comm.allgather(tokens) if theirs != expected]:
            hint = "" if args.dtype == "float32" else f"\nIn {args.dtype}, rounding alone can change a token."
            raise SystemExit(f"check: MISMATCH\n      engine: {wrong[0]}\ntransformers: {expected}{hint}")
        say("check: the same tokens as plain transformers")


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--model", default=tp_source.DEFAULT_MODEL, help="a hub name or a folder (%(default)s)")
    weights.add_argument("--random", metavar="SHAPE", help=f"random weights: {', '.join(tp_source.SHAPES)} or a config")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--new-tokens", type=int, default=32, metavar="N")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--cache", default="disttune-cache.json", metavar="PATH")
    parser.add_argument("--untuned", action="store_true", help="run torch's own ops")
    parser.add_argument("--check", action="store_true", help="fail unless plain transformers gives the same tokens")
    args = parser.parse_args(arguments)
    if args.new_tokens < 1:
        parser.error("--new-tokens must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")
    args.dtype = args.dtype or ("bfloat16" if args.device == "cuda" and not args.check else "float32")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        serve(args, *join_ranks(args.device))
    except BaseException as error:
        print(error if isinstance(error, SystemExit) else traceback.format_exc(), file=sys.stderr, flush=True)
        os._exit(1)  # A normal exit would wait in MPI_Finalize, for ranks that wait for this one.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
