"""Ranks as threads, on a store that outlives their job as torchrun's does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from disttune import Communicator, DistributedError, Mapping
from disttune.comm.store import StoreTransport


def run_job(store, ranks, size, program, timeout_s=60):
    def live(rank):
        transport = StoreTransport(store, rank, size, may_host_store=False)
        try:
            return program(Communicator(transport, Mapping(size, rank), timeout_s))
        finally:
            transport._close()

    with ThreadPoolExecutor(len(ranks)) as threads:
        return [threads.submit(live, rank) for rank in ranks]


@pytest.mark.parametrize("came", [[0], [1], [0, 2], [1, 2], [0, 1, 2]], ids=str)
def test_a_job_meets_whatever_an_earlier_one_left_in_the_store(came):
    def leave_unread_messages(comm):
        comm.mailbox.abort(range(3), (), "the earlier job failed")

    store = HashStore()
    for rank in run_job(store, came, 3, leave_unread_messages, timeout_s=0.2):
        assert len(came) == 3 or isinstance(rank.exception(), DistributedError)
    for size in (3, 4):
        ranks = run_job(store, range(size), size, lambda comm: comm.allgather(comm.rank))
        assert [rank.result() for rank in ranks] == [list(range(size))] * size
