"""The event timer on a real GPU."""

import ctypes
import gc
import statistics
import threading
import time

import pytest
import torch

import disttune
from disttune.timing import delay_kernel, driver, kernels, make_timer

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
both_modes = pytest.mark.parametrize("graph", [False, True], ids=["events", "graph"])


def delay_200():
    delay_kernel(200)


def median_us(timer, launch, count=20, before=None):
    assert timer.first_launch(launch, before) is None
    return statistics.median(timer.sample([launch] * count, before))


@both_modes
@pytest.mark.parametrize("cold_l2", [False, True])
@pytest.mark.parametrize("lockstep", [False, True])
def test_reads_a_delay_kernel_within_five_percent(graph, cold_l2, lockstep):
    with make_timer(CUDA, cold_l2=cold_l2, graph=graph, lockstep=lockstep) as timer:
        assert median_us(timer, delay_200) == pytest.approx(200, rel=0.05)
        assert timer.describe() == {"name": "cuda_graph" if graph else "cuda_event", "cold_l2": cold_l2}


def test_times_the_current_stream_from_a_fresh_thread():
    results = []

    def measure():
        delay_kernel(1)
        with torch.cuda.stream(torch.cuda.Stream()), make_timer(CUDA, cold_l2=True, graph=False) as timer:
            results.append(median_us(timer, delay_200))

    thread = threading.Thread(target=measure, daemon=True)
    thread.start()
    thread.join(30)
    assert results == [pytest.approx(200, rel=0.05)]


def test_host_timer_waits_for_the_device():
    timer = make_timer(torch.device("cpu"), cold_l2=False, graph=False)
    assert 2000 <= median_us(timer, lambda: delay_kernel(2000)) < 2300


def test_slow_host_stays_out_of_samples():
    def slow_to_queue():
        delay_kernel(100)
        time.sleep(0.005)
        delay_kernel(100)

    with make_timer(CUDA, cold_l2=True, graph=False) as timer:
        assert median_us(timer, slow_to_queue) < 220


