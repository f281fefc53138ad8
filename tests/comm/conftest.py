import time

import pytest

from tests.ranks.scripted import scripted_timer


@pytest.fixture(autouse=True)
def _scripted_timer():
    with scripted_timer(time):  # which the simulation makes virtual
        yield
