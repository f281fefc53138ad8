import time

import pytest

from tests.ranks.scripted import scripted_timer
from tests.tuner.conftest import no_collector  # noqa: F401


@pytest.fixture(autouse=True)
def _scripted_timer():
    with scripted_timer(time):  # which the simulation makes virtual
        yield
