import pytest
import torch

from disttune.ops import linear_cpu
from disttune.ops.linear_op import OP_NAME
from disttune.serving.lookup import Lookup
from disttune.tuner import AutoTuner
from disttune.tuner.chooser import Chooser


@pytest.fixture
def tuner():
    """The process's tuner, which `linear` uses, empty before and after."""
    tuner = AutoTuner.get()
    tuner.clear_cache()
    yield tuner
    tuner.clear_cache()
    tuner.reset_statistics()


@pytest.fixture
def on_any_rows(monkeypatch):
    """A transposed tactic runs even on the ragged counts that it would leave to torch."""
    monkeypatch.setattr(linear_cpu, "yields_to_torch", lambda *_: False)


@pytest.fixture
def pick(monkeypatch, on_any_rows):
    """`pick(tactic)` makes every lookup give that tactic, and returns the list of inputs that were looked up."""

    def pick(tactic):
        lookups = []

        def choose(self, arguments, signature):
            op, _, _, inputs, _ = arguments
            assert op == OP_NAME == "disttune::linear"
            lookups.append(inputs)
            return Lookup(None, (), tactic=tactic, is_settled=False)

        monkeypatch.setattr(Chooser, "choose", choose)
        return lookups

    return pick


@pytest.fixture(autouse=True)
def one_thread():
    """Beside other tests, each of torch's parallel regions would wait for a core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
