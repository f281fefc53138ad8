"""The CPU tactics of `linear`. Each reaches another routine or library, or gives the same one another shape."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

TRANSPOSED = "transposed"
MATVEC = "matvec"
ONEDNN = "onednn"
ONEDNN_TRANSPOSED = "onednn_transposed"

_MAX_MATVEC_ROWS = 4  # It reads the whole weight again for each row.
_MAX_BATCHED_ROWS = 64  # Beyond this, the plain product fills the threads too.
_MAX_BLOCKS = 64  # Each block costs a call from Python.
_VECTOR_ROWS = 16  # A transposed product lays the rows along its vectors.


@dataclass(frozen=True)
class Blocked:
    """One product for each `size` rows or columns of the result, so that its operands can stay in cache."""

    over: str  # "rows" or "columns"
    size: int


@dataclass(frozen=True)
class Batched:
    """The weight as a batch of up to `parts` equal matrices. A BLAS threads that, if not a single row."""

    parts: int


Tactic = str | Blocked | Batched

_BATCHED = (Batched(8), Batched(64))
_BLOCKED = (*(Blocked("columns", size) for size in (128, 512, 2048)), *(Blocked("rows", size) for size in (64, 512)))


def tactics(m: int, n: int, dtype: torch.dtype, *, transposed: bool = False) -> list[Tactic]:
    """The tactics worth timing for a result of `m` rows and `n` columns."""
    extent = {"rows": m, "columns": n}
    blocked = [tactic for tactic in _BLOCKED if tactic.size < extent[tactic.over] <= tactic.size * _MAX_BLOCKS]
    matvec = [MATVEC] if m <= _MAX_MATVEC_ROWS else []
    # Torch sends 16-bit products to oneDNN by itself, where the CPU suits, but float32 ones to its BLAS.
    has_onednn = dtype == torch.float32 and torch.backends.mkldnn.is_available()
    onednn = [ONEDNN, ONEDNN_TRANSPOSED] if has_onednn and not transposed else []  # each call would copy the weight
    batched = [tactic for tactic in _BATCHED if m <= _MAX_BATCHED_ROWS and n % tactic.parts == 0]
    return [TRANSPOSED, *matvec, *onednn, *blocked, *batched]


def yields_to_torch(tactic: object, m: int) -> bool:
    """A transposed product that wins at its bucket's power of two can lose a third on a ragged count of rows."""
    return tactic in (TRANSPOSED, ONEDNN_TRANSPOSED) and m % _VECTOR_ROWS != 0 and m.bit_count() != 1


def run(tactic: Tactic, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(tactic, Batched):
        return _batched(tactic, x, weight, bias)
    if isinstance(tactic, Blocked):
        return _blocked(tactic, x, weight, bias)
    if tactic == TRANSPOSED:
        return _transposed(x, weight, bias)
    if tactic == MATVEC:
        return _matvec(x, weight, bias)
    if tactic == ONEDNN:
        return _onednn(x, weight, bias)
    if tactic == ONEDNN_TRANSPOSED:
        y = _onednn(weight, x, None).t().contiguous()
        return y if bias is None else y.add_(bias)
    raise ValueError(f"linear has no tactic {tactic!r}")


def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = torch.mm(weight, x.t()) if bias is None else torch.addmm(bias[:, None], weight, x.t())
    return y.t().contiguous()


def _matvec(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = [torch.mv(weight, row) if bias is None else torch.addmv(bias, weight, row) for row in x.unbind()]
    return rows[0][None] if len(rows) == 1 else torch.stack(rows)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # It reads an operand's memory as if there were no gaps in it.
    x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _batched(tactic: Batched, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    m, (n, k) = x.shape[0], weight.shape
    parts = math.gcd(n, tactic.parts)
    operands = x.expand(parts, m, k), weight.view(parts, n // parts, k).mT
    y = torch.bmm(*operands) if bias is None else torch.baddbmm(bias.view(parts, 1, -1), *operands)
    return y.view(1, n) if m == 1 else y.transpose(0, 1).contiguous().view(m, n)


def _blocked(tactic: Blocked, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The inner dimension stays whole: partial sums in a 16-bit dtype would lose precision.
    y = x.new_empty(x.shape[0], weight.shape[0])
    if tactic.over == "rows":
        for rows, out in zip(x.split(tactic.size), y.split(tactic.size), strict=True):
            _product_into(out, rows, weight, bias)
    else:
        for start in range(0, weight.shape[0], tactic.size):
            block = slice(start, start + tactic.size)
            _product_into(y[:, block], x, weight[block], None if bias is None else bias[block])
    return y


def _product_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(x, weight.t(), out=out)
    else:
        torch.addmm(bias, x, weight.t(), out=out)
