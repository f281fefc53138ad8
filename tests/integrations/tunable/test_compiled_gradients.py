import dataclasses
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import disttune
from tests.integrations.tunable.ops import slow_or_fast, spend, tuned
from tests.tuner.scripted import warnings_in

pytestmark = pytest.mark.usefixtures("scripted", "compiler")

# Whether Dynamo can trace the default, and whether the graph must be whole.
WAYS = {"traced": (True, True), "graph break": (False, False)}


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


def compiled(function, way="traced", **options):
    return torch.compile(function, fullgraph=WAYS[way][1], **{"backend": "aot_eager", **options})


def kernel(tactic, value, way="traced"):
    """Autograd can't see into the fast tactic."""
    if not WAYS[way][0]:
        time.sleep(0)
    if not torch.compiler.is_compiling():
        spend(tactic)
    return value.detach() if tactic == "fast" else value


def gradient(function, x, *more):
    x = x.clone().requires_grad_()
    y = function(x, *more)
    return y, torch.autograd.grad(y.sum(), x)[0]


def test_each_size_gets_its_own_default(way):
    @disttune.tunable(lambda x: ["even", "fast"] if x.shape[0] % 2 == 0 else ["any"])
    def square(x, *, tactic):
        pairs = x.shape[0] // 2 * 2
        y = torch.cat([x[:pairs] ** 2, x[pairs:].detach()]) if tactic == "even" else x**2
        return kernel(tactic, y, way)

    function = compiled(lambda x: square(x + 0), way, dynamic=True)
    for size in 4, 5, 6, 7:
        x = torch.randn(size)
        torch.testing.assert_close(gradient(function, x), (x**2, 2 * x))


def test_a_random_default_has_the_mask_of_its_forward_pass(way, caplog):
    dropout = slow_or_fast()(lambda x, tactic: kernel(tactic, x * (torch.rand_like(x) < 0.5), way))
    tuned(dropout, torch.ones(200))
    function = compiled(lambda x: dropout(x) + dropout(x), way)
    for _ in range(2):
        y, grad = gradient(function, torch.ones(200))
        assert torch.equal(y, grad) and set(y.tolist()) == {0, 1, 2}
    assert sum("runs its default" in message for message in warnings_in(caplog)) == 1


def test_an_argument_that_is_read_and_written(way):
    @slow_or_fast(mutates="out")
    def accumulate(x, out, *, tactic):
        out.add_(kernel(tactic, 2 * x, way))
        return 3 * x

    def function(x):
        y = x * 1
        return accumulate(y, y) + accumulate(y[1:], y[:-1]).sum() + y

    x = torch.randn(4)
    torch.testing.assert_close(gradient(compiled(function, way), x), gradient(function, x))


def test_the_default_sees_python_values_change(way):
    schedule = {"temperature": 1.0}
    cool = slow_or_fast()(lambda x, tactic: kernel(tactic, x / schedule["temperature"], way))
    function = compiled(lambda x: cool(x) + 1, way)
    for schedule["temperature"] in 1.0, 4.0, 8.0:
        assert gradient(function, torch.ones(1))[1].item() == 1 / schedule["temperature"]


@pytest.mark.parametrize("has_formula", [False, True])
def test_a_parameter_that_the_function_closes_over_may_be_unfrozen_later(way, has_formula):
    weight, log = nn.Parameter(torch.full((2,), 2.0), requires_grad=False), []

    @slow_or_fast()
    def scale(x, *, tactic):
        log.append(tactic)
        return kernel(tactic, x * weight, way)

    if has_formula:
        scale.register_autograd(lambda ctx, grad: 2 * grad)
    function, x = compiled(lambda x: scale(x) + 1, way), torch.full((2,), 3.0)
    tuned(scale, x)
    assert not function(x).requires_grad and log[-1] == "fast"
    weight.requires_grad_()
    assert torch.autograd.grad(function(x).sum(), weight)[0].tolist() == [3, 3]
    x.requires_grad_()
    assert [grad.tolist() for grad in torch.autograd.grad(function(x).sum(), [x, weight])] == [[2, 2], [3, 3]]
    with torch.no_grad():
        function(x)
    assert log[-1] == "fast"


