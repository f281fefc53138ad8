"""What `choose_one` tunes, and what it then returns."""

import dataclasses
import enum
from types import SimpleNamespace

import pytest
import torch

from disttune import (
    AutoTuner,
    ConstraintSpec,
    DynamicTensorSpec,
    FakeTensor,
    TunableRunner,
    TuningConfig,
    autotune,
    delay_kernel,
    next_positive_power_of_2,
)
from tests.tuner.scripted import (
    FAST,
    SLOW,
    Clock,
    Scripted,
    by_rows,
    entries,
    pick,
    raising,
    restart,
    rows,
    stats,
    stored,
    tune,
    warnings_in,
)

pytestmark = pytest.mark.usefixtures("scripted")


class Layout(enum.Enum):
    ROWS = 1


@dataclasses.dataclass(frozen=True)
class Tile:
    shape: tuple
    layout: Layout


class Listing(Scripted):
    """Keeps the inputs that it was asked about."""

    def get_valid_tactics(self, inputs, profile):
        self.listings.append([value.clone() if torch.is_tensor(value) else value for value in inputs])
        return list(self.costs)


def crossing_at(limit):
    return Scripted({"small": lambda inputs: FAST if len(inputs[0]) <= limit else 2 * SLOW, "large": SLOW})


def test_a_miss_gives_the_first_runners_fallback_and_runs_nothing():
    runners = [Scripted(name="a"), Scripted(name="b")]
    assert AutoTuner.get().choose_one("op", runners, TuningConfig(), [rows(4)]) == (runners[0], -1)
    assert not any(runner.launches or runner.listings for runner in runners)


def test_one_call_tunes_every_bucket_and_serving_asks_the_runner_nothing():
    assert tune(crossing_at(2), [rows(3)], by_rows()) == "large"
    served = crossing_at(2)
    assert [pick(served, [rows(n)], by_rows()) for n in (1, 2, 3, 8, 9)] == ["small", "small", "large", "large", -1]
    assert not served.launches and not served.listings


def test_only_missing_buckets_are_tuned():
    runner = Scripted()
    with autotune():
        for size in (2, 8, 3, 16):
            pick(runner, [rows(size)], by_rows())
    assert [entry.key.shapes[0][0] for entry in entries()] == [1, 2, 4, 8, 16] and stats().tuned == 5


def test_entries_are_stored_under_the_bucket_and_lookups_map_the_size():
    runner, config = crossing_at(2), by_rows((1, 2, 4), lambda size: size // 4)
    tune(runner, [rows(16)], config)
    assert sorted(entry.key.shapes[0][0] for entry in entries()) == [1, 2, 4]
    assert [pick(runner, [rows(n)], config) for n in (4, 8, 16)] == ["small", "small", "large"]


def test_lookups_clamp_to_the_maximum():
    runner, config = crossing_at(4), by_rows(tune_max_num_tokens=6)
    tune(runner, [rows(1)], config)
    assert [pick(runner, [rows(n)], config) for n in (4, 5, 1000)] == ["small", "large", "large"]


def test_two_dynamic_dimensions_get_a_pick_for_each_pair():
    runner = Scripted({"tall": lambda inputs: FAST if len(inputs[0]) > len(inputs[0].T) else 2 * SLOW, "wide": SLOW})
    config = TuningConfig(
        dynamic_tensor_specs=[DynamicTensorSpec(0, d, (2, 8), next_positive_power_of_2) for d in (0, 1)]
    )
    tune(runner, [rows(2, 2)], config)
    assert len(entries()) == 4
    assert [pick(runner, [rows(*shape)], config) for shape in ((7, 2), (2, 7))] == ["tall", "wide"]


def test_a_constrained_dimension_is_built_but_is_not_in_the_key():
    runner = Listing()
    config = by_rows((2, 4), constraint_specs=[ConstraintSpec(1, 0, lambda shapes: 3 * shapes[0][0])])
    tune(runner, [rows(3), rows(9)], config)
    assert [(len(a), len(b)) for a, b in runner.listings] == [(2, 6), (4, 12), (3, 9)]
    assert pick(runner, [rows(3), rows(77)], config) == "fast"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.bool, torch.float8_e4m3fn, torch.complex64])
