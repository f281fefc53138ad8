"""Which calls and runners share a pick."""

import torch

from tests.integrations.flashinfer_takeover.ops import (
    Double,
    arguments,
    choose,
    on_cpu,  # noqa: F401
    tuning,
)
from tests.tuner.scripted import FAST, SLOW, Clock

from disttune.integrations.flashinfer import naming  # isort: skip


def test_layouts_and_dtypes_have_their_own_picks():
    class ByLayout(Double):
        def forward(self, inputs, tactic=-1):
            Clock.spend(FAST if tactic == inputs[0].is_contiguous() else SLOW)
            torch.mul(inputs[0], 2, out=inputs[1])

    transposed = [torch.randn(16, 8).T, torch.zeros(8, 16)]
    with tuning():
        assert (choose(ByLayout()), choose(ByLayout(), transposed)) == (1, 0)
    assert (choose(ByLayout()), choose(ByLayout(), transposed)) == (1, 0)
    # FlashInfer's key can't tell this call from those, and their picks were never checked for it.
    assert choose(ByLayout(), arguments(dtype=torch.float64)) == -1


def made_in_a_function(setting):
    class Made(Double):
        def forward(self, inputs, tactic=-1):
            return setting

    return Made()


class OwnHash(Double):
    def __init__(self, best, length):
        self.best, self.length = best, length

    def __hash__(self):
        return hash((type(self), id(self.best)))


class Arithmetic(Double):
    def __hash__(self):
        return hash(self.best) + 1


class WithExtras(Double):
    def get_cache_key_extras(self, inputs):
        return (inputs[0].ndim, frozenset("abc"))


def test_different_runners_have_different_names():
    settings = [1, 2, -1, -2, [1], [2], {"a": 1}, {"a": 2}, lambda: 1, Double(1), Double(2), torch.half, torch.float]
    settings.append(lambda: 2)
    runners = [kind(setting) for setting in settings for kind in (Double, WithExtras)]
    runners += [made_in_a_function(1), made_in_a_function(2), OwnHash([1], 0), OwnHash([2], 0)]
    runners += [Arithmetic(1), Arithmetic(2)]
    assert len({repr(naming.name_of(runner, arguments())) for runner in runners}) == len(runners)


def test_a_name_has_no_address_no_shard_and_nothing_that_the_hash_leaves_out():
    def sharded(rank):
        runner = Double([torch.randn(2), object()])
        runner.best.append(runner.best)
        runner.ep_rank, runner.plans_cache = rank, {rank: rank}
        return runner

    for one, other in [(sharded(0), sharded(1)), (OwnHash([1], 10), OwnHash([1], 20))]:
        assert hash(one) != hash(other)
        assert naming.name_of(one, arguments()) == naming.name_of(other, arguments())


def test_a_runner_with_extras_is_named_by_all_that_it_hashes_but_its_shard():
    class Hopper(WithExtras):
        """As FlashInfer's CuteDslFusedMoESm90Runner, whose number of experts is in no shape and not in its extras."""

        __module__ = "flashinfer.fused_moe.cute_dsl.sm90_tuner"

        def __init__(self, num_experts, local_expert_offset):
            self.num_experts, self.local_expert_offset = num_experts, local_expert_offset

        def __hash__(self):
            return hash((self.num_experts, self.local_expert_offset))

    first, second, larger = (naming.name_of(Hopper(*given), arguments()) for given in [(16, 0), (16, 8), (32, 0)])
    assert first == second != larger


def test_a_runner_whose_setting_changes_is_another_runner():
    runner = Double(1)
    with tuning():
        assert choose(runner) == 1
        runner.best = 3
        assert choose(runner) == 3
    assert [choose(Double(best)) for best in (1, 3, 2)] == [1, 3, -1]
