"""Sums through shared memory, on groups of their own in the pool."""

import contextlib
import datetime
import gc
import os
import re
import socket
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from disttune.ops.collectives import host_link, linking
from disttune.ops.collectives.reductions import SHARED, reduced
from tests.ranks.collective_checks import numbers
from tests.ranks.scripted import error_of

pytestmark = pytest.mark.parametrize("ranks", ["gloo"], ids=["TorchDist"], indirect=True)
CPU = torch.device("cpu")


@contextlib.contextmanager
def new_group(job):
    group = dist.new_group(timeout=datetime.timedelta(seconds=30))
    try:
        yield group
    finally:
        job.barrier()
        dist.destroy_process_group(group)


def summed(x, group, in_place=False):
    return reduced(SHARED, x, group, "gloo", in_place=in_place)


def test_sums_of_any_length_are_right_whichever_rank_lags(ranks):
    def body(job):
        slot = host_link.SLOT_BYTES // 8
        with new_group(job) as group:
            with torch.inference_mode():  # the link outlives the mode
                summed(torch.ones(1), group)
            for turn, count in enumerate([1, slot, slot + 1, 3 * slot + 5, *range(1, 200)]):
                parts = [numbers((count,), torch.int64, turn + rank) for rank in range(job.size)]
                time.sleep(0.001 if turn % 7 == job.rank else 0)
                assert torch.equal(summed(parts[job.rank].clone(), group, in_place=turn % 2), sum(parts))
            return linking.link_of(group, CPU) is not None

    assert ranks.run(body) == [True] * 4


def test_a_group_without_the_first_rank(ranks):
    def body(job):
        group = job.group((0, 1) if job.rank < 2 else (2, 3))
        return summed(torch.tensor([job.rank]), group).item(), linking.link_of(group, CPU) is not None

    assert ranks.run(body) == [(1, True), (1, True), (5, True), (5, True)]


@pytest.mark.parametrize(
    ("rank", "target"),
    [(2, "socket.socket.bind"), (3, "socket.socket.connect"), (0, "os.posix_fallocate"), (1, "mmap.mmap")],
)
def test_where_one_rank_cannot_share_memory_all_use_the_library(ranks, rank, target):
    def body(job):
        failing = mock.patch(target, side_effect=OSError) if job.rank == rank else contextlib.nullcontext()
        with new_group(job) as group, failing:
            totals = [summed(torch.ones(2), group).tolist() for _ in range(2)]
            return totals, linking.link_of(group, CPU)

    assert ranks.run(body) == [([[4, 4]] * 2, None)] * 4


def test_a_process_without_the_password_gets_no_memory(ranks):
    def body(job):
        listen, stranger = linking._Linker._listen, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)

        def listen_and_be_called(self):
            listen(self)
            if job.rank == 0:
                stranger.connect(self._address(0))
                stranger.send(bytes(19) + b"\1")

        with new_group(job) as group, stranger, mock.patch.object(linking._Linker, "_listen", listen_and_be_called):
            total = summed(torch.ones(1), group).item()
            assert job.rank or stranger.recv(1) == b""
            return total, linking.link_of(group, CPU)

    assert ranks.run(body) == [(4, None)] * 4


@pytest.mark.parametrize("odd_one", [torch.ones(3), torch.ones(2, dtype=torch.int32)], ids=["length", "dtype"])
def test_unlike_tensors_raise_on_all_ranks_and_so_do_later_sums(ranks, odd_one):
    def body(job):
        with new_group(job) as group:
            first = error_of(lambda: summed(odd_one if job.rank == 2 else torch.ones(2), group))
            return first, error_of(lambda: summed(torch.ones(2), group))

    for first, later in ranks.run(body):
        assert "2 elements of torch.float32" in first and f"{len(odd_one)} elements of {odd_one.dtype}" in first
        assert "out of step" in later


def test_a_rank_that_fails_in_a_sum_does_not_leave_the_others_waiting(ranks):
    def body(job):
        with new_group(job) as group:
            link, x = linking.link_of(group, CPU), torch.ones(host_link.SLOT_BYTES)
            with contextlib.ExitStack() as copies:
                for peer in link._peers.values():
                    copies.enter_context(peer.dup())  # as a forked child has
                error = error_of(link.reduce, x, x, (lambda parts: 1 / 0) if job.rank == 1 else sum, 20)
                job.barrier()
                return error

    errors = ranks.run(body)
    assert "ZeroDivisionError" in errors.pop(1)
    assert all("has failed in a sum" in error for error in errors)


def test_an_absent_rank_is_named_after_the_latest_timeout_of_the_group(ranks):
    def body(job):
        with new_group(job) as group:
            summed(torch.ones(1), group)
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.2), group)
            return None if job.rank else error_of(summed, torch.ones(1), group)

    assert re.search("rank [123] of the group didn't join", ranks.run(body)[0])


def test_the_memory_and_the_sockets_go_with_the_group(ranks):
    def body(job):
        def held():
            gc.collect()
            with open("/proc/self/maps") as maps:
                return maps.read().count("memfd:disttune"), len(os.listdir("/proc/self/fd"))

        before = held()
        with new_group(job) as group:
            summed(torch.ones(1), group)
            during = held()
        del group
        after = held()
        return during[0] - before[0], after[0] - before[0], after[1] <= before[1]

    assert ranks.run(body) == [(1, 0, True)] * 4
