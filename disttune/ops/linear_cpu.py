"""The CPU tactics of `linear`. Each reaches another BLAS routine, or gives the same one another shape."""

from dataclasses import dataclass

import torch
from torch import Tensor

TRANSPOSED = "transposed"
MATVEC = "matvec"

_MAX_MATVEC_ROWS = 4  # It reads the whole weight again for each row.
_MAX_BLOCKS = 64  # Each block costs a call from Python.


@dataclass(frozen=True)
class Blocked:
    """One product for each `size` rows or columns of the result, so that its operands can stay in cache."""

    over: str  # "rows" or "columns"
    size: int


_BLOCKED = (*(Blocked("columns", size) for size in (128, 512, 2048)), *(Blocked("rows", size) for size in (64, 512)))


def tactics(m: int, n: int) -> list[str | Blocked]:
    """The tactics worth timing for a result of `m` rows and `n` columns."""
    extent = {"rows": m, "columns": n}
    blocked = [tactic for tactic in _BLOCKED if tactic.size < extent[tactic.over] <= tactic.size * _MAX_BLOCKS]
    return [TRANSPOSED, MATVEC, *blocked] if m <= _MAX_MATVEC_ROWS else [TRANSPOSED, *blocked]


def run(tactic: str | Blocked, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(tactic, Blocked):
        return _blocked(tactic, x, weight, bias)
    if tactic == TRANSPOSED:
        return _transposed(x, weight, bias)
    if tactic == MATVEC:
        return _matvec(x, weight, bias)
    raise ValueError(f"linear has no tactic {tactic!r}")


def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = torch.mm(weight, x.t()) if bias is None else torch.addmm(bias[:, None], weight, x.t())
    return y.t().contiguous()


def _matvec(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = [torch.mv(weight, row) if bias is None else torch.addmv(bias, weight, row) for row in x.unbind()]
    return rows[0][None] if len(rows) == 1 else torch.stack(rows)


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
