"""The tuner's other members: `search_cache`, statistics, `profiling_cache`, capture and replay."""

import itertools

import pytest
import torch

from disttune import AutoTuner, ConstraintSpec, DynamicTensorSpec, TuningConfig, autotune, last_positive_power_of_2
from tests.tuner.scripted import FAST, SLOW, Scripted, by_rows, entries, pick, restart, rows, stats, tune

pytestmark = pytest.mark.usefixtures("scripted")


def search(shapes, inputs=None, runners=None):
    return AutoTuner.get().search_cache("op", runners or [Scripted()], shapes, by_rows(), inputs)


def test_search_cache_gives_the_runners_index_and_the_buckets_profile():
    runners = [Scripted({0: SLOW}, name="a"), Scripted({1: FAST}, name="b")]
    assert search([(3, 4)], runners=runners) == (False, 0, -1, None)
    with autotune():
        AutoTuner.get().choose_one("op", runners, by_rows(), [rows(4)])
    hit, index, tactic, profile = search([torch.Size([3, 4])], runners=runners)
    assert (hit, index, tactic, profile.get_opt_shapes()) == (True, 1, 1, ((4, 4),))
    assert search([(3, 4)], runners=runners[::-1])[:3] == (True, 0, 1)
    assert not search([(9, 4)], runners=runners)[0]


def test_search_cache_needs_inputs_where_shapes_fit_two_entries():
    tune(Scripted({"single": FAST}), [rows(4)], by_rows())
    tune(Scripted({"half": FAST}), [rows(4).half()], by_rows())
    assert not search([(4, 4)])[0]
    assert [search([(4, 4)], [x])[2] for x in (rows(4), rows(4).half(), rows(4).double())] == ["single", "half", -1]


@pytest.mark.parametrize("shape", [(), None, torch.Size([0])])
def test_search_cache_takes_the_usual_shapes_for_an_input_that_is_no_tensor(shape):
    tune(Scripted(), [rows(4), None], by_rows(), flag=True)
    assert search([(4, 4), shape])[2] == search([(4, 4), shape], [rows(4), None])[2] == "fast"


def test_an_optional_input_that_a_spec_names_may_be_none():
    spec = DynamicTensorSpec((0, 1), (0, 0), (2, 4), last_positive_power_of_2)
    config = TuningConfig(dynamic_tensor_specs=[spec], constraint_specs=[ConstraintSpec(2, 0, lambda s: s[0][0])])
    assert tune(Scripted(), [rows(4), None, None], config) == pick(Scripted(), [rows(3), None, None], config) == "fast"
    assert AutoTuner.get().search_cache("op", [Scripted()], [(3, 4), None, ()], config)[0]
    assert pick(Scripted(), [rows(3), rows(3), None], config) == -1


@pytest.mark.parametrize(("buckets", "last"), [((32, 64), 64), ((32, 64, 128), 100)])
@pytest.mark.parametrize("size", [32, 500])
def test_sizes_beyond_the_maximum_hit_when_buckets_round_down(buckets, last, size):
    spec = DynamicTensorSpec(0, 0, buckets, last_positive_power_of_2)
    config = TuningConfig(dynamic_tensor_specs=[spec], tune_max_num_tokens=100)
    tune(Scripted(), [rows(size)], config)
    assert {pick(Scripted(), [rows(n)], config) for n in (99, 100, 101, 128, 5000)} == {"fast"}
    assert AutoTuner.get().search_cache("op", [Scripted()], [(5000, 4)], config)[3].get_opt_shapes() == ((last, 4),)


def test_search_cache_neither_tunes_nor_counts():
    with autotune():
        assert not search([(4, 4)], [rows(4)])[0]
    assert not AutoTuner.get().stats


def test_statistics_count_for_each_op_and_can_be_reset(capsys):
    tuner = AutoTuner.get()
    tune(Scripted(), config=by_rows())
    for size in (1, 9, 9):
        pick(Scripted(), [rows(size)], by_rows())
    pick(Scripted(), op="other")
    assert (stats().hits, stats().misses, stats().miss_shapes, stats().tuned) == (2, 2, {((9, 4),): 2}, 4)
    assert stats().samples >= 12 and stats().tuning_s > 0
    assert (stats("other").misses, stats("other").samples) == (1, 0)
    tuner.print_statistics()
    assert "op: 2 hits, 2 misses" in (printed := capsys.readouterr().out) and "(9, 4)" in printed
    tuner.reset_statistics()
    assert not tuner.stats and len(entries()) == 4


def test_the_cache_prints_one_line_for_each_bucket(capsys):
    tune(Scripted(), config=by_rows())
    AutoTuner.get().print_profiling_cache()
    assert ["op" in line and "'fast'" in line for line in capsys.readouterr().out.splitlines()] == [True] * 4


