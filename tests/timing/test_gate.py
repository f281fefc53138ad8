"""When gates close and open, against a scripted device."""

from types import SimpleNamespace

import pytest

from disttune.sources import source_path
from disttune.timing import gate as gate_module
from disttune.timing.gate import MAX_HELD, MAX_LIMIT_NS, SignalledGate

STREAM = SimpleNamespace(cuda_stream=0)


class ScriptedDevice:
    def __init__(self, clock):
        self.clock = clock
        self.words = [0, 0, 0]
        self.limits_ns = []

    def queue_gate(self, stream, limit_ns):
        self.limits_ns.append(limit_ns)
        return len(self.limits_ns)

    @property
    def is_held(self):
        return self.words[0] < len(self.limits_ns)

    def synchronize(self):
        self.clock.now_ns += self.limits_ns[-1]
        self.words[2] = len(self.limits_ns)

    def run_round(self, launches, lockstep=False):
        gate = SignalledGate(self, lockstep=lockstep)
        for launch in launches:
            gate.hold(STREAM)
            assert self.is_held
            launch()
            gate.queued()
        gate.release()
        assert not self.is_held


@pytest.fixture
def device(clock, monkeypatch):
    monkeypatch.setattr(gate_module, "perf_counter_ns", lambda: clock.now_ns)
    return ScriptedDevice(clock)


@pytest.mark.parametrize(
    ("host_us", "lockstep", "gates"), [(0, False, 2), (60, False, 32), (5000, False, 128), (60, True, 2)]
)
def test_a_gate_holds_a_bounded_time_and_count(device, clock, host_us, lockstep, gates):
    device.run_round([clock.step("launch", host_us)] * 2 * MAX_HELD, lockstep)
    assert device.limits_ns == [MAX_LIMIT_NS] * gates


def test_syncing_launches_soon_cost_little_and_are_reported_once(device, clock, caplog):
    device.run_round([device.synchronize] * 100)
    assert clock.now_ns < 200e6
    assert len(caplog.records) == 1


def test_one_stall_is_not_reported(device, clock, caplog):
    device.run_round([device.synchronize, clock.step("launch", 10)])
    assert not caplog.records


def test_a_syncing_rival_leaves_a_slow_host_enough_time(device, clock):
    device.run_round([clock.step("slow", 4000), device.synchronize] * 10)
    assert 4e6 < min(device.limits_ns) < 10e6


def test_the_cuda_source_is_found():
    assert source_path("timing.cu").is_file()
