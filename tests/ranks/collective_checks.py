"""What a rank checks of one tactic of a collective op, on any device. The checks return the bits that it got."""

import hashlib
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F

from disttune.ops import all_reduce, row_parallel_linear
from disttune.ops.collectives.reductions import GATHER, SCATTER, SHARED, Chunked
from disttune.ops.collectives.row_parallel_runner import Overlapped, Whole
from disttune.serving.lookup import Lookup
from disttune.tuner.chooser import Chooser

REDUCTIONS = [-1, GATHER, SCATTER, SHARED, Chunked(2), Chunked(4)]
LAYER_TACTICS = [-1, Whole(-1), *map(Whole, (GATHER, SCATTER, SHARED)), Overlapped("rows", 2), Overlapped("columns", 4)]

_TENSORS = [
    ((), torch.float32),
    ((0, 3), torch.float32),
    ((5, 7), torch.float32),
    ((12,), torch.float64),
    ((3, 11), torch.bfloat16),
    ((13,), torch.float16),
    ((2, 5), torch.int64),
    ((7,), torch.int8),
    ((3,), torch.complex64),
]
_LAYERS = [(7, 9, torch.float32), (1, 1, torch.float16), (0, 3, torch.float32), (6, 5, torch.float16)]


def forced(op, tactic):
    def choose(self, arguments, signature):
        return Lookup(None, (), tactic=tactic if arguments[0] == op else -1, is_settled=False)

    return mock.patch.object(Chooser, "choose", choose)


def numbers(shape, dtype, seed):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (values if dtype.is_floating_point else (values * 30).long()).to(dtype)


def shards(rows, widths, columns, rank):
    """This rank's `x` and `weight`, the bias, and the result of the whole layer."""
    shapes = (rows, sum(widths)), (columns, sum(widths)), (columns,)
    x, weight, bias = (numbers(shape, torch.float32, seed) for seed, shape in enumerate(shapes))
    return x.split(widths, 1)[rank].clone(), weight.split(widths, 1)[rank].clone(), bias, F.linear(x, weight, bias)


def check_close(actual, expected, margin=1e-5):
    """`torch.testing` would cost each rank most of a second in imports."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.allclose(actual, expected, rtol=0, atol=margin), (actual, expected)


def bits_of(results):
    return hashlib.sha256(repr([result.tolist() for result in results]).encode()).hexdigest()


def check_reduction(tactic, group, device):
    rank, size, results = dist.get_rank(group), dist.get_world_size(group), []
    for shape, dtype in _TENSORS:
        parts = [numbers(shape, dtype, seed) for seed in range(size)]
        x = parts[rank].to(device, copy=True)
        if rank == 1 and x.dim() == 2:
            x = x.t().contiguous().t()
        # Gloo's threads write to the result, which torch forbids unless they are in inference mode too.
        with forced("disttune::all_reduce", tactic), torch.inference_mode():
            results.append(y := all_reduce(x, group))
        assert y.is_contiguous() and torch.equal(x.cpu(), parts[rank])
        margin = 8 * torch.finfo(dtype).eps if dtype.is_floating_point else 0
        check_close(y.cpu(), sum(parts), margin)
    return bits_of(results)


def check_layer(tactic, group, device):
    rank, size, results = dist.get_rank(group), dist.get_world_size(group), []
    widths = (5, 3, 0, 4)[:size]
    for rows, columns, dtype in _LAYERS:
        *operands, expected = shards(rows, widths, columns, rank)
        x, weight, bias = (operand.to(device, dtype) for operand in operands)
        before = x.clone()
        with forced("disttune::row_parallel_linear", tactic):
            results.append(y := row_parallel_linear(x[None], weight, bias, group))
        assert y.is_contiguous() and torch.equal(x, before)
        check_close(y.cpu(), expected[None].to(dtype), 32 * torch.finfo(dtype).eps)
    return bits_of(results)
