"""A Llama-style decoder with random weights, built on `disttune.ops.linear`. It needs no code for ranks.

python examples/model.py                                  # untuned
mpirun -n 4 python -m disttune.tune examples/model.py     # tune it
"""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from disttune.ops import linear

Linear = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Config:
    device: str
    dtype: torch.dtype
    width: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocabulary: int
    prompt_tokens: int
    tolerance: float  # for the relative error of the logits
    layers: int = 2

    @property
    def head_width(self) -> int:
        return self.width // self.heads


# The layer widths of an 8B Llama. More layers would only repeat the same shapes.
ON_GPU = Config(
    "cuda", torch.bfloat16, width=4096, heads=32, kv_heads=8, mlp_width=14336, vocabulary=32000,
    prompt_tokens=128, tolerance=3e-2,
)  # fmt: skip
# Small enough for a laptop. On smaller layers still, the cost of a call hides what a tactic gains.
ON_CPU = Config(
    "cpu", torch.float32, width=512, heads=8, kv_heads=4, mlp_width=1536, vocabulary=3072,
    prompt_tokens=16, tolerance=1e-4,
)  # fmt: skip


class Decoder:
    """Runs one sequence, and keeps its keys and values between calls."""

    def __init__(self, config: Config, max_tokens: int, project: Linear) -> None:
        self.config, self.project, self.position = config, project, 0
        generator = torch.Generator(config.device).manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=config.device, dtype=config.dtype)

        def matrix(outputs: int, inputs: int) -> Tensor:
            return random(outputs, inputs).mul_(inputs**-0.5)

        def gains() -> Tensor:
            return 1 + 0.1 * random(config.width)

        self.embedding = random(config.vocabulary, config.width)
        self.layers = [
            {
                "attention_norm": gains(),
                "qkv": matrix((config.heads + 2 * config.kv_heads) * config.head_width, config.width),
                "out": matrix(config.width, config.width),
                "mlp_norm": gains(),
                "gate_up": matrix(2 * config.mlp_width, config.width),
                "down": matrix(config.width, config.mlp_width),
                "kv_cache": self.embedding.new_zeros(2, config.kv_heads, max_tokens, config.head_width),
            }
            for _ in range(config.layers)
        ]
        self.final_norm, self.head = gains(), matrix(config.vocabulary, config.width)

        frequencies = 500_000.0 ** -(torch.arange(0, config.head_width, 2) / config.head_width)
        self.angles = torch.outer(torch.arange(max_tokens), frequencies).to(config.device)

    def __call__(self, tokens: list[int]) -> Tensor:
        """Append `tokens` to the sequence, and return the logits of the next one."""
        x = self.embedding[tokens]
        for layer in self.layers:
            x = x + self.attend(layer, rms_norm(x, layer["attention_norm"]))
            gate, up = self.project(rms_norm(x, layer["mlp_norm"]), layer["gate_up"]).chunk(2, dim=-1)
            x = x + self.project(F.silu(gate) * up, layer["down"])
        self.position += len(tokens)
        return self.project(rms_norm(x[-1], self.final_norm), self.head)

    def attend(self, layer: dict[str, Tensor], x: Tensor) -> Tensor:
        config, start, end = self.config, self.position, self.position + len(x)
        heads = self.project(x, layer["qkv"]).view(len(x), -1, config.head_width).transpose(0, 1)
        q, k, v = heads.split([config.heads, config.kv_heads, config.kv_heads])

        keys, values = layer["kv_cache"][:, :, :end]
        keys[:, start:], values[:, start:] = rotate(k, self.angles[start:end]), v
        q = rotate(q, self.angles[start:end])

        visible = torch.ones(len(x), end, dtype=torch.bool, device=x.device).tril(start)
        mixed = F.scaled_dot_product_attention(q, keys, values, attn_mask=visible, enable_gqa=True)
        return self.project(mixed.transpose(0, 1).flatten(1), layer["out"])


def rms_norm(x: Tensor, gains: Tensor) -> Tensor:
    return F.rms_norm(x, gains.shape, gains, eps=1e-5)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary position embedding of `[head, token, channel]`."""
    a, b = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).to(x.dtype)


def generate(model: Decoder, prompt: list[int], count: int) -> tuple[list[int], Tensor]:
    """Prefill, then decode greedily. Returns the new tokens, and the logits that each came from."""
    tokens: list[int] = []
    logits = []
    for _ in range(count):
        logits.append(model(tokens[-1:] or prompt))
        tokens.append(int(logits[-1].argmax()))
    return tokens, torch.stack(logits)


def relative_error(plain: Decoder, prompt: list[int], tokens: list[int], logits: Tensor) -> float:
    # Both models read the same tokens. Left to choose, they could part at a near tie, and then differ everywhere.
    expected = torch.stack([plain(prompt), *(plain([token]) for token in tokens[:-1])]).float()
    return float((logits.float() - expected).norm() / expected.norm())


def say(line: str) -> None:
    # One write, so that lines from several processes don't run into each other.
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


@torch.no_grad()
def main() -> int:
    config = ON_GPU if torch.cuda.is_available() else ON_CPU
    parser = argparse.ArgumentParser(description="Run prefill and decode on a Llama-style decoder.")
    parser.add_argument("--prompt-tokens", type=positive, default=config.prompt_tokens, metavar="N")
    parser.add_argument("--new-tokens", type=positive, default=8, metavar="N")
    parser.add_argument("--check", action="store_true", help="compare the logits with those of plain torch")
    args = parser.parse_args()
    if config is ON_CPU:
        torch.set_num_threads(1)  # One core a rank, so that picks hold however many ranks share the host.

    length = args.prompt_tokens + args.new_tokens
    generator = torch.Generator().manual_seed(1)
    prompt = torch.randint(config.vocabulary, (args.prompt_tokens,), generator=generator).tolist()
    tokens, logits = generate(Decoder(config, length, linear), prompt, args.new_tokens)

    rank = os.environ.get("RANK", "0")
    if rank == "0":
        say(f"{config.device}: read {len(prompt)} tokens and generated {tokens}")
    if not args.check:
        return 0
    error = relative_error(Decoder(config, length, F.linear), prompt, tokens, logits)
    matches = error <= config.tolerance
    say(f"rank {rank}: relative error {error:.2e} against plain torch: {'ok' if matches else 'MISMATCH'}")
    return 0 if matches else 1


if __name__ == "__main__":
    # Returning normally on success lets a program that runs this script carry on after it.
    if status := main():
        sys.exit(status)
