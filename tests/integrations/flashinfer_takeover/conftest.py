import pytest

from disttune.integrations.flashinfer import install, uninstall
from tests.tuner.conftest import fresh_tuner, path, scripted  # noqa: F401


@pytest.fixture
def taken_over(monkeypatch):
    """FlashInfer has a new tuner, with disttune in front of it."""
    from flashinfer.autotuner import AutoTuner

    monkeypatch.setattr(AutoTuner, "_instance", None)
    for name in ("_given_up", "_disputed", "_communicating"):
        monkeypatch.setattr(f"disttune.integrations.flashinfer.takeover.{name}", set())
    install()
    yield
    uninstall()
