import pytest
import torch

from tests.tuner.conftest import fresh_tuner, path, scripted  # noqa: F401

# Probing the CPU's vector instructions, optimising a wrapper and precompiling headers that are used once would take
# longer than all else here.
QUICK_BUILDS = {
    "cpp.vec_isa_ok": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
}


@pytest.fixture
def compiler():
    """Dynamo with nothing compiled. Inductor's cache on disk is shared by all tests."""
    from torch._inductor import config

    torch.compiler.reset()
    with config.patch(QUICK_BUILDS):
        yield
    torch.compiler.reset()