@pytest.mark.parametrize("clear", [AutoTuner.clear_cache, lambda tuner: tuner.profiling_cache.clear()])
def test_clearing_forgets_even_inside_a_context(clear):
    runner, config = Scripted(), TuningConfig()
    with autotune():
        pick(runner, config=config)
        clear(AutoTuner.get())
        assert pick(runner, config=config) == "fast" and stats().tuned == 2
    assert pick(runner, config=config) == "fast"
    clear(AutoTuner.get())
    assert pick(runner, config=config) == -1 and not entries()


def test_a_cache_key_stands_for_a_bucket_and_finds_its_entry():
    tune(Scripted(), config=by_rows())
    cache = AutoTuner.get().profiling_cache
    three, four, five, many = (cache.get_cache_key("op", Scripted(), [(n, 4)], by_rows()) for n in (3, 4, 5, 99))
    found = cache.get_specific_custom_op("op")
    assert three == four != five
    assert len(found) == 4 and found[three].tactic == "fast" and many not in found
    assert not cache.get_specific_custom_op("o")


def test_entries_saved_for_a_rank_load_for_that_rank(path):
    for rank in (0, 1):
        tune(Scripted({rank: FAST}))
        AutoTuner.get().profiling_cache.save_cache(path, rank=rank)
        restart()
    for rank in (0, 1):
        AutoTuner.get().profiling_cache.load_cache(path, rank=rank)
        assert pick(Scripted()) == rank
        restart()
    with pytest.raises(ValueError, match="rank"):
        AutoTuner.get().profiling_cache.load_cache(path, rank=-1)


class Model:
    def __init__(self):
        self.first = [Scripted({0: FAST, 1: SLOW}, name="a"), Scripted({2: SLOW}, name="b")]
        self.second = [Scripted({"x": SLOW, "y": FAST})]

    def __call__(self, ops=("first", "second")):
        return tuple(AutoTuner.get().choose_one(op, getattr(self, op), by_rows(), [rows(3)]) for op in ops)

    def captured(self):
        with AutoTuner.get().capture() as capture:
            self()
        return capture


def test_replay_goes_through_every_combination_of_the_captured_calls():
    model = Model()
    capture = model.captured()
    (a, b), (c,) = model.first, model.second
    assert list(capture) == list(itertools.product([(a, 0), (a, 1), (b, 2)], [(c, "x"), (c, "y")]))
    for item in capture:
        with AutoTuner.get().replay(item):
            assert model() == item
    assert model() == ((a, -1), (c, -1))


def test_capture_lists_tactics_on_hooked_inputs_and_leaves_the_caller_alone():
    class Listing(Scripted):
        def get_valid_tactics(self, inputs, profile):
            return [len(inputs), int(inputs[0].max())]

    x, state = rows(4, requires_grad=True), torch.get_rng_state()
    with AutoTuner.get().capture() as capture:
        pick(Listing(), [x], TuningConfig(inputs_pre_hook=lambda inputs: [inputs[0].fill_(7), torch.rand(1)]))
    assert [tactic for ((_, tactic),) in capture] == [2, 7]
    assert torch.equal(x, rows(4)) and torch.equal(state, torch.get_rng_state())


def test_a_capture_is_lazy():
    with AutoTuner.get().capture() as capture:
        for _ in range(60):
            pick(Scripted())
    assert len(next(iter(capture))) == 60


def test_capture_while_tuning_records_only_the_callers_own_calls():
    outer = Scripted(body=lambda inputs, tactic: pick(Scripted(), op="inner"))
    with autotune(), AutoTuner.get().capture() as capture:
        assert pick(outer) == "fast"
    assert [len(item) for item in capture] == [1, 1, 1]


@pytest.mark.parametrize(
    ("ops", "text"),
    [
        (("second", "first"), r"Custom op mismatch.*'first'.*'second'"),
        (("first", "second", "first"), "Too many"),
        (("first",), "Too few"),
    ],
)
def test_replay_refuses_other_calls_and_then_ends(ops, text):
    model = Model()
    with pytest.raises(RuntimeError, match=text), AutoTuner.get().replay(next(iter(model.captured()))):
        model(ops)
    assert [tactic for _, tactic in model()] == [-1, -1]


def test_replay_takes_a_plain_tuple_but_no_other_item():
    model = Model()
    item = ((model.first[1], 2), (model.second[0], "y"))
    with pytest.raises(RuntimeError, match="nothing has been captured"), AutoTuner.get().replay(item):
        model()
    model.captured()
    with AutoTuner.get().replay(item):
        assert model() == item
    with pytest.raises(TypeError, match="an item of capture"), AutoTuner.get().replay([1, 2]):
        model()
