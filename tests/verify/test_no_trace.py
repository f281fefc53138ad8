"""Trials change nothing that the arguments hold, and nothing that the caller records or draws."""

import collections
import contextlib
import ctypes
import gc
import io
import mmap
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from disttune import TuningConfig, autotune, tunable
from disttune.verify.addresses import pointed_at
from disttune.verify.randomness import random_state_kept
from disttune.verify.state import CannotRestoreError
from disttune.verify.threads import OtherThreads
from tests.tuner.scripted import FAST, SLOW, Clock, Scripted, by_rows, entries, tune, warnings_in

pytestmark = pytest.mark.usefixtures("scripted")


class Cache:
    def __init__(self):
        self.keys, self.length, self.owner = torch.zeros(0, 4), 0, self

    def add(self, x):
        self.keys, self.length, self.last = torch.cat([self.keys, x]), self.length + len(x), x


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def with_gradient():
    weight = torch.nn.Parameter(torch.randn(4, generator=torch.Generator().manual_seed(0)))
    weight.grad = torch.ones(4)
    return weight


def step(x, weight):
    weight.sub_(weight.grad)
    weight.grad.zero_()
    weight.grad = None


def hooked():
    layer, seen = torch.nn.Identity(), []
    layer.register_forward_hook(lambda *_: seen.append(1))
    return layer


def with_attribute():
    weight = torch.zeros(4)
    weight.main_grad = torch.zeros(4)
    return weight


def scheduler():
    (optimizer := torch.optim.SGD([with_gradient()], lr=1.0)).step()
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


# How to make the state, to update it, and to read it.
STATES = {
    "array": (lambda: np.zeros(4), lambda x, s: np.add(s, 1, out=s), np.ndarray.tolist),
    "reversed array": (lambda: np.zeros(4)[::-1], lambda x, s: np.add(s, 1, out=s), np.ndarray.tolist),
    "list": (list, lambda x, s: s.append(1), list),
    "nested dict": (lambda: {"a": [1]}, lambda x, s: s.update(b=s["a"].pop()), repr),
    "counter": (collections.Counter, lambda x, s: s.update("ab"), dict),
    "deque": (collections.deque, lambda x, s: s.appendleft(2), list),
    "set": (set, lambda x, s: s.add(len(s)), set),
    "bytearray": (bytearray, lambda x, s: s.append(1), bytes),
    "ctypes": (lambda: (ctypes.c_int * 2)(), lambda x, s: s.__setitem__(0, s[0] + 1), list),
    "object": (Cache, lambda x, s: s.add(x), lambda s: (s.keys.tolist(), s.length, hasattr(s, "last"))),
    "slots": (Slotted, lambda x, s: setattr(s, "count", s.count + 1), lambda s: s.count),
    "method": (lambda: Cache().add, lambda x, s: s(x), lambda s: s.__self__.length),
    "module": (lambda: torch.nn.BatchNorm1d(4), lambda x, s: s(x), lambda s: repr(s.state_dict())),
    "scripted": (lambda: torch.jit.script(torch.nn.BatchNorm1d(4)), lambda x, s: s(x), lambda s: repr(s.state_dict())),
    "hook": (hooked, lambda x, s: s(x), lambda s: next(iter(s._forward_hooks.values())).__closure__[0].cell_contents),
    "attribute": (with_attribute, lambda x, s: s.main_grad.add_(1), lambda s: s.main_grad.tolist()),
    "scheduler": (scheduler, lambda x, s: s.step(), lambda s: s.optimizer.param_groups[0]["lr"]),
    "resized": (lambda: torch.empty(0), lambda x, s: torch.mul(x, 2, out=s), lambda s: s.tolist()),
    "gradient": (with_gradient, step, lambda s: (s.tolist(), s.grad is not None and s.grad.tolist())),
    "Random": (lambda: random.Random(0), lambda x, s: s.random(), lambda s: s.getstate()),
    "NumPy generator": (lambda: np.random.default_rng(0), lambda x, s: s.random(), lambda s: s.bit_generator.state),
}


@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("times", [1, 2])
def test_state_among_the_arguments_is_restored_and_compared(name, times):
    make, update, read = STATES[name]

    def body(inputs, tactic):
        for _ in range(times if tactic == "fast" and name != "resized" else 1):
            update(*inputs)
        if name == "resized" and tactic == "fast":
            inputs[1].mul_(times)
        return inputs[0] + 1

    state = make()
    assert tune(Scripted(body=body), [torch.randn(2, 4), state]) == ("fast" if times == 1 else -1)
    assert read(state) == read(make())


@pytest.mark.parametrize("make", [lambda: iter(range(9)), lambda: {"log": io.StringIO()}, lambda: (n for n in "ab")])
def test_where_state_cannot_be_put_back_no_trial_runs(make, caplog):
    assert tune(runner := Scripted(), [torch.randn(4), make()]) == -1 and not runner.launches
    assert ["couldn't be put back" in warning for warning in warnings_in(caplog)] == [True]


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Closing(torch.nn.Linear):
    closed = 0

    def __del__(self):
        Closing.closed += 1


