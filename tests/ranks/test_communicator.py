import hashlib
import os
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from disttune import Mapping, MPIDist, TorchDist, autotune
from tests.ranks.scripted import Op, error_of, favouring


def test_collectives(ranks):
    def body(job):
        comm = job.connect()
        return {
            "place": (comm.rank, comm.world_size),
            "roots": [comm.broadcast({"from": job.rank}, root=root)["from"] for root in range(4)],
            "closure": comm.broadcast(lambda: 7)(),
            "gathered": comm.allgather((job.rank, None)),
            "maximum": comm.allreduce_max(np.array([[job.rank, -job.rank], [0.5, job.rank % 2]])).tolist(),
            "of_tensor": comm.allreduce_max(torch.tensor([job.rank])).tolist(),
        }

    for rank, seen in enumerate(ranks.run(body)):
        assert seen == {
            "place": (rank, 4),
            "roots": [0, 1, 2, 3],
            "closure": 7,
            "gathered": [(other, None) for other in range(4)],
            "maximum": [[3, 0], [0.5, 1]],
            "of_tensor": [3],
        }


def test_barrier_holds_every_rank_until_the_last_has_come(ranks, tmp_path):
    def body(job):
        comm = job.connect()
        if job.rank == 2:
            time.sleep(0.2)
            (tmp_path / "came").touch()
        comm.barrier()
        return (tmp_path / "came").exists()

    assert ranks.run(body) == [True] * 4


def test_large_payloads_arrive_whole_and_in_order(ranks):
    sizes = [0, 2000, 100_000, 9 << 20]

    def payload(rank):
        return random.Random(rank).randbytes(sizes[rank])

    def body(job):
        comm = job.connect()
        parts = [*comm.allgather(payload(job.rank)), comm.broadcast(payload(job.rank), root=3)]
        return [hashlib.sha1(part).digest() for part in parts], comm.allgather(job.rank)

    digests = [hashlib.sha1(payload(rank)).digest() for rank in (0, 1, 2, 3, 3)]
    assert ranks.run(body) == [(digests, [0, 1, 2, 3])] * 4


def test_a_given_group_involves_only_its_members(ranks):
    def body(job):
        if job.rank in (0, 2):
            return None
        comm = job.connect((1, 3), mapping=Mapping(4, job.rank, tp_size=4))
        return comm.rank, comm.world_size, comm.allgather(job.rank)

    assert ranks.run(body) == [None, (0, 2, [1, 3]), None, (1, 2, [1, 3])]


def test_communicators_over_the_same_ranks_stay_apart(ranks):
    def body(job):
        first, second = job.connect(), job.connect()
        pair = job.connect((0, 1) if job.rank < 2 else (2, 3))
        return [(first.broadcast(n), pair.allgather(job.rank), second.broadcast(-n, root=1)) for n in range(3)]

    for rank, seen in enumerate(ranks.run(body)):
        assert seen == [(n, [0, 1] if rank < 2 else [2, 3], -n) for n in range(3)]


@pytest.mark.parametrize("ranks", ["gloo"], indirect=True)
def test_a_group_that_met_through_a_file(ranks, tmp_path):
    def body(job):
        job.join_gloo(f"file://{tmp_path}/store")
        try:
            job.start()
            lengths = [len(part) for part in job.comm.allgather(os.urandom(5000 * job.rank))]
            with autotune(strategy="parallel"):
                return lengths, Op(favouring(5, 8)).pick()
        finally:
            job.barrier()
            job.join_gloo()

    assert ranks.run(body) == [([0, 5000, 10000, 15000], 5)] * 4


@pytest.mark.parametrize("odd_one", [0, 2])
def test_mismatched_steps_raise_on_every_rank(ranks, odd_one):
    def body(job):
        comm = job.connect()
        return error_of(comm.barrier if job.rank == odd_one else lambda: comm.allgather(1))

    for error in ranks.run(body):
        assert error.startswith("DistributedError: the ranks are at different steps")
        assert f"rank {odd_one}: in barrier()" in error
        assert "in allgather()" in error


def test_mismatched_roots_and_shapes_raise_and_the_communicator_goes_on(ranks):
    def body(job):
        comm = job.connect()
        errors = error_of(comm.broadcast, 1, job.rank // 3), error_of(comm.allreduce_max, [0] * (1 + job.rank // 3))
        return *errors, comm.allgather(job.rank)

    for roots, shapes, gathered in ranks.run(body):
        assert "rank 3: in broadcast(root=1)" in roots
        assert "rank 3: in allreduce_max() of shape (2,)" in shapes
        assert gathered == [0, 1, 2, 3]


def test_a_rank_that_misses_a_barrier_is_named(ranks):
    def body(job):
        comm = job.connect(timeout_s=1.5)
        return None if job.rank == 2 else error_of(comm.barrier)

    for error in filter(None, errors := ranks.run(body)):
        assert error.startswith("DistributedError: timed out")
        assert "rank 2: no answer" in error
    assert [error is None for error in errors] == [False, False, True, False]


def test_bad_arguments_are_refused_before_any_exchange(ranks):
    def body(job):
        kind, comm = MPIDist if job.backend == "mpi" else TorchDist, job.connect()
        return (
            error_of(kind, Mapping(2, 0)),
            error_of(kind, Mapping(4, job.rank), "world"),
            error_of(comm.broadcast, 1, 4),
            error_of(comm.allreduce_max, ["text"]),
            comm.broadcast("still in step"),
        )

    for mapping, group, root, numbers, after in ranks.run(body):
        assert mapping.startswith("ValueError: the mapping says rank 0 of 2")
        assert group.startswith("TypeError")
        assert root.startswith("ValueError: root must be a rank from 0 to 3")
        assert numbers.startswith("TypeError: allreduce_max needs numbers")
        assert after == "still in step"


def test_tuning_never_mixes_with_the_models_traffic(ranks):
    """All through the tuning, rank 1 has a receive from anyone posted, and a message to rank 0 in flight."""

    def body(job):
        job.start()
        received, message = torch.zeros(1), torch.full((1,), 10.0 + job.rank)

        def swap():
            if job.backend == "gloo":
                return dist.irecv(received).wait, dist.isend(message, 1 - job.rank).wait
            return job.group().Irecv(received.numpy()).Wait, job.group().Isend(message.numpy(), 1 - job.rank).Wait

        waits = swap() if job.rank == 1 else ()
        with autotune(strategy="merge"):
            pick = Op(favouring(2)).pick()
        meanwhile = received.item()
        job.barrier()
        for wait in swap() if job.rank == 0 else waits:
            wait()
        return pick, meanwhile, received.item(), job.all_reduce(torch.ones(1)).item()

    assert ranks.run(body) == [(2, 0, received, 4) for received in (11, 10, 0, 0)]
