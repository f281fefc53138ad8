import copy
import functools
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

import disttune
from disttune import tune_module
from disttune.collector import gc_paused
from disttune.ops.linear_op import OP_NAME
from tests.tuner.scripted import run_python

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))


class Zeroed(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.bias)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def squashed(layer):
    return parametrize.register_parametrization(layer, "weight", nn.Tanh())


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Sequential(Zeroed(8, 8), nn.Linear(8, 4, bias=False)))


@pytest.fixture
def routed(pick):
    """`routed(model)` runs it, and gives its result and how many of its layers went through the tuner."""
    lookups = pick("transposed")

    def routed(model, x=X):
        lookups.clear()
        return model(x), len(lookups)

    return routed


def assert_routed(routed, layer, x=X):
    result, count = routed(layer, x)
    assert count == 1
    assert torch.allclose(result, F.linear(x, layer.weight, layer.bias), atol=1e-6)


def test_equal_layers_are_tuned_once(tuner):
    model = network()
    expected = model(X[:1])
    assert tune_module(model) is model
    with disttune.autotune():
        model(X[:1])
    with disttune.autotune(False, strict=True):
        assert torch.allclose(model(X[:1]), expected, atol=1e-6)
    assert tuner.stats[OP_NAME].tuned == 2


def test_state_ties_hooks_and_gradients_are_kept(routed):
    def prepared():
        model, seen = network(), []
        model[2][0].weight = model[0].weight
        model[0].register_forward_pre_hook(lambda _, args: args[0] + 1)
        model[0].register_forward_hook(lambda _, args, output: output * 3)
        model[2][1].register_full_backward_hook(lambda *_: seen.append("backward"))
        return model, seen

    (plain, _), (model, seen) = prepared(), prepared()
    before = model.state_dict(keep_vars=True)
    after = tune_module(model).state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    plain.load_state_dict(after)

    result, count = routed(model)
    assert count == 3 and torch.allclose(result, plain(X), atol=1e-6)
    result.square().sum().backward()
    plain(X).square().sum().backward()
    assert seen == ["backward"]
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.allclose(ours.grad, theirs.grad, atol=1e-5)


def test_a_second_call_takes_only_new_layers(routed, caplog):
    model = tune_module(network())
    classes = [type(layer) for layer in model.modules()]
    assert [type(layer) for layer in tune_module(model).modules()] == classes
    assert routed(tune_module(model.append(nn.Linear(4, 4))))[1] == 4
    assert routed(network())[1] == 0
    assert not caplog.records


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_code_that_selects_layers_by_their_class_still_finds_them():
    model = tune_module(network())
    assert [type(layer) for layer in model.modules()] == [type(layer) for layer in network().modules()]
    quantized, expected = (torch.ao.quantization.quantize_dynamic(m, {nn.Linear}) for m in (model, network()))
    assert repr(quantized) == repr(expected) and "Quantized" in repr(quantized)


def test_a_layer_that_gets_another_class_runs_its_forward(routed):
    layer = tune_module(nn.Linear(8, 4))
    layer.__class__ = Doubled
    assert torch.allclose(routed(layer)[0], 2 * F.linear(X, layer.weight, layer.bias), atol=1e-6)


def test_another_library_s_forward_is_left_and_that_is_said(routed, monkeypatch, caplog):
    original = nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", functools.wraps(original)(lambda self, x: -original(self, x)))
    layer = tune_module(nn.Linear(8, 4))
    assert torch.equal(routed(layer)[0], -F.linear(X, layer.weight, layer.bias))
    assert "tune_module changed nothing" in caplog.text


