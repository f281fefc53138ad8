import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from disttune import AutoTuner
from tests.integrations.tunable.ops import slow_or_fast, spend, tuned

pytestmark = pytest.mark.usefixtures("scripted")


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@torch.library.custom_op("disttune_tests::double", mutates_args=("out",))
def double_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(2 * x)


def hidden(tactic, value):
    """Autograd can't see into the fast tactic."""
    spend(tactic)
    return value.detach() if tactic == "fast" else value


def test_a_pick_has_the_derivatives_of_the_default():
    log = []

    @slow_or_fast(scratch="work")
    def mix(x, others, work, power=2, *, tactic):
        log.append(tactic)
        work.add_(1)
        return hidden(tactic, (x**power * others[0]).t()), [hidden(tactic, others[1].sin()), x.argmax()]

    work = torch.zeros(1)

    def function(x, y):
        first, (second, index) = mix(x, [x, y], work, power=3)
        assert not index.requires_grad
        return first.mul_(2), second

    inputs = leaves((2, 3), (2,))
    tuned(function, *inputs)
    log.clear()
    function(*inputs)
    assert log == ["fast"]
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)
    calls = work.item()
    function(*inputs)[1].sum().backward()
    assert work.item() == calls + 1


def test_the_default_is_not_run_twice():
    log = []

    @slow_or_fast()
    def square(x, *, tactic):
        spend(tactic, log)
        return x * x

    (x,) = leaves(3)
    square(x).sum().backward()
    assert log == ["slow"]
    assert torch.equal(x.grad, 2 * x)


def test_writes_carry_the_gradients_that_those_of_the_default_do():
    @slow_or_fast(mutates=("out", "steps"))
    def accumulate(x, out, steps, *, tactic):
        steps.add_(1)
        out.copy_(hidden(tactic, out.clone() * x))
        return out, hidden(tactic, x.exp())

    steps = torch.zeros(1)

    def function(x, start):
        buffer = start.clone()
        view = buffer[1:]
        same, other = accumulate(x, view, steps, tactic="fast")
        assert same is view
        return buffer, other

    inputs = leaves(2, 3)
    function(*inputs)
    assert steps.item() == 1
    assert gradcheck(function, inputs)
    assert not steps.requires_grad
    with pytest.raises(RuntimeError, match="can't have a formula"):
        accumulate.register_autograd(lambda ctx, grad: grad)


@pytest.mark.parametrize("tactic", ["slow", "fast"])
def test_a_registered_formula_is_called_as_torch_calls_it(tactic):
    @slow_or_fast()
    def scale(x, factor, terms, *, shift=0.5, tactic):
        return (x * factor + sum(terms) + shift).detach(), x.detach() > 0

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        assert keyword_only_inputs == {"shift": 0.5}
        assert [y.dtype for y in output] == [torch.float64, torch.bool]
        ctx.factor = inputs[1]

    def backward(ctx, grad, _):
        assert ctx.needs_input_grad == (True, False, [False, True])
        return grad * ctx.factor, None, [None, grad]

    scale.register_autograd(backward, setup_context=setup_context)
    assert gradcheck(lambda x, y: scale(x, 3.0, [torch.ones(2), y], tactic=tactic)[0], leaves(2, 2))


def test_the_backward_pass_recomputes_under_the_autocast_of_the_forward_pass():
    @slow_or_fast()
    def product(x, w, *, tactic):
        return hidden(tactic, x @ w)

    x, w = torch.randn(2, 3, dtype=torch.bfloat16), torch.randn(3, 3, requires_grad=True)
    with torch.autocast("cpu"):
        results = [product(x, w, tactic=tactic) for tactic in ("slow", "fast")]
    assert torch.equal(*(torch.autograd.grad(y.sum(), w)[0] for y in results))