def linked(node):
    for _ in range(2000):
        node = Wrapper(node)
    return node


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4)),
        lambda: Wrapper(torch.nn.Linear(4, 4)),
        lambda: linked(torch.randn(4)),
        lambda: Closing(4, 4),
    ],
    ids=["parametrized", "delegating", "deep", "closing"],
)
def test_an_object_that_is_hard_to_copy_is_no_obstacle(make):
    holder = make()
    gc.collect()
    closed = Closing.closed
    config = TuningConfig(key_ignore=[1])  # the deep one has no key
    assert tune(Scripted(), [torch.randn(2, 4), holder], config) == "fast"
    gc.collect()
    assert Closing.closed == closed


def test_a_lazy_module_is_left_to_the_programs_own_call():
    layer = torch.nn.LazyLinear(4)
    assert tune(Scripted(body=lambda inputs, tactic: inputs[1](inputs[0])), [torch.randn(2, 4), layer]) == -1
    assert layer.has_uninitialized_params()


def test_the_checks_copies_of_a_weight_lie_where_no_later_weight_will():
    seen, weight = set(), torch.randn(16, 16)
    tune(
        Scripted(body=lambda inputs, tactic: seen.add(inputs[0].data_ptr()) or inputs[0] + (tactic == "fast")), [weight]
    )
    later = [torch.randn(16, 16) for _ in range(200)]
    assert len(seen) > 1 and not seen & {tensor.data_ptr() for tensor in later}


@pytest.mark.parametrize(("step", "winner"), [(1, "fast"), (2, -1)])
def test_tensors_that_a_function_closes_over_are_restored_unless_they_were_only_filled_once(step, winner):
    count, cache, table, filled = torch.zeros(2), torch.zeros(8, 4), torch.zeros(4), []

    @tunable(tactics=["plain", "fast"], dynamic={"x": 0}, name="op")
    def store(x, *, tactic):
        Clock.spend(SLOW if tactic == "plain" else FAST)
        if not filled:
            filled.append(table.fill_(2) is table)
        count.add_(step if tactic == "fast" else 1)
        cache[: len(x)] = x
        return x * table

    with autotune():
        y = store(x := torch.randn(5, 4))
    assert torch.equal(y, 2 * x) and count.tolist() == [1, 1] and not cache[5:].any()
    assert {entry.tactic for entry in entries()} == {winner}


def adding_through(addresses, amount):
    for address in addresses:
        (ctypes.c_float * 4).from_address(address)[0] += amount


@pytest.mark.parametrize("pack", [torch.tensor, list], ids=["table", "list"])
@pytest.mark.parametrize(("amount", "winner"), [(1, "fast"), (2, -1)])
def test_tensors_behind_addresses_are_restored_and_compared(pack, amount, winner):
    weights = [torch.arange(4.0), torch.arange(4.0)]
    runner = Scripted(
        body=lambda inputs, tactic: adding_through(map(int, inputs[0]), amount if tactic == "fast" else 1)
    )
    assert tune(runner, [pack([weight.data_ptr() for weight in weights])]) == winner
    assert [weight.tolist() for weight in weights] == [[0, 1, 2, 3]] * 2


MAP_32BIT = 0x40


def new_pages(flags):
    memory = np.frombuffer(mmap.mmap(-1, 8192, flags=mmap.MAP_PRIVATE | flags), np.uint8)
    return memory, memory.ctypes.data


@pytest.mark.parametrize("offset", [0, 7, 16])
@pytest.mark.parametrize("flags", [0, MAP_32BIT], ids=["high", "low, as the heap may be"])
def test_addresses_of_memory_that_no_tensor_owns_allow_no_trial(flags, offset):
    _memory, start = new_pages(flags)
    assert tune(runner := Scripted(), [torch.tensor([start + offset])]) == -1 and not runner.launches


def test_a_tensor_in_low_memory_is_restored_though_its_table_has_large_counts_too():
    weight = torch.from_numpy(new_pages(MAP_32BIT)[0])[:16].view(torch.float32)
    runner = Scripted(body=lambda inputs, tactic: adding_through([int(inputs[0][0])], 1))
    assert tune(runner, [torch.tensor([weight.data_ptr(), 1 << 36])]) == "fast"
    assert not weight.any()


@pytest.mark.parametrize("count", [1 << 22, 5_000_000, 1 << 23, 10_000_000])
def test_a_count_that_may_lie_in_the_image_of_python_is_no_address(count):
    assert tune(Scripted(), [torch.tensor([count])]) == "fast"


