"""`tune_module` on the layers of GPT-2, and what it says about the weights that it routes."""

import copy
import logging
import sys

import pytest
import torch
from torch import nn

import disttune
from disttune import tune_module
from disttune.ops.linear_op import OP_NAME
from disttune.ops.linear_runner import RUNNER
from tests.ops.reference import assert_is_linear
from tests.ops.test_module import X, routed  # noqa: F401
from tests.tuner.scripted import run_python

# A layer with the name, the place and the steps of the real one, so that these tests need no transformers.
STAND_IN = """
import sys, types, torch
module = sys.modules["transformers.pytorch_utils"] = types.ModuleType("transformers.pytorch_utils")
module.torch = torch
exec('''
class Conv1D(torch.nn.Module):
    def __init__(self, outputs, inputs):
        super().__init__()
        self.nf = outputs
        self.weight, self.bias = (torch.nn.Parameter(torch.randn(size)) for size in ((inputs, outputs), outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(x.size()[:-1] + (self.nf,))
''', vars(module))
"""


@pytest.fixture
def conv1d(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.pytorch_utils", None)  # so that it is put back
    exec(STAND_IN, names := {})
    return names["module"].Conv1D


def test_gpt2_keeps_its_state_and_its_answers(tuner, caplog):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    plain, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[3, 4]])
    expected, model = plain(tokens).logits, copy.deepcopy(plain)
    before, classes = model.state_dict(keep_vars=True), list(map(type, model.modules()))
    with caplog.at_level(logging.INFO, "disttune"):
        after = tune_module(model).state_dict(keep_vars=True)
    assert "routes 5 layers of GPT2LMHeadModel, with 100% of its weights" in caplog.text
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert list(map(type, model.modules())) == classes
    with torch.no_grad(), disttune.autotune():
        torch.testing.assert_close(model(tokens).logits, expected)
    assert tuner.stats[OP_NAME].tuned == 10 and torch.equal(plain(tokens).logits, expected)


def test_a_miss_gives_torchs_bits_and_a_pick_its_gradients(conv1d, pick):
    layer, x = conv1d(70, 8), X[None]
    expected = layer(x)
    gradients = torch.autograd.grad(expected.square().sum(), layer.parameters())
    tune_module(layer)
    for tactic in (-1, "native"):
        lookups = pick(tactic)
        result = layer(x=x)
        assert lookups[0][1].data_ptr() == layer.weight.data_ptr() and (tactic != -1 or torch.equal(result, expected))
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(torch.autograd.grad(result.square().sum(), layer.parameters()), gradients)


def test_it_compiles_and_is_left_to_torch_where_that_may_differ(conv1d, routed, monkeypatch):  # noqa: F811
    layer = conv1d(4, 8)
    expected = layer(X)
    model = tune_module(nn.Sequential(layer))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(X)
    for twin, count in (
        (compiled, 1),
        (torch.export.export(model, (X,)).module(), 1),
        (torch.fx.symbolic_trace(model), 0),
    ):
        result, lookups = routed(twin)
        assert lookups == count and torch.allclose(result, expected, atol=1e-5)
    assert routed(conv1d(4, 8))[1] == 0
    with torch.autocast("cpu"):
        assert routed(model)[1] == 0
    addmm = torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda *operands: -addmm(*operands))
    assert torch.equal(model(X), -expected)


def test_a_new_process_routes_a_saved_layer(conv1d, tmp_path):
    torch.save(tune_module(nn.Sequential(nn.Linear(8, 8), conv1d(4, 8))), tmp_path / "model.pt")
    source = f"""
        exec({STAND_IN!r})
        torch.load(sys.argv[1], weights_only=False)(torch.ones(2, 8))
        print(stats("disttune::linear").misses)
    """
    done = run_python(source, tmp_path / "model.pt")
    assert done.stdout.split() == ["2"], done.stderr


def test_a_low_share_is_a_warning_that_names_the_rest(caplog):
    layers = nn.Embedding(999, 8), nn.Linear(8, 8), nn.MultiheadAttention(8, 2), nn.Conv1d(8, 8, 5), nn.LazyLinear(3)
    tune_module(nn.Sequential(*layers))
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "routes 2 layers of Sequential, with 10% of" in record.message
    assert "Not routed: Conv1d (50%), MultiheadAttention (30%)" in record.message


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)],
    ids=["cpu", "cuda"],
)
def test_every_tactic_for_its_layout_is_right_and_a_pick_is_served(conv1d, tuner, device, dtype):
    layer = tune_module(conv1d(16 * 36, 16 * 33).to(device, dtype).requires_grad_(False))
    for rows in (1, 13):
        inputs = [torch.randn(rows, 16 * 33).to(device, dtype), layer.weight.t(), layer.bias]
        tactics = RUNNER.get_valid_tactics(inputs, None)
        assert len(tactics) >= 6 and "onednn" not in tactics and "fma" not in repr(tactics)
        for tactic in tactics:
            assert_is_linear(RUNNER(inputs, tactic=tactic), inputs, tactic)
    inputs[0] = inputs[0][:2]
    with disttune.autotune():
        layer(inputs[0])
    with disttune.autotune(False, strict=True):
        for _ in range(2):
            assert_is_linear(layer(inputs[0][None])[0], inputs)
    assert tuner.stats[OP_NAME].tuned == 2 and tuner.stats[OP_NAME].failures == 0