@both_modes
def test_cold_l2_is_slower_than_warm(graph):
    source = torch.ones(torch.cuda.get_device_properties(CUDA).L2_cache_size // 24, device=CUDA)
    target = torch.empty_like(source)

    def launch():
        torch.neg(source, out=target)

    with make_timer(CUDA, cold_l2=True, graph=graph) as cold, make_timer(CUDA, cold_l2=False, graph=graph) as warm:
        assert median_us(cold, launch, 50) > 1.05 * median_us(warm, launch, 50)


@both_modes
def test_before_runs_untimed_ahead_of_every_launch(graph):
    value, highest = torch.zeros(2, device=CUDA)

    def before():
        value.zero_()
        delay_kernel(1000)

    def launch():
        torch.maximum(highest, value.add_(1), out=highest)

    with make_timer(CUDA, cold_l2=True, graph=graph) as timer:
        assert median_us(timer, launch, before=before) < 100
    assert highest.item() == 1


def reads_back():
    torch.rand(8, device=CUDA).sum().item()


def leaves_a_stream_unjoined():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    delay_kernel(1, side)


def refuses_capture():
    delay_kernel(1)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("not in a graph")


def queues_nothing():
    pass


@pytest.mark.parametrize(
    "uncapturable", [reads_back, torch.cuda.synchronize, leaves_a_stream_unjoined, refuses_capture, queues_nothing]
)
def test_an_uncapturable_launch_drops_all_to_events(uncapturable, caplog):
    torch.manual_seed(0)
    expected = torch.rand(4, device=CUDA)
    stream = torch.cuda.current_stream()
    calls = []

    def capturable():
        calls.append(delay_kernel(200))

    with make_timer(CUDA, cold_l2=False, graph=True) as timer:
        assert timer.first_launch(capturable) is None
        assert timer.graph
        assert timer.first_launch(uncapturable) is None
        assert timer.describe()["name"] == "cuda_event"
        calls.clear()
        samples = timer.sample([capturable] * 5 + [uncapturable])
    assert len(calls) == 5
    assert statistics.median(samples[:5]) == pytest.approx(200, rel=0.05)
    assert caplog.text.count("can't be captured") == 1

    assert torch.cuda.current_stream() == stream
    torch.manual_seed(0)
    assert torch.equal(torch.rand(4, device=CUDA), expected)
    # An allocator that thinks that it is capturing keeps its cache.
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    torch.empty(64 << 20, device=CUDA)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved
    with make_timer(CUDA, cold_l2=False, graph=True) as timer:
        assert median_us(timer, lambda: torch.rand(8, device=CUDA)) < 100
        assert timer.graph


def test_a_syncing_launch_neither_hangs_nor_spoils_its_rivals(caplog):
    def syncing():
        delay_kernel(200)
        torch.cuda.synchronize()

    with make_timer(CUDA, cold_l2=True, graph=False) as timer:
        timer.first_launch(syncing)
        start = time.perf_counter()
        samples = timer.sample([syncing, delay_200] * 100)
        assert time.perf_counter() - start < 1.5
    assert 200 < statistics.median(samples[0::2]) < 400
    assert statistics.median(samples[1::2]) == pytest.approx(200, rel=0.05)
    assert caplog.text.count("waits for the device") == 1


@both_modes
@pytest.mark.parametrize("lockstep", [False, True])
def test_a_round_of_2000_launches(graph, lockstep, caplog):
    def delay_50():
        delay_kernel(50)

    with make_timer(CUDA, cold_l2=True, graph=graph, lockstep=lockstep) as timer:
        samples = timer.sample([delay_50, delay_200] * 1000)
    assert sum(50 <= sample < 62 for sample in samples[0::2]) > 980
    assert sum(200 <= sample < 212 for sample in samples[1::2]) > 980
    assert not caplog.records


def test_a_launch_that_overfills_the_queue_does_not_hang():
    def many_kernels():
        for _ in range(5000):
            delay_kernel(1)

    with make_timer(CUDA, cold_l2=False, graph=False) as timer:
        assert median_us(timer, many_kernels, 3) > 5000


@both_modes
def test_an_exception_fails_only_its_own_launch(graph):
    def too_big():
        torch.empty(1 << 50, device=CUDA)

    with make_timer(CUDA, cold_l2=False, graph=graph) as timer:
        assert isinstance(timer.first_launch(too_big), torch.OutOfMemoryError)
        first, failure, last = timer.sample([delay_200, too_big, delay_200])
        assert timer.graph == graph
    assert isinstance(failure, torch.OutOfMemoryError)
    assert [first, last] == pytest.approx([200, 200], rel=0.2)


def test_lockstep_raises_at_once():
    calls = []
    with make_timer(CUDA, cold_l2=False, graph=False, lockstep=True) as timer:
        with pytest.raises(ZeroDivisionError):
            timer.sample([delay_200, lambda: 1 / 0, lambda: calls.append(1)])
        assert median_us(timer, delay_200) == pytest.approx(200, rel=0.05)
    assert not calls


@both_modes
def test_close_frees_all_scratch(graph):
    matrix = torch.ones(1024, 1024, device=CUDA)

    def use_a_timer():
        timer = make_timer(CUDA, cold_l2=True, graph=graph)
        median_us(timer, lambda: matrix @ matrix)
        median_us(timer, lambda: torch.ones(16 << 20, device=CUDA))
        assert timer.graph == graph
        peak = torch.cuda.memory_allocated()
        timer.close()
        torch.cuda.empty_cache()
        return timer, peak

    use_a_timer()  # cuBLAS keeps its workspaces
    gc.collect()
    torch.cuda.empty_cache()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    _still_alive, peak = use_a_timer()
    assert peak >= allocated + 2 * torch.cuda.get_device_properties(CUDA).L2_cache_size
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (allocated, reserved)


def test_tuning_gives_back_the_stack_that_a_loser_needed():
    def stack_size():
        driver.call("cuCtxGetLimit", ctypes.byref(size := ctypes.c_size_t()), 0)
        return size.value

    @disttune.tunable(tactics=["plain", "spills"])
    def double(x, *, tactic):
        if tactic == "spills" and not grown:
            driver.call("cuCtxSetLimit", 0, ctypes.c_size_t(2 * before))  # as its launch would
            grown.append(stack_size())
        return 2 * x

    x = torch.randn(64, device=CUDA)
    before, grown = stack_size(), []
    with disttune.autotune():
        double(x)
    assert grown == [2 * before] and stack_size() == before


def test_degrades_without_nvrtc(monkeypatch, caplog):
    def missing():
        raise OSError("libnvrtc.so: cannot open shared object file")

    def slow_to_queue():
        time.sleep(0.001)
        delay_kernel(200)

    monkeypatch.setattr(driver, "_nvrtc", missing)
    kernels.load_kernels.cache_clear()
    try:
        with make_timer(CUDA, cold_l2=True, graph=False) as timer:
            assert median_us(timer, slow_to_queue) == pytest.approx(200, rel=0.25)
    finally:
        kernels.load_kernels.cache_clear()
    assert len(caplog.records) == 1
    assert "libnvrtc" in caplog.text


RUIN_THE_CONTEXT = """
    import sys
    import torch
    from disttune.timing import DeviceLostError, delay_kernel, make_timer

    phase, mode = sys.argv[2:]
    values = torch.zeros(4, device="cuda")
    index = torch.zeros(1, dtype=torch.long, device="cuda")
    guilty = lambda: values[index]
    innocent = [lambda: delay_kernel(20) for _ in range(400)]
    timer = make_timer(torch.device("cuda"), cold_l2=True, graph=mode == "graph")
    for launch in [*innocent, guilty]:
        assert timer.first_launch(launch) is None
    index.fill_(99)
    try:
        if phase == "first_launch":
            timer.first_launch(guilty)
        else:
            timer.sample([*innocent[:200], guilty, *innocent[200:]])
    except DeviceLostError as error:
        timer.close()
        print(guilty in error.suspects, len(error.suspects))
"""


@pytest.mark.parametrize(
    ("phase", "mode", "most_suspects"),
    [("first_launch", "events", 1), ("sample", "events", 64), ("sample", "graph", 64)],
)
def test_a_device_side_assertion_raises_and_names_suspects(run_python, phase, mode, most_suspects):
    [output] = run_python(RUIN_THE_CONTEXT, phase, mode)
    is_suspected, count = output.split()
    assert is_suspected == "True"
    assert int(count) <= most_suspects


def test_only_a_short_launch_is_rehearsed_and_the_rehearsal_is_not_timed():
    counts = {50: 0, 500: 0}

    def delay(us):
        counts[us] += 1
        delay_kernel(us)

    short, long = (lambda: delay(50)), (lambda: delay(500))
    delay_kernel(1)
    with make_timer(CUDA, cold_l2=True, graph=False, rehearse=True) as timer:
        timer.sample([short, short, long])
        counts.update({50: 0, 500: 0})
        samples = timer.sample([short, long] * 5)
    assert counts == {50: 10, 500: 5}
    assert 50 <= min(samples[::2]) < 75
