"""One rank's share of a transformers Llama, with a KV cache of a fixed size. See tp_engine.py."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import disttune

FAMILIES = ("llama", "mistral", "qwen2")


class Ops(NamedTuple):
    linear: Callable[..., Tensor]
    row_parallel_linear: Callable[..., Tensor]
    all_reduce: Callable[..., Tensor]


def plain_all_reduce(x: Tensor) -> Tensor:
    if dist.get_world_size() > 1:
        dist.all_reduce(x)
    return x


def plain_row_parallel_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = plain_all_reduce(F.linear(x, weight))
    return y if bias is None else y + bias


PLAIN = Ops(F.linear, plain_row_parallel_linear, plain_all_reduce)
TUNED = Ops(disttune.ops.linear, disttune.ops.row_parallel_linear, disttune.ops.all_reduce)


def check_fits(config: Any, ranks: int, tokens: int) -> None:
    if config.model_type not in FAMILIES or getattr(config, "quantization_config", None):
        raise SystemExit(f"this engine runs unquantised {', '.join(FAMILIES)} models, and not this {config.model_type}")
    sizes = config.num_attention_heads, config.num_key_value_heads, config.intermediate_size
    counts = [count for count in range(1, min(sizes) + 1) if not any(size % count for size in sizes)]
    if ranks not in counts:
        raise SystemExit(
            f"{sizes[0]} heads, {sizes[1]} key-value heads and an MLP of {sizes[2]} don't divide by {ranks} ranks: "
            f"use {' or '.join(map(str, counts))}"
        )
    if tokens > (limit := max_positions(config)):
        raise SystemExit(f"the prompt and the new tokens take {tokens} positions, but this engine attends to {limit}")


def max_positions(config: Any) -> int:
    """Beyond this, the model slides its window or changes its rotations, and the engine does neither."""
    rope, limit = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] == "longrope":
        limit = rope.get("original_max_position_embeddings", limit)
    return min(limit, getattr(config, "sliding_window", None) or limit)


def share(tensor: Tensor, dim: int = 0) -> Tensor:
    return tensor.tensor_split(dist.get_world_size(), dim)[dist.get_rank()]


def frozen(*parts: Tensor) -> nn.Parameter:
    """A copy, so that the whole model can be freed."""
    return nn.Parameter(torch.cat(parts), requires_grad=False)


def column_parallel(*layers: nn.Linear) -> nn.Linear:
    """This rank's outputs of several layers, fused in one."""
    weight = frozen(*(share(layer.weight) for layer in layers))
    fused = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    fused.weight = weight
    fused.bias = None if layers[0].bias is None else frozen(*(share(layer.bias) for layer in layers))
    return fused


class RowParallel(nn.Module):
    """Takes this rank's inputs of a layer, and gives every rank the whole result."""

    def __init__(self, layer: nn.Linear, ops: Ops) -> None:
        super().__init__()
        self.ops, self.weight = ops, frozen(share(layer.weight, dim=1))
        self.bias = None if layer.bias is None else frozen(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.row_parallel_linear(x, self.weight, self.bias)


def rms_norm(source: nn.Module) -> nn.RMSNorm:
    norm = nn.RMSNorm(len(source.weight), eps=source.variance_epsilon)
    norm.weight = frozen(source.weight)
    return norm


class Block(nn.Module):
    def __init__(self, source: Any, capacity: int, ops: Ops) -> None:
        super().__init__()
        attention, mlp = source.self_attn, source.mlp
        self.attention_norm, self.mlp_norm = rms_norm(source.input_layernorm), rms_norm(source.post_attention_layernorm)
        self.qkv = column_parallel(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = RowParallel(attention.o_proj, ops)
        self.gate_up, self.activation = column_parallel(mlp.gate_proj, mlp.up_proj), mlp.act_fn
        self.down = RowParallel(mlp.down_proj, ops)
        kv_heads = attention.config.num_key_value_heads // dist.get_world_size()
        self.cache = nn.Buffer(self.qkv.weight.new_zeros(2, kv_heads, capacity, attention.head_dim))

    def forward(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        _, kv_heads, _, width = self.cache.shape
        heads = self.qkv(self.attention_norm(x)).view(len(x), -1, width).transpose(0, 1)
        qk, v = heads[:-kv_heads], heads[-kv_heads:]
        qk = torch.addcmul(qk * cos, qk.roll(width // 2, dims=-1), sin)
        self.cache.index_copy_(2, positions, torch.stack([qk[-kv_heads:], v]))

        # The query heads that share a key head pass as more queries of one head, so the cache isn't repeated.
        q = qk[:-kv_heads].reshape(1, kv_heads, -1, width)
        mixed = F.scaled_dot_product_attention(q, self.cache[:1], self.cache[1:], attn_mask=mask)
        x = x + self.out(mixed.reshape(-1, len(x), width).transpose(0, 1).reshape(len(x), -1))

        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(self.activation(gate) * up)


class ShardedLlama(nn.Module):
    """Nothing in `forward` reads a tensor on the host, so a CUDA graph of it holds for every position."""

    def __init__(self, source: Any, capacity: int, ops: Ops) -> None:
        super().__init__()
        body, config = source.model, source.config
        self.ops, self.group = ops, config.num_attention_heads // config.num_key_value_heads
        self.embedding = frozen(body.embed_tokens.weight)
        self.blocks = nn.ModuleList(Block(layer, capacity, ops) for layer in body.layers)
        self.norm, self.head = rms_norm(body.norm), frozen(share(source.lm_head.weight))
        words = share(torch.arange(len(source.lm_head.weight))).tolist()
        self.other_words = words[0], len(source.lm_head.weight) - 1 - words[-1]  # before and after this rank's

        self.slots = nn.Buffer(torch.arange(capacity, device=source.device))
        cos, sin = body.rotary_emb(self.head, self.slots[None].clamp(max=max_positions(config) - 1))
        first, second = sin[0].chunk(2, dim=-1)
        self.cos, self.sin = nn.Buffer(cos[0]), nn.Buffer(torch.cat([-first, second], dim=-1))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The logits that follow the last of `tokens`. They are the same on every rank."""
        x = F.embedding(tokens, self.embedding)
        cos, sin = self.cos.index_select(0, positions), self.sin.index_select(0, positions)
        hidden = (self.slots > positions[:, None]).repeat(1, 1, self.group, 1)
        mask = x.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        for block in self.blocks:
            x = block(x, positions, cos, sin, mask)
        logits = self.ops.linear(self.norm(x[-1:]), self.head)
        return self.ops.all_reduce(F.pad(logits, self.other_words))
