"""`disttune moe` with the stand-ins and a scripted clock, so that the best configuration is known.

The engine's real kernel runs, once for each distinct launch. MOE_SHIPPED names a folder that stands for SGLang's own.
"""

import os
import sys

from disttune.cli import main
from disttune.integrations.moe import tuning
from disttune.integrations.moe.engines import Engine
from disttune.timing import host
from tests.integrations.moe import stand_ins  # noqa: F401

# With 8 warps the result is made wrong. The space is too large to list, as the real one is, but quick to interpret.
PARAMETERS = {"BLOCK_SIZE_M": (32,), "BLOCK_SIZE_N": (256,), "BLOCK_SIZE_K": (128,), "num_stages": (2,)}
PARAMETERS |= {"GROUP_SIZE_M": tuple(range(2, 110)), "num_warps": (4, 8)}
_clock_ns, _results = [0], {}
_launch, _load_from = Engine.launch, Engine.load_from


def time_us(config, tokens):
    """At 1 token the default wins. Elsewhere the space beats it, and only a tile of 16 x 256 beats the space."""
    if config["BLOCK_SIZE_N"] != 256:
        return 1005 if config["GROUP_SIZE_M"] == 99 else 1000
    if config["BLOCK_SIZE_M"] == 16:
        return 200
    return 2000 if tokens == 1 else 500 if config["num_warps"] == 4 else 300


def launch(engine, operands, x, config):
    used = config or engine.looked_up(len(x))
    _clock_ns[0] += 1000 * time_us(used, len(x))
    key = used["BLOCK_SIZE_M"], used["BLOCK_SIZE_N"], x.numpy().tobytes()
    if key not in _results:
        _results[key] = _launch(engine, operands, x, config)
    return _results[key] * (2 if used["BLOCK_SIZE_N"] == 256 and used["num_warps"] == 8 else 1)


def load_from(engine, folder):
    engine._loader.__file__ = os.path.join(os.environ["MOE_SHIPPED"], "loader.py")
    _load_from(engine, folder)


def install():
    host.perf_counter_ns, Engine.launch, tuning.PARAMETERS = lambda: _clock_ns[0], launch, PARAMETERS
    if "MOE_SHIPPED" in os.environ:
        Engine.load_from = load_from


if __name__ == "__main__":
    install()
    sys.exit(main())