class Negating(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return -result if func is F.linear else result


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mode_or_a_patch_of_torch_s_call_still_sees_a_layer(routed, monkeypatch, compiled):
    layer = tune_module(nn.Linear(8, 4))
    expected = F.linear(X, layer.weight, layer.bias)
    model = torch.compile(nn.Sequential(layer), fullgraph=True, backend="aot_eager", disable=not compiled)
    with torch.device("cpu"):
        assert routed(model)[1] == 1
    with Negating():
        result = model(X)
    torch.testing.assert_close(result, -expected)
    monkeypatch.setattr(F, "linear", lambda *args: 2 * torch._C._nn.linear(*args))
    torch.testing.assert_close(model(X), 2 * expected)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_routed(routed, strict):
    result, count = routed(torch.export.export(tune_module(network()), (X,), strict=strict).module())
    assert count == 3 and torch.allclose(result, network()(X), atol=1e-6)


def test_a_new_process_routes_a_saved_model_and_no_other(tmp_path):
    torch.save(tune_module(network()), tmp_path / "model.pt")
    source = """
        other, x = torch.nn.Linear(8, 8), torch.ones(2, 8)
        other.forward = other.forward  # torch's own, as a wrapper keeps it
        torch.load(sys.argv[1], weights_only=False)[0](x), other(x), torch.nn.Linear(8, 8)(x)
        print(stats("disttune::linear").misses)
        sys.modules["disttune"].tune_module(other)(x)
        print(stats("disttune::linear").misses)
    """
    done = run_python(source, tmp_path / "model.pt")
    assert done.stdout.split() == ["1", "2"], done.stderr


def test_a_lone_layer_follows_its_weights(routed):
    layer = tune_module(nn.Linear(8, 4))
    assert torch.equal(layer(input=X), layer(X))
    layer.weight, layer.bias = nn.Parameter(torch.randn(5, 8)), None
    assert_routed(routed, layer)
    prune.l1_unstructured(layer, "weight", 0.5)
    assert_routed(routed, layer)
    assert_routed(routed, layer.to(torch.float64), X.double())
    assert not torch.func.functional_call(layer, {"weight_orig": torch.zeros(5, 8).double()}, X.double()).any()


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_routed_and_has_its_own_weights(routed, clone):
    model = tune_module(network())
    twin = clone(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    result, count = routed(twin)
    assert count == 3 and torch.allclose(result, network()(X), atol=1e-6)
    assert isinstance(twin[2][0], Zeroed)


def test_a_data_parallel_replica_runs_its_own_weights(routed):
    replica = tune_module(nn.Linear(8, 4))._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.randn(4, 8), None
    assert_routed(routed, replica)


def test_a_shallow_copy_outlives_its_original(routed):
    assert_routed(routed, copy.copy(tune_module(nn.Linear(8, 4))))


def test_weights_are_freed_without_the_cycle_collector(tuner):
    with gc_paused():
        model = tune_module(network())
        model(X)
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)


@pytest.mark.parametrize("order", [(tune_module, squashed), (squashed, tune_module)])
def test_parametrizations_come_and_go(routed, order):
    layer = order[1](order[0](nn.Linear(8, 4)))
    assert_routed(routed, layer)
    assert_routed(routed, copy.deepcopy(layer))
    parametrize.remove_parametrizations(layer, "weight")
    assert_routed(routed, saved_and_loaded(layer))


def test_the_original_of_a_parametrized_copy_is_left_alone(routed):
    layer = squashed(nn.Linear(8, 4))
    tune_module(copy.deepcopy(layer))
    assert routed(layer)[1] == 0


def test_a_lazy_layer_stays_routed_once_it_has_a_shape(routed):
    layer = copy.deepcopy(tune_module(nn.LazyLinear(4)))
    assert_routed(routed, layer)
    assert not isinstance(layer, nn.LazyLinear)
    assert_routed(routed, layer)


def test_a_subclass_with_its_own_forward_is_left_and_that_is_said(routed, caplog):
    layer = tune_module(Doubled(8, 4))
    assert type(layer) is Doubled and routed(layer)[1] == 0
    assert "tune_module changed nothing: Doubled" in caplog.text


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_a_wrapper_on_the_instance_still_runs(routed, wrapped_first):
    layer = nn.Linear(8, 4) if wrapped_first else tune_module(nn.Linear(8, 4))
    layer._old_forward = layer.forward  # as accelerate does
    layer.forward = functools.partial(lambda module, x: -module._old_forward(x), layer)
    result, count = routed(tune_module(layer))
    assert count == 1 and torch.allclose(result, -F.linear(X, layer.weight, layer.bias), atol=1e-6)


def test_a_layer_that_is_never_called_changes_nothing(routed):
    attention = nn.MultiheadAttention(8, 2)
    expected = attention(X, X, X)[0]
    tune_module(attention)
    result, count = routed(lambda x: attention(x, x, x)[0])
    assert count == 0 and torch.equal(result, expected)


def test_it_compiles_as_one_graph(routed):
    compiled = torch.compile(tune_module(network()), fullgraph=True, backend="aot_eager")
    compiled(X)
    result, count = routed(compiled)
    assert count == 3 and torch.allclose(result, network()(X), atol=1e-6)


def test_compiled_code_tells_routed_layers_from_others(routed):
    model = network()
    tune_module(model[0])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert routed(compiled)[1] == 1
    tune_module(model)
    assert routed(compiled)[1] == 3


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("convert", [torch.jit.script, torch.fx.symbolic_trace])
def test_torchscript_and_fx_take_it(convert):
    converted = convert(tune_module(network()))
    assert torch.equal(tune_module(nn.Sequential(converted))(X), network()(X))


@pytest.mark.parametrize(
    ("value", "named"), [(None, "NoneType"), ([nn.Tanh()], "list"), (nn.Linear, "the class Linear")]
)
def test_only_a_module_is_taken(value, named):
    with pytest.raises(TypeError, match=f"instance of torch.nn.Module, not {named}"):
        tune_module(value)


def test_another_class_can_still_borrow_linears_forward():
    layer, borrower = tune_module(nn.Linear(8, 3)), nn.Module()
    borrower.weight, borrower.bias = layer.weight, layer.bias
    assert torch.equal(nn.Linear.forward(borrower, X), F.linear(X, layer.weight, layer.bias))