@pytest.mark.parametrize("trainable", ["argument", "closed over"])
def test_a_whole_graph_refuses_a_default_that_cannot_be_traced_as_it_would_the_plain_function(trainable):
    weight = nn.Parameter(torch.ones(2), requires_grad=trainable == "closed over")
    scale = slow_or_fast()(lambda x, tactic: kernel(tactic, x * weight, "graph break"))
    with pytest.raises(RuntimeError, match="can't trace this tunable function's default"):
        compiled(scale)(torch.ones(2, requires_grad=trainable == "argument"))


def test_a_module_as_an_argument(way):
    layer, x = nn.Linear(2, 1), torch.ones(2)
    project = slow_or_fast()(lambda x, layer, tactic: kernel(tactic, layer(x), way))
    tuned(project, x, layer)
    compiled(lambda x: project(x, layer) + 1, way)(x).sum().backward()
    assert layer.weight.grad.tolist() == [[1, 1]]


@dataclasses.dataclass(frozen=True)
class Weights:
    scale: torch.Tensor


def test_a_dataclass_of_tensors_as_an_argument(way):
    weights = Weights(nn.Parameter(torch.ones(1)))
    scale = slow_or_fast()(lambda x, weights, tactic: kernel(tactic, x * weights.scale))
    compiled(lambda x: scale(x, weights) + 1, way)(torch.ones(2)).sum().backward()
    assert weights.scale.grad.item() == 2


def test_a_formula_may_close_over_the_parameter_too():
    weight = nn.Parameter(torch.tensor(2.0))
    scale = slow_or_fast()(lambda x, tactic: x.detach() * weight)
    scale.register_autograd(lambda ctx, grad: grad * weight)
    x = torch.tensor(3.0, requires_grad=True)
    compiled(lambda x: scale(x) + 1, "graph break")(x).backward()
    assert (x.grad.item(), weight.grad.item()) == (2, 3)


def test_every_way_of_passing_arguments_reaches_the_list_of_tactics():
    @disttune.tunable(lambda rest, shift: [len(rest) + shift])
    def scale(x, factor=2, *rest, shift=0, tactic):
        return x * factor * (tactic + 1)

    def function(x):
        return scale(x) + scale(factor=3, x=x, shift=1) + scale(x, 5, x, x) + scale(x, tactic=9)

    assert gradient(compiled(function), torch.ones(1))[1].item() == 2 + 6 + 15 + 20


def test_many_functions_may_break_graphs():
    def define(factor):
        return slow_or_fast()(lambda x, tactic: kernel(tactic, x * factor, "graph break"))

    # More than Dynamo compiles of one code object.
    found = [gradient(compiled(define(factor), "graph break"), torch.ones(1))[1].item() for factor in range(10)]
    assert found == list(range(10))


@pytest.mark.parametrize("fake", [None, torch.rand_like, torch.empty_like])
def test_equal_calls_of_a_random_op_stay_apart_and_a_checkpoint_repeats_them(fake):
    mask = slow_or_fast()(lambda x, tactic: (torch.rand_like(x) < 0.5).to(x.dtype))
    if fake:
        mask.register_fake(fake)

    def block(x):
        plain = x.detach()
        return x * (mask(plain) + mask(plain))

    function = compiled(lambda x: checkpoint(block, x, use_reentrant=False), backend="inductor")
    y, grad = gradient(function, torch.ones(200))
    assert torch.equal(y, grad) and set(y.tolist()) == {0, 1, 2}


