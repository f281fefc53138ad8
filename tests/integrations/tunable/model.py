"""One model with every kind of tunable op, so that a mode costs one compilation."""

import functools
import threading

import torch
from torch._subclasses.fake_tensor import is_fake

import disttune
from disttune.ops import linear
from tests.tuner.scripted import FAST, SLOW, Clock

TACTICS = ["plain", "few_rows", "many_rows"]
OPS = ["project", "moments", "store", "gather", "double", "opaque"]
WIDTH = 8

_lock = threading.Lock()
python_calls = [0]


@functools.cache
def tally(device_type):
    """How often each tactic of each op has run. It is on the device, so a CUDA graph's replay counts too."""
    return torch.zeros(len(OPS), len(TACTICS), dtype=torch.int64, device=device_type)


def launches(device_type, function, *args):
    """The result of a call, and how often it ran each tactic."""
    tally(device_type).zero_()
    result = function(*args)
    counts = tally(device_type).tolist()
    return result, {
        (op, t): n for op, row in zip(OPS, counts, strict=True) for t, n in zip(TACTICS, row, strict=True) if n
    }


def best_for(rows):
    return "few_rows" if rows <= 4 else "many_rows"


def work(op, tactic, x):
    if torch.compiler.is_dynamo_compiling() or is_fake(x):
        return
    with _lock:
        python_calls[0] += 1
        tally(x.device.type)[OPS.index(op), TACTICS.index(tactic)].add_(1)
    is_best = tactic == best_for(x.shape[0])
    if not x.is_cuda:
        Clock.spend(FAST if is_best else SLOW)
    elif not is_best:
        torch.cuda._sleep(8_000_000)  # about 4 ms, which other tests on the same GPU don't outweigh


def transposed(y):
    return y.t().contiguous().t()


@disttune.tunable(TACTICS, dynamic={"x": 0, "residual": 0})
def project(x, w, residual=None, scale=1.0, *, shift=0, activation="none", dtype=None, tactic):
    """Scalars of every kind. The result isn't contiguous."""
    work("project", tactic, x)
    y = (x @ w) * scale + shift
    y = y if residual is None else y + residual
    y = y.tanh() if activation == 'the "tanh"' else y
    return transposed(y).to(dtype or x.dtype)


@disttune.tunable(lambda x: TACTICS if x.shape[0] > 4 else TACTICS[:2], dynamic={"x": 0})
def moments(x, *, tactic):
    """Several outputs and dtypes, among them an input, a view of it, and one that is transposed."""
    work("moments", tactic, x)
    square = x * x
    return transposed(square), x, x[:, 1:], None, x > 0


@disttune.tunable(TACTICS, dynamic={"x": 0, "out": 0}, mutates=("out", "total"))
def store(x, out, total, *, tactic):
    """Writes a view and a buffer, and returns one of them beside a new tensor."""
    work("store", tactic, x)
    out.copy_(x * 3)
    total.add_(x.detach().sum(0))
    return out, x - 1


@disttune.tunable(TACTICS, dynamic={"parts": 0})
def gather(parts, *, tactic):
    work("gather", tactic, parts[0])
    return [torch.cat(parts, 1)]


@disttune.tunable(TACTICS, mutates="x")
def double(x, *, tactic):
    work("double", tactic, x)
    x.mul_(2)


@disttune.tunable(TACTICS, dynamic={"x": 0})
def opaque(x, *, tactic):
    """Like a kernel, it can't be traced, and autograd can't see into it."""
    assert x.data_ptr()
    work("opaque", tactic, x)
    return x.detach().sin()


opaque.register_fake(torch.empty_like)
opaque.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, WIDTH, generator=generator).to(device) / 4)
        self.register_buffer("total", torch.zeros(WIDTH, device=device))
        self.register_buffer("table", torch.ones(2, WIDTH, dtype=torch.float64, device=device))

    def forward(self, x):
        rows, device = x.shape[0], x.device
        y = project(x[:, ::2], self.weight.t(), scale=0.5, shift=x.shape[1], activation='the "tanh"')
        y = project(x[:, :WIDTH], self.weight, transposed(y * 2)).contiguous()
        square, same, view, _, positive = moments(y)
        wide = torch.zeros(rows, 2 * WIDTH, device=device)
        written, less = store(square.contiguous(), wide[:, WIDTH:], self.total)
        # Gaps are in the key, and compiled code returns a dense copy in place of the view.
        (joined,) = gather([wide, less, same, view.contiguous(), opaque(written)])
        constant = torch.tensor([1.5], device=device)
        double(constant)
        half = project(self.table, self.table.t(), dtype=torch.bfloat16)
        return linear(y, self.weight), joined * constant, positive, half


def batch(rows, device):
    return torch.randn(rows, 2 * WIDTH, generator=torch.Generator().manual_seed(rows)).to(device)
