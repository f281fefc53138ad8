"""A script: an engine's layer, as disttune launches it, against plain torch. Its argument is the engine."""

import sys

import torch

from disttune.integrations.moe import tuning
from disttune.integrations.moe.engines import engine_class
from disttune.integrations.moe.layer import Layer
from disttune.integrations.moe.operands import Operands
from tests.integrations.moe import stand_ins

CONFIG = {name: values[0] for name, values in tuning.PARAMETERS.items()} | {"BLOCK_SIZE_N": 128}


def widened(weight, scales):
    if scales is None:
        return weight.float()
    return weight.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)


def expected(operands, x):
    (weights, ids), result = operands.routes(len(x)), torch.zeros_like(x, dtype=torch.float32)
    pairs = zip(widened(operands.w1, operands.w1_scale), widened(operands.w2, operands.w2_scale), strict=True)
    for expert, (w1, w2) in enumerate(pairs):
        gate, up = (x.float() @ w1.T).chunk(2, 1)
        result += (weights * (ids == expert)).sum(1, keepdim=True) * ((torch.nn.functional.silu(gate) * up) @ w2.T)
    return result


def main(name):
    dtype = "bfloat16" if stand_ins.HAS_GPU else "float16"  # the interpreter can't multiply bfloat16
    plain = Layer(12, 3, 128, 128, dtype)
    counts = (1, 40, 1500) if stand_ins.HAS_GPU else (1, 5)
    for layer in plain._replace(shared_experts=1), plain._replace(ep=2, block=(128, 128)):
        engine, operands = engine_class(name)(layer), Operands(layer, tuning.find_gpu()[0])
        for count in counts:
            x = operands.tokens(count)
            actual, wanted = engine.launch(operands, x, CONFIG), expected(operands, x)
            error = float((actual - wanted).norm() / wanted.norm())
            print(f"{engine}, {layer}, {count} tokens: error {error:.4f}", flush=True)
            assert error < (0.08 if layer.block else 0.01)


if __name__ == "__main__":
    main(sys.argv[1])
