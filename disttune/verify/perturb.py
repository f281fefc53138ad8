"""Other values for an argument. Each function takes its values, and leaves them alone."""

import torch

from disttune.verify.compare import BF16_ROUNDOFF, is_float, roundoff_of


def perturbed(values: torch.Tensor, roundoff: float, generator: torch.Generator) -> torch.Tensor | None:
    """Each float moves by -1, 0 or 1 in the last place that an op working to `roundoff` keeps."""
    if not is_float(values.dtype) or not values.numel():
        return None
    wide = values.to(torch.float64 if values.dtype == torch.float64 else torch.float32)
    finite = wide.nan_to_num(0.0, 0.0, 0.0)
    if values.element_size() > 1 and torch.equal(finite, finite.round()):  # positions, counts or a mask
        return None
    steps = torch.empty_like(wide).random_(-1, 2, generator=generator)
    last_place = max(roundoff, torch.finfo(values.dtype).eps / 2)
    if last_place > BF16_ROUNDOFF:  # so few fp8 numbers move that their sums move as those of bfloat16 would
        steps *= torch.empty_like(wide).uniform_(generator=generator) < (BF16_ROUNDOFF / last_place) ** 2
    # Within the range that it had, so that a probability stays one.
    moved = torch.addcmul(finite, finite, steps, value=1.5 * last_place).clamp(*finite.aminmax())
    return torch.where(wide.isfinite(), moved, wide).to(values.dtype)


def perturbation_size(values: torch.Tensor, working: float, has_narrow_operand: bool) -> float:
    """Beside 16-bit operands, float32 holds what needs its precision, such as running sums of logarithms."""
    own = roundoff_of(values.dtype)
    return own if has_narrow_operand or values.dtype != torch.float32 else max(own, working)


def is_uniform(bits: torch.Tensor) -> bool:
    """Whether it is empty or zero, or its rows are all the same, as those of a dummy batch are."""
    bits = bits.squeeze()
    if bits.numel() <= 1:
        return not bool(bits.any())
    # A look at the two ends settles it for real data.
    first, last = (bits[(end,) * max(bits.dim() - 1, 1)] for end in (0, -1))
    return torch.equal(first, last) and torch.equal(bits, first.expand_as(bits))


def varied(values: torch.Tensor, generator: torch.Generator, *, keeps_sign: bool = False) -> torch.Tensor:
    """Random values of about the same size."""
    if not is_float(values.dtype):
        moves = torch.empty(values.shape, dtype=torch.bool, device=values.device).random_(generator=generator)
        if values.dtype == torch.bool:
            return values ^ moves
        # By one, towards zero, so that an index stays in range.
        return torch.where(moves, torch.where(values > 0, values - 1, values + 1), values)
    wide = values.float().nan_to_num(0.0, 0.0, 0.0)
    if keeps_sign or values.numel() == 1:
        other = wide.masked_fill(wide == 0, 1.0) * torch.empty_like(wide).uniform_(0.25, 0.8, generator=generator)
    else:
        size = wide.abs().mean()
        other = torch.empty_like(wide).normal_(generator=generator) * size.masked_fill(size == 0, 1.0)
    limit = min(torch.finfo(values.dtype).max, torch.finfo(torch.float32).max)
    return other.clamp(-limit, limit).to(values.dtype)