def test_a_resized_input_keeps_the_callers_values_dtype_and_stride_order(dtype):
    runner, x = Listing(body=lambda inputs, tactic: inputs[0].clone()), torch.arange(15.0).view(5, 3).to(dtype).T
    assert tune(runner, [x, "text"], by_rows((2, 8))) == "fast"
    assert [len(built) for built, _ in runner.listings] == [2, 4, 3, 8, 5, 7]
    for built, other in runner.listings:
        assert (built.dtype, built.stride(), other) == (dtype, (1, len(built)), "text")
        assert all(row in x.tolist() for row in built.tolist())


def test_an_empty_input_can_be_tuned_on():
    assert tune(Scripted(), [rows(0)], by_rows()) == "fast"
    assert len(entries()) == 4


def test_an_initializer_builds_its_input_for_each_bucket():
    asked, runner = [], Listing()

    def sevens(shape, dtype, device):
        asked.append((tuple(shape), dtype, device))
        return torch.full(shape, 7, dtype=dtype, device=device)

    tune(runner, [rows(4, dtype=torch.half)], by_rows((2,), tensor_initializers=[(0, sevens)]))
    assert asked == [((n, 4), torch.half, torch.device("cpu")) for n in (2, 4, 3)]
    assert [x.unique().tolist() for (x,) in runner.listings] == [[7], [7], [7]]


def test_the_hook_makes_the_inputs_that_are_listed_and_run():
    runner = Listing({"hooked": lambda inputs: FAST if inputs[0].sum() < 0 else 2 * SLOW, "plain": SLOW})
    assert tune(runner, [rows(4)], by_rows((2,), inputs_pre_hook=lambda inputs: [-inputs[0]])) == "hooked"
    assert [float(x.sum()) for (x,) in runner.listings] == [-8, -16, -12]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs_pre_hook": lambda inputs: None}, "inputs_pre_hook must return"),
        ({"inputs_pre_hook": lambda inputs: 1 / 0}, "ZeroDivisionError"),
        ({"tensor_initializers": [(0, lambda shape, dtype, device: torch.ones(1))]}, "initializer of input 0"),
    ],
)
def test_inputs_that_cannot_be_built_leave_the_fallback_and_one_warning(fields, cause, caplog):
    assert tune(Scripted(), config=by_rows(**fields)) == -1
    (warning,) = warnings_in(caplog)
    assert cause in warning and stats().untuned == 4


def test_listing_gets_only_the_kwargs_that_it_accepts():
    seen = []

    class Some(Scripted):
        def get_valid_tactics(self, inputs, profile, alpha=None):
            seen.append(alpha)
            return ["fast"]

    class All(Scripted):
        def get_valid_tactics(self, inputs, profile, **kwargs):
            seen.append(kwargs)
            return ["fast"]

    for kind in (Listing, Some, All):
        assert tune(kind(body=lambda inputs, tactic, alpha, beta: alpha + beta), alpha=1, beta=2) == "fast"
    assert seen == [1, {"alpha": 1, "beta": 2}]


def test_preparation_comes_once_and_first():
    class Prepared(Scripted):
        def forward(self, inputs, *, tactic=-1, do_preparation=False):
            return self.launches.append("prepare") if do_preparation else super().forward(inputs, tactic=tactic)

    runner = Prepared()
    assert tune(runner) == "fast"
    assert runner.launches[0] == "prepare" and runner.launches.count("prepare") == 1


def test_a_runner_that_does_not_name_preparation_is_not_asked_for_it():
    seen = []
    tune(Scripted(body=lambda inputs, tactic, **kwargs: seen.append(kwargs)))
    assert seen and not any(seen)


