import re

import pytest
import torch
from triton.runtime.errors import OutOfResources

from disttune.integrations.triton import switch
from disttune.testing import check_tactics
from tests.integrations.triton_takeover.kernels import DEVICE, FAST, SIZE, add, config, grid, ramp, scale, tuned

pytestmark = [pytest.mark.usefixtures("fresh_tuner"), *([pytest.mark.gpu] if DEVICE == "cuda" else [])]


def test_a_kernel_is_launched_once_and_left_to_its_own_tuner(caplog):
    def refuse(arguments):
        raise OutOfResources(2, 1, "shared memory")

    kernel, x, y, was_on = tuned(add), ramp(), ramp(), switch.is_on
    kernel.configs[-1].pre_hook = refuse
    assert list(check_tactics(kernel, x, y, SIZE, grid=grid).values()) == [3]
    assert torch.equal(y, 2 * x) and not kernel.cache and switch.is_on is was_on
    assert "1 of 3 tactics can't be compiled or launched on this device" in caplog.text
    with pytest.raises(TypeError, match="needs its grid"):
        check_tactics(kernel, x, y, SIZE)


@pytest.mark.parametrize("wrong", [0, 3])
def test_a_wrong_configuration_is_named_even_if_it_is_the_first(wrong):
    configs = [config(FAST, BLOCK=32 << n, FACTOR=3 if n == wrong else 2) for n in range(4)]
    with pytest.raises(AssertionError) as raised:
        check_tactics(tuned(scale, configs)[grid], ramp(), ramp(), SIZE)
    assert re.findall(r"'BLOCK': (\d+).*, for n=256 ", str(raised.value)) == [str(32 << wrong)]