@pytest.mark.parametrize("heap", [0x2000000, 0x40500000], ids=["low", "above 1 GiB"])
def test_the_image_of_python_is_left_out_wherever_the_heap_starts(heap, monkeypatch):
    maps = f"00400000-00ac0000 r-xp 0 0:0 1 /usr/bin/python3\n{heap:x}-{heap + 4096:x} rw-p 0 0:0 0 [heap]\n"
    monkeypatch.setattr(Path, "read_bytes", lambda _: maps.encode())
    assert pointed_at([torch.tensor([10_000_000])], []) == []
    with pytest.raises(CannotRestoreError):
        pointed_at([torch.tensor([heap])], [])


def test_large_integers_are_not_taken_for_addresses():
    assert tune(Scripted(), [torch.randint(1 << 62, (64,))]) == "fast"


DRAWS = {
    "random": (random.seed, random.random),
    "numpy": (np.random.seed, np.random.rand),
    "torch": (torch.manual_seed, lambda: torch.rand(()).item()),
}


@contextlib.contextmanager
def beside(work):
    """Yields a function that returns once another thread has done `work` again. It also does so by itself."""
    done, worked = threading.Event(), threading.Semaphore(0)

    def loop():
        while not done.wait(0.001):
            work()
            worked.release()

    def wait():
        while worked.acquire(blocking=False):
            pass
        assert worked.acquire(timeout=30)

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield wait
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("moment", ["the states are read", "the threads are found idle"])
def test_a_draw_of_another_thread_stays_drawn_whenever_it_comes(moment, monkeypatch):
    drawn = []

    def then_a_draw(function):
        return lambda *args, **kwargs: (function(*args, **kwargs), drawn.append(pool.submit(random.random).result()))[0]

    with ThreadPoolExecutor(1) as pool:
        pool.submit(random.seed, 1).result()
        if moment == "the states are read":
            monkeypatch.setattr(np.random, "get_state", then_a_draw(np.random.get_state))
        else:
            monkeypatch.setattr(OtherThreads, "have_run", then_a_draw(lambda _: False))
        with random_state_kept(torch.device("cpu")):
            pass
    drawn.append(random.random())
    random.seed(1)
    assert drawn == [random.random() for _ in drawn]


@pytest.mark.parametrize("name", DRAWS)
def test_another_thread_draws_the_numbers_that_it_would_without_tuning(name):
    (seed, draw), drawn = DRAWS[name], []
    x = torch.randn(4)
    seed(1)
    with beside(lambda: drawn.append(draw())) as wait:
        assert tune(Scripted(body=lambda inputs, tactic: wait() or inputs[0] + 1), [x]) == "fast"
        wait()
    seed(1)
    assert drawn == [draw() for _ in drawn]


@pytest.mark.parametrize("name", DRAWS)
def test_the_trials_own_draws_are_undone_beside_a_busy_thread(name):
    seed, draw = DRAWS[name]
    x = torch.randn(4)
    seed(1)
    with beside(lambda: None) as wait:
        config = by_rows((2,), tensor_initializers=[(0, lambda shape, *_: wait() or x[: shape[0]] * draw())])
        assert tune(Scripted(body=lambda inputs, tactic: wait() or inputs[0] + draw()), [x], config) == "fast"
    following = draw()
    seed(1)
    assert following == draw()


@pytest.mark.parametrize("kind", ["list", "tensor"])
@pytest.mark.parametrize("when", ["always", "once"])
def test_what_another_thread_adds_to_an_argument_stays(kind, when):
    engine, added, is_due = Cache(), [], threading.Event()
    engine.waiting, engine.count = [], torch.zeros(2)

    def add():
        if when == "always" or (is_due.is_set() and not added):
            engine.waiting.append(1) if kind == "list" else engine.count.add_(1)
            added.append(1)

    with beside(add) as wait:
        tactic = tune(
            Scripted(body=lambda inputs, tactic: is_due.set() or wait() or wait() or inputs[0] + 1),
            [torch.randn(4), engine],
        )
    assert tactic == -1 and len(engine.waiting) + engine.count[0] == len(added) > 0


def test_the_ops_own_writes_are_undone_beside_a_busy_thread():
    state = Cache()
    with beside(lambda: None) as wait:
        runner = Scripted(body=lambda inputs, tactic: wait() or inputs[1].add(inputs[0].add_(1)))
        assert tune(runner, [x := torch.zeros(2, 4), state]) == "fast"
    assert not x.any() and state.length == 0


def test_no_dispatch_mode_or_saved_tensor_hook_sees_a_trial():
    seen = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    def body(inputs, tactic):
        with torch.enable_grad():
            return inputs[0].sin().detach()

    x = torch.randn(4, requires_grad=True)
    with Recording(), torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append("saved") or t, lambda t: t):
        assert tune(Scripted(body=body), [x]) == "fast" and not seen
        x.sin()
    assert "saved" in seen and torch.ops.aten.sin.default in seen


def test_a_weight_that_trials_cast_under_autocast_still_gets_its_gradient():
    x, weight = torch.randn(4, 8), torch.randn(8, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        tune(Scripted(body=lambda inputs, tactic: inputs[0] @ inputs[1]), [x, weight])
        (x @ weight).sum().backward()
    assert weight.grad is not None