def test_the_pick_is_the_callers_own_runner_wherever_it_stands():
    def make():
        return [Scripted({0: SLOW}, name="a"), Scripted({0: FAST}, name="b"), Scripted({}, name="c")]

    tuner, tuned, served = AutoTuner.get(), make(), make()
    with autotune():
        assert tuner.choose_one("op", tuned, TuningConfig(), [rows(4)]) == (tuned[1], 0)
    assert tuner.choose_one("op", served[1:] + served[:1], TuningConfig(), [rows(4)]) == (served[1], 0)
    assert tuner.choose_one("op", served[:2], TuningConfig(), [rows(4)]) == (served[0], -1)


def test_runners_with_one_identity_are_still_raced_apart():
    runners = [Scripted({0: SLOW}), Scripted({0: FAST})]
    with autotune():
        assert AutoTuner.get().choose_one("op", runners, TuningConfig(), [rows(4)]) == (runners[1], 0)


@pytest.mark.parametrize(
    "tactic",
    [
        None,
        True,
        1,
        1.0,
        -1.0,
        2**80,
        "1",
        (),
        [1, (2,)],
        {"a": [1.5], 2: None},
        Layout.ROWS,
        Tile((1, [2]), Layout.ROWS),
    ],
    ids=repr,
)
def test_a_tactic_comes_back_from_a_file_with_its_types(tactic, path):
    wanted = repr(tactic)

    class Typed(TunableRunner):
        def get_valid_tactics(self, inputs, profile):
            return [-1, 1, True, 1.0, [], tactic]

        def forward(self, inputs, *, tactic=-1):
            Clock.spend(FAST if repr(tactic) == wanted else SLOW)
            return inputs[0] + 1

    assert repr(tune(Typed(), path=path)) == wanted
    restart()
    with autotune(False, path, strict=True):
        loaded = pick(Typed())
    assert loaded == tactic and repr(loaded) == wanted


def test_a_tactic_that_cannot_be_stored_is_the_callers_error():
    with pytest.raises(TypeError, match="bad tactic for 'op'"):
        tune(Scripted({object(): FAST}))


@pytest.mark.parametrize("hold", [lambda t: [t], lambda t: Tile((t,), None), lambda t: SimpleNamespace(held={1: t})])
def test_a_tensor_inside_an_argument_decides_the_device(hold):
    runner = Scripted()
    assert tune(runner, [rows(1), hold(rows(1))]) == "fast"
    assert pick(runner, [rows(1), hold(rows(1, device="meta"))]) == -1


def test_ignored_kwargs_inputs_and_floats_are_not_in_the_key():
    runner, config = Scripted(), TuningConfig(key_ignore=("layer_idx", 1, 2))
    tune(runner, [rows(4), 0, rows(1)], config, layer_idx=0, scale=0.5)
    assert pick(runner, [rows(4), 5, rows(9).half()], config, scale=0.25, layer_idx=7) == "fast"


def test_the_order_of_kwargs_is_not_in_the_key():
    tune(Scripted(), a=1, b=2)
    assert [pick(Scripted(), b=2, a=1), pick(Scripted(), b=1, a=2)] == ["fast", -1]


def test_a_runners_extras_are_in_the_key():
    class Signed(Scripted):
        def get_cache_key_extras(self, inputs):
            return (bool(inputs[0].sum() > 0),)

    runner, config = Signed(), by_rows()
    tune(runner, [rows(4)], config)
    assert [pick(runner, [x], config) for x in (rows(2), -rows(2))] == ["fast", -1]


def test_a_changed_config_is_looked_up_afresh():
    runner, config = Scripted(), by_rows()
    tune(runner, config=config)
    assert pick(runner, [rows(100)], config) == -1
    config.tune_max_num_tokens = 8
    assert pick(runner, [rows(100)], config) == "fast"


def test_tensors_without_data_are_looked_up_but_never_run():
    tune(Scripted(), config=by_rows())
    runner, config = Scripted(), by_rows()
    with autotune():
        picks = [pick(runner, [FakeTensor(torch.float32, "cpu", (n, 4))], config) for n in (4, 64)]
        assert [*picks, pick(runner, [rows(64, device="meta")], config)] == ["fast", -1, -1]
    assert not runner.launches


def test_cuda_options_are_harmless_on_the_cpu():
    assert tune(Scripted(), config=TuningConfig(use_cuda_graph=True, use_cold_l2_cache=True)) == "fast"


