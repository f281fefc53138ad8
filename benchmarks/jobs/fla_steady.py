"""Runs `fla_job.py` under `disttune run`, and then compares many more steps with those under Triton's own tuner.

The two take turns in one process, as the step is bound by the host, whose speed differs from process to process.
"""

import runpy
import statistics
import time
from pathlib import Path

import torch

from disttune.integrations.triton import install, uninstall

ROUNDS, STEPS = 60, 10

job = runpy.run_path(str(Path(__file__).with_name("fla_job.py")))
inputs = [job[name] for name in "qkv"]


def step() -> tuple[float, list[torch.Tensor]]:
    for tensor in inputs:
        tensor.grad = None
    torch.cuda.synchronize()
    start = time.perf_counter()
    out = job["chunk_gla"](*inputs, job["gate"])[0]
    out.sum().backward()
    torch.cuda.synchronize()
    return time.perf_counter() - start, [out.detach().float(), *(tensor.grad.float() for tensor in inputs)]


times_s: dict[str, list[float]] = {"triton": [], "disttune": []}
results = {}
for _ in range(ROUNDS):
    for name, switch in (("triton", uninstall), ("disttune", install)):
        switch()
        _, results[name] = step()  # Triton tunes in the first round, and fla-core has it store the picks
        times_s[name] += [step()[0] for _ in range(STEPS)]

theirs, ours = (1e3 * statistics.median(times) for times in times_s.values())
print(f"steady step: {ours:.3f} ms, against {theirs:.3f} ms under Triton's tuner ({theirs / ours:.3f}x)")
errors = (((own - plain).norm() / plain.norm()).item() for plain, own in zip(*results.values(), strict=True))
print(f"relative difference of the output and the gradients: {', '.join(f'{error:.1e}' for error in errors)}")
