import pytest
import torch

from tests.tuner.conftest import fresh_tuner, path, scripted  # noqa: F401


@pytest.fixture
def compiler():
    """Dynamo with nothing compiled. Inductor's cache on disk is shared by all tests."""
    from torch._inductor import config

    torch.compiler.reset()
    # Probing the CPU's vector instructions and optimising a wrapper take longer than all else here.
    with config.patch({"cpp.vec_isa_ok": False, "aot_inductor.compile_wrapper_opt_level": "O0"}):
        yield
    torch.compiler.reset()