def test_a_delay_kernel_shows_on_the_host_clock(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("disttune.timing.delay._hold_thread", lambda duration_ns: Clock.spend(duration_ns / 1e3))
    runner = Scripted({20_000: FAST, 0: FAST}, lambda inputs, tactic: delay_kernel(max(tactic, 0)))
    assert tune(runner, config=TuningConfig(verify=False)) == 0


def test_an_entry_keeps_its_evidence(path):
    tune(Scripted({-1: 900, "fast": 300, "close": 400, "bad": FAST}, raising("bad")), path=path)
    (entry,) = stored(path)
    found = entry["evidence"]
    assert (entry["tactic"], entry["complete"], entry["strategy"]) == ("fast", True, "independent")
    assert entry["device"].startswith("cpu: ") and torch.__version__ in entry["libraries"]
    assert (found["time_us"], found["default_us"], found["verified"]) == (300, 900, True)
    assert found["margin_us"] >= 0 and found["samples"] > 1 and found["timer"]["name"] == "host"
    times = [(finalist["tactic"], finalist["rank_us"]) for finalist in found["finalists"]]
    assert times == [("fast", {"0": 300}), ("close", {"0": 400}), (-1, {"0": 900})]
    assert [(f["tactic"], f["message"]) for f in found["failures"]] == [("bad", "bad is out of shared memory")]


# torch 2.11 keeps the ops of a collected library in torch.ops, where they break later compilations.
LIBRARY = torch.library.Library("disttune_choosing", "DEF")


def test_an_op_inside_a_torch_custom_op_is_tuned():
    runner, config = Scripted(), by_rows()
    LIBRARY.define("bump(Tensor x) -> Tensor")
    LIBRARY.impl("bump", lambda x: runner([x], tactic=pick(runner, [x], config)), "CPU")
    with autotune():
        assert torch.equal(torch.ops.disttune_choosing.bump(rows(3)), rows(3) + 1)
    runner.launches.clear()
    torch.ops.disttune_choosing.bump(rows(7))
    assert runner.launches == ["fast"]


def test_an_op_inside_a_tactic_is_tuned_first_and_its_tuning_is_not_charged_to_that_tactic():
    inner = Scripted()

    def body(inputs, tactic):
        return inner(inputs, tactic=pick(inner, inputs, op="inner")) if tactic == "nested" else inputs[0] + 1

    assert tune(Scripted({"nested": FAST, "flat": 3 * FAST}, body), config=by_rows((2,))) == "nested"
    assert [entry.tactic for entry in entries("inner")] == ["fast", "fast"]
    assert [entry.evidence.time_us for entry in entries()] == [2 * FAST, 2 * FAST]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"custom_op": None}, TypeError, "custom_op"),
        ({"runners": []}, ValueError, "no runners"),
        ({"runners": Scripted()}, TypeError, "runners must be a list"),
        ({"runners": [Scripted]}, TypeError, "TunableRunner instances"),
        ({"runners": [len]}, TypeError, "TunableRunner instances"),
        ({"tuning_config": None}, TypeError, "tuning_config"),
        ({"inputs": rows(4)}, TypeError, "inputs must be a list"),
        ({"inputs": [None], "tuning_config": by_rows()}, ValueError, "dimension 0 of input 0"),
        ({"tuning_config": TuningConfig(mutates=[3])}, ValueError, "mutates names input 3"),
        ({"tuning_config": TuningConfig(scratch=[3])}, ValueError, "scratch names input 3"),
        ({"tuning_config": TuningConfig(comm="world")}, TypeError, "comm"),
        ({"tuning_config": by_rows(range(1, 100_002))}, ValueError, "the limit is 100,000"),
        ({"tactic": 1}, TypeError, "'tactic' kwarg"),
    ],
)
def test_a_bad_call_is_named(arguments, error, text):
    good = {"custom_op": "op", "runners": [Scripted()], "tuning_config": TuningConfig(), "inputs": [rows(4)]}
    with autotune(), pytest.raises(error, match=text):
        AutoTuner.get().choose_one(**good | arguments)