def test_function_transforms_and_forward_mode_get_the_default():
    @slow_or_fast()
    def sine(x, *, tactic):
        return hidden(tactic, x.sin())

    x = torch.randn(3)
    tuned(sine, x)
    assert torch.equal(torch.func.grad(lambda x: sine(x).sum())(x), x.cos())
    with forward_ad.dual_level():
        assert torch.equal(forward_ad.unpack_dual(sine(forward_ad.make_dual(x, torch.ones(3)))).tangent, x.cos())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_default_that_has_no_gradient_needs_no_formula(compiler, compiled):
    mask = slow_or_fast()(lambda x, tactic: (x > 0).to(x.dtype))

    def function(x):
        return x * mask(x, tactic="fast")

    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    torch.compile(function, fullgraph=True, backend="aot_eager", disable=not compiled)(x).sum().backward()
    assert x.grad.tolist() == [0, 1]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_default_that_hides_its_gradient_in_a_library_op_needs_a_formula(compiler, compiled):
    @slow_or_fast()
    def double(x, *, tactic):
        double_into(x.detach(), out := torch.empty_like(x))
        return out

    function = torch.compile(lambda x: x + double(x, tactic="fast"), backend="aot_eager", disable=not compiled)
    with pytest.raises(RuntimeError, match="use register_autograd"):
        function(*leaves(2)).sum().backward()


def test_a_pick_may_write_a_parameter_where_the_default_does():
    @slow_or_fast(mutates="weight")
    @torch.no_grad()
    def step(weight, grad, *, tactic):
        weight.sub_(grad)

    weight = torch.nn.Parameter(torch.zeros(2))
    step(weight, torch.ones(2)), step(weight, torch.ones(2), tactic="fast")
    assert (weight.tolist(), weight.is_leaf) == ([-2, -2], True)


def test_a_later_write_to_an_argument_names_the_op_that_kept_it():
    y = slow_or_fast(name="op")(lambda x, tactic: x + 1)(x := leaves(2)[0].clone(), tactic="fast")
    with pytest.raises(RuntimeError, match="'op' keeps all its arguments"):
        x.add_(y).sum().backward()


WEIGHT = torch.ones(2, requires_grad=True)
WRONG = {
    "use register_autograd": lambda x, tactic: torch.from_numpy(x.detach().numpy() + 1),
    "pass it as an argument": lambda x, tactic: x * WEIGHT,
    "list it in mutates": lambda x, tactic: x.mul_(x),
}


@pytest.mark.parametrize("message", WRONG)
def test_gradients_that_would_be_wrong_raise(message):
    with pytest.raises(RuntimeError, match=message):
        slow_or_fast()(WRONG[message])(leaves(2)[0].clone(), tactic="fast").sum().backward()


@pytest.mark.parametrize("best", ["slow", "fast"])
def test_a_weight_that_autocast_has_cast_for_a_trial_or_a_pick_still_gets_its_gradient(best):
    @slow_or_fast()
    def product(x, w, *, tactic):
        spend("fast" if tactic == best else "slow")
        return x @ w

    x, w = torch.ones(2, 3), torch.ones(3, 3, requires_grad=True)
    with torch.autocast("cpu"):
        y = tuned(product, x, w) + x @ w
    y.sum().backward()
    assert torch.equal(w.grad, torch.full((3, 3), 4.0))


@pytest.mark.parametrize("first", ["a miss", "a hit"])
def test_a_checkpoint_has_the_right_gradients_when_the_pick_changes(first):
    @slow_or_fast()
    def project(x, weight, *, tactic):
        return hidden(tactic, x @ weight.t())

    x, weight = inputs = leaves((3, 3), (3, 3))
    if first == "a hit":
        tuned(project, *inputs)
    y = checkpoint(lambda *args: project(*args).sin(), *inputs, use_reentrant=False)
    if first == "a hit":
        AutoTuner.get().clear_cache()
    else:
        tuned(project, *inputs)
    actual, expected = (torch.autograd.grad(result.sum(), inputs) for result in (y, (x @ weight.t()).sin()))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("has_formula", [False, True])
def test_a_checkpoint_has_the_right_gradient_of_a_weight_that_is_no_argument(has_formula):
    x, weight = leaves((3, 3), (3, 3))
    x = x.detach()

    @slow_or_fast()
    def project(x, *, tactic):
        spend(tactic)
        return x @ weight.t() if tactic == "slow" else (weight @ x.t()).t().contiguous()

    if has_formula:
        project.register_autograd(lambda ctx, grad: grad @ weight)
    y = checkpoint(lambda x: project(x).sin(), x, use_reentrant=False)
    tuned(project, x)
    actual, expected = (torch.autograd.grad(result.sum(), weight) for result in (y, (x @ weight.t()).sin()))
    torch.testing.assert_close(actual, expected)
