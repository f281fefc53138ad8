"""Runs `fla_job.py`, then times many more steps. Saves the median step, the output and the gradients to argv[1]."""

import runpy
import statistics
import sys
import time
from pathlib import Path

import torch

STEPS = 300

job = runpy.run_path(str(Path(__file__).with_name("fla_job.py")))
inputs, times_s = [job[name] for name in "qkv"], []
for _ in range(STEPS):
    for tensor in inputs:
        tensor.grad = None
    torch.cuda.synchronize()
    start = time.perf_counter()
    out = job["chunk_gla"](*inputs, job["gate"])[0]
    out.sum().backward()
    torch.cuda.synchronize()
    times_s.append(time.perf_counter() - start)
torch.save((statistics.median(times_s), [out.detach(), *(tensor.grad for tensor in inputs)]), sys.argv[1])
