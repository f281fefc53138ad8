"""Made-up weights, tokens and routes for a layer. Every rank and every run makes the same."""

from typing import NamedTuple

import torch

from disttune.integrations.moe.layer import Layer

# The spread of the experts' mean scores, against 1 for a token's own. Of 128 experts with 8 to a token, the busiest
# then get about six times the mean.
_SKEW = 0.4
_MOST_DRAWS, _DRAWN_TOKENS = 33, 4096
_FP8_SPREAD = 64.0  # of the stored numbers, whose largest is 448


class Routes(NamedTuple):
    weights: torch.Tensor
    ids: torch.Tensor  # this GPU's experts are the first


class Operands:
    def __init__(self, layer: Layer, device: torch.device) -> None:
        self.layer, self._device = layer, device
        self._dtype = getattr(torch, layer.dtype)
        generator = torch.Generator(device).manual_seed(0)
        (self.w1, self.w1_scale), (self.w2, self.w2_scale) = (self._weight(s, generator) for s in layer.weight_shapes)
        everyone = torch.arange(layer.experts + layer.shared_experts, dtype=torch.int32, device=device)
        self.expert_map = None if layer.ep == 1 else everyone.where(everyone < layer.local_experts, -1)
        self._routes: dict[tuple[int, bool], Routes] = {}

    def tokens(self, count: int) -> torch.Tensor:
        generator = torch.Generator(self._device).manual_seed(1)
        return torch.randn(count, self.layer.hidden_size, generator=generator, device=self._device, dtype=self._dtype)

    def routes(self, count: int, *, local: bool = False) -> Routes:
        """They depend on the count alone, so the check can't change them. With `local`, other GPUs' experts are -1."""
        if (count, local) not in self._routes:
            weights, ids = draw_routes(self.layer, count)
            ids = ids.where(ids < self.layer.local_experts, -1) if local else ids
            self._routes[count, local] = Routes(weights.to(self._device), ids.to(self._device))
        return self._routes[count, local]

    def _weight(
        self, shape: tuple[int, int, int], generator: torch.Generator
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """With its scales. A product keeps the size of its input."""
        (experts, rows, columns), block, device = shape, self.layer.block, self._device
        spread = columns**-0.5
        if block is None:
            return torch.empty(shape, dtype=self._dtype, device=device).normal_(0, spread, generator=generator), None
        weight = torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
        for expert in weight:  # one at a time, as all of them in a wider dtype might not fit
            values = torch.randn(rows, columns, generator=generator, device=device)
            expert.copy_(values.clamp_(-4, 4).mul_(_FP8_SPREAD))
        # They differ, so that a configuration which reads the wrong one fails the check.
        scales = torch.rand(experts, rows // block[0], columns // block[1], generator=generator, device=device) + 0.5
        return weight, scales * (spread / _FP8_SPREAD)


def draw_routes(layer: Layer, count: int) -> Routes:
    """On the CPU. Some experts are more popular than others, as in a trained model.

    The time for a few tokens depends on how many experts they reach, so this takes the median of several draws.
    """
    generator = torch.Generator().manual_seed(0)
    popularity = _SKEW * torch.randn(layer.experts, generator=generator)
    draws = min(max(_DRAWN_TOKENS // count, 1), _MOST_DRAWS)
    scores = torch.randn(draws, count, layer.experts, generator=generator) + popularity
    best, ids = scores.topk(layer.top_k)
    reached = [int((own.unique() < layer.experts // layer.ep).sum()) for own in ids]
    useful = sorted((draw for draw in range(draws) if reached[draw]), key=reached.__getitem__)
    chosen = useful[len(useful) // 2] if useful else 0
    if not useful:  # there would be nothing to time, or to compare
        ids[0, 0, 0] = 0
    shared = torch.arange(layer.shared_experts).expand(count, -1)
    weights = torch.cat([best[chosen].softmax(1), torch.ones(shared.shape)], 1)
    return Routes(weights, torch.cat([ids[chosen] + layer.shared_experts, shared], 1).int())
