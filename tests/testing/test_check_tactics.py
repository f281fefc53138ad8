import logging
import re

import pytest
import torch

import disttune
from disttune import AutoTuner, DynamicTensorSpec, Space, TunableRunner, TuningConfig
from disttune.testing import check_tactics
from tests.ranks.scripted import Op, favouring
from tests.tuner.conftest import fresh_tuner  # noqa: F401

pytestmark = pytest.mark.usefixtures("fresh_tuner")


def message_of(*args, **kwargs):
    with pytest.raises(AssertionError) as raised:
        check_tactics(*args, **kwargs)
    return str(raised.value)


def named_in(message):
    return re.findall(r"^  (\S.*?), for ", message, re.M)


def doubling(tactics, **options):
    @disttune.tunable(tactics, dynamic={"x": 0}, name="double", **options)
    def double(x, *, tactic):
        y = x + x
        if tactic == "raises":
            raise RuntimeError("no such kernel")
        if tactic == "wrong" or (tactic == "odd" and len(x) == 7) or (tactic == "small" and len(x) == 2):
            y[-1] = 0
        return y

    return double


def test_each_tactic_that_fails_is_named_with_its_buckets():
    message = message_of(doubling(["plain", "wrong", "twin", "odd", "small", "raises"]), torch.randn(8, 3))
    assert message.startswith("double: 4 of 6 tactics failed the check\n")
    assert named_in(message) == ["'odd'", "'raises'", "'small'", "'wrong'"]
    assert "'odd', for 8x3\n    at size 7, " in message
    assert "'small', for 2x3\n" in message
    assert "'raises', for 1x3; 2x3; 4x3; 8x3\n    RuntimeError: no such kernel" in message


def test_right_tactics_pass_and_the_tuner_is_left_as_it_was(caplog):
    double, x, tuner = doubling(["plain", "twin"]), torch.randn(4, 3), AutoTuner.get()
    with disttune.autotune():
        double(x[:2])
    entries = tuner.state.table.all()
    with caplog.at_level(logging.WARNING, "disttune"):
        assert check_tactics(double, x) == {"double": 2}
    assert (tuner.state.table.all(), tuner.stats["double"].misses, caplog.text) == (entries, 0, "")
    assert "'wrong'" in message_of(doubling(["plain", "wrong"]), x[:2])  # whatever entry its name has
    with disttune.autotune():
        double(x)
    assert tuner.stats["double"].tuned == 3


def test_a_model_has_each_of_its_ops_checked_though_it_needs_gradients():
    weight, double = torch.nn.Parameter(torch.randn(3)), doubling(["plain", "twin"])

    @disttune.tunable(["in place", "twice"], name="add", mutates=("out",))
    def add(out, *, tactic):
        out += 1 if tactic == "in place" else 2

    def model(x, out):
        add(out)
        return double(x * weight)

    out = torch.arange(3.0)
    assert named_in(message_of(model, torch.randn(2, 3), out)) == ["'twice'"]
    assert out.tolist() == [1, 2, 3]
    assert check_tactics(lambda x: double(x * weight), torch.randn(2, 3)) == {"double": 2}


def test_runners():
    class Plain(TunableRunner):
        def get_valid_tactics(self, inputs, profile, **kwargs):
            return [-1, 0]

        def forward(self, inputs, *, tactic=-1, by):
            return inputs[0] * by

    class Tiled(Plain):
        def forward(self, inputs, *, tactic=-1, by):
            return inputs[0] * (by + (tactic == 0 and len(inputs[0]) == 32))

    x, config = torch.randn(4, 2), TuningConfig(dynamic_tensor_specs=(DynamicTensorSpec(0, 0, (4, 32)),))
    assert check_tactics(Plain(), x, by=2) == {"Plain": 2}
    assert check_tactics([Plain(), Tiled()], [x], by=2) == {"Plain": 4}
    (name,) = named_in(message_of([Plain(), Tiled()], x, tuning_config=config, by=2))
    assert re.fullmatch(r"0 of .*Tiled", name)


def test_a_large_space_is_sampled_with_every_value_of_each_parameter():
    seen = set()

    @disttune.tunable(Space({name: range(20) for name in "abcd"}, where=lambda a, b: a >= b), name="tiles")
    def tiles(x, *, tactic):
        seen.add(tuple(tactic.values()))
        return x + (tactic["c"] == 13)

    message = message_of(tiles, torch.randn(4), max_trials=32)
    assert len(seen) == 32 and all(a >= b for a, b, _, _ in seen)
    assert [set(values) for values in zip(*seen, strict=True)] == [set(range(20))] * 4
    assert len(named_in(message)) == sum(c == 13 for _, _, c, _ in seen)


def test_a_check_that_cant_be_made_doesnt_pass():
    x = torch.randn(2, 3)
    assert "couldn't be checked\n  'wrong', for 1x3; 2x3\n    verify is off" in message_of(
        doubling(["plain", "wrong"], verify=False), x
    )
    assert "all NaN" in message_of(disttune.tunable([1, 2])(lambda x, tactic: x * torch.nan), x)
    assert "listing broke" in message_of(Listless({}), x)
    assert message_of(torch.neg, x).startswith("nothing was checked")
    with pytest.raises(TypeError, match="takes an op"):
        check_tactics("double", x)


class Listless(Op):
    def get_valid_tactics(self, inputs, profile):
        raise RuntimeError("listing broke")


def test_a_ready_made_op():
    assert check_tactics(disttune.ops.linear, torch.randn(2, 64), torch.randn(32, 64))["disttune::linear"] > 1


def test_a_collective_op_fails_on_all_ranks_if_one_sees_it(ranks):
    def body(job):
        def reduce(tactic, x):
            return job.all_reduce(x.clone()) + (tactic == 2 and job.rank == 1)

        job.start()
        op = Op({-1: 1, **favouring(0)}, hook=reduce, collective=True)
        return message_of(op, torch.randn(4, 2), tuning_config=op.config)

    first, second = ranks.run(body, 2)
    assert first == second and named_in(first) == ["2"] and "on rank 1, " in first


def test_an_op_has_its_tactics_and_captured_items_name_them():
    double, space = doubling(iter(["plain", "twin"])), Space({"tile": (1, 2)})
    assert double.tactics == ["plain", "twin"] and doubling(space).tactics is space
    with AutoTuner.get().capture() as combinations:
        double(torch.ones(1))
        Op({3: 1}).pick()
    assert list(map(str, combinations)) == ["double: 'plain', op: 3", "double: 'twin', op: 3"]