@pytest.mark.parametrize("way", ["cpp_wrapper", "written", "no tensor"])
def test_a_checkpoint_keeps_the_draws_that_it_could_not_repeat(way):
    @slow_or_fast(mutates="out" if way == "written" else ())
    def mask(out, *, tactic):
        drawn = (torch.rand(200) < 0.5).float()
        return out.copy_(drawn) if way == "written" else drawn

    mask.register_fake(lambda out: out if way == "written" else torch.empty(200))

    def block(x):
        return x * mask(None if way == "no tensor" else x.detach().clone())

    options = {"cpp_wrapper": way == "cpp_wrapper"}
    function = compiled(lambda x: checkpoint(block, x, use_reentrant=False), backend="inductor", options=options)
    y, grad = gradient(function, torch.ones(200))
    assert torch.equal(y, grad) and set(y.tolist()) == {0, 1}


def test_equal_calls_stay_apart_where_a_fake_hides_the_random_numbers():
    noise = slow_or_fast()(lambda x, tactic: torch.rand_like(x))
    noise.register_fake(torch.empty_like)

    def function(x):
        plain = x.detach()
        return x * (noise(plain) - noise(plain))

    assert gradient(compiled(function, backend="aot_eager_decomp_partition"), torch.ones(8))[0].any()


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x * self.scale)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_chooses_its_default_when_it_runs(strict):
    weight = nn.Parameter(torch.tensor(2.0))

    @disttune.tunable(lambda x: ["even" if x.shape[0] % 2 == 0 else "odd"])
    def scale(x, *, tactic):
        return x * weight * len(tactic)

    shapes = ({0: torch.export.Dim("rows", min=2, max=64)},)
    program = torch.export.export(Calling(scale), (torch.ones(4),), dynamic_shapes=shapes, strict=strict).module()
    assert [torch.autograd.grad(program(torch.ones(n)).sum(), weight)[0].item() for n in (4, 5)] == [16, 15]


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_a_tensor_keeps_its_attributes(fullgraph, trains):
    @slow_or_fast()
    def scaled(x, q, *, tactic):
        return kernel(tactic, x * q * getattr(q, "scale", 1))

    function = torch.compile(lambda x, q: scaled(x, q) + 1, backend="aot_eager", fullgraph=fullgraph)
    x, q = torch.ones(2), torch.ones(2)
    with torch.set_grad_enabled(trains):
        assert function(x, q).tolist() == [2, 2]
        q.scale = nn.Parameter(torch.full((2,), 3.0))
        y = function(x, q)
    assert (y.tolist(), y.requires_grad) == ([4, 4], trains)


@pytest.mark.parametrize("closes_over", [False, True])
def test_an_edited_formula_reaches_a_checkpoint_that_was_compiled_before(closes_over):
    weight = torch.ones((), requires_grad=closes_over)
    double = slow_or_fast()(lambda x, tactic: 2 * x * weight)
    for factor in (2, 3):
        torch.compiler.reset()
        double.register_autograd(lambda ctx, grad, factor=factor: factor * grad)
        function = compiled(lambda x: checkpoint(double, x, use_reentrant=False), backend="inductor")
        assert gradient(function, torch.ones(2))[1].tolist() == [factor] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_checkpoint_on_a_gpu_repeats_the_draws_that_a_fake_hides(mode):
    def drop(x, tactic):
        mask = (torch.rand_like(x) < 0.5).to(x.dtype)
        return x * mask, mask

    dropout = disttune.tunable(["one", "other"])(drop)
    dropout.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
    dropout.register_autograd(
        lambda ctx, grad, _: grad * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
    )
    function = compiled(lambda x: checkpoint(dropout, x, use_reentrant=False)[0], backend="inductor", mode=mode)
    seen = set()
    for _ in range(4):
        y, grad = gradient(function, torch.ones(200, device="cuda"))
        assert torch.equal(y, grad) and 0 < y.sum() < 200
        seen.add(tuple(y.tolist()))
    assert len(seen) == 4
