import pytest

from disttune import Mapping
from disttune.comm.mapping import fit_mapping, tensor_parallel_group


def test_the_default_is_one_rank():
    assert Mapping() == Mapping(world_size=1, rank=0, tp_size=1, pp_size=1)


def test_consecutive_ranks_form_a_tensor_parallel_group():
    groups = [list(tensor_parallel_group(Mapping(6, rank, tp_size=3, pp_size=2))) for rank in range(6)]
    assert groups == [[0, 1, 2]] * 3 + [[3, 4, 5]] * 3


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"world_size": 0}, "world_size"),
        ({"world_size": True}, "world_size"),
        ({"world_size": 2, "rank": 2}, "rank"),
        ({"world_size": 2, "rank": -1}, "rank"),
        ({"world_size": 2, "tp_size": 2.0}, "tp_size"),
        ({"world_size": 2, "pp_size": 0}, "pp_size"),
        ({"world_size": 6, "tp_size": 2, "pp_size": 2}, "must divide world_size"),
    ],
)
def test_bad_values_are_named(arguments, name):
    with pytest.raises(ValueError, match=name):
        Mapping(**arguments)


def test_a_part_of_the_job_is_one_group():
    assert fit_mapping(Mapping(8, 5, tp_size=4), 1, 2, whole_job=False) == Mapping(2, 1, tp_size=2)


@pytest.mark.parametrize(("rank", "size", "whole_job"), [(1, 2, True), (4, 8, False)])
def test_a_mapping_that_contradicts_its_communicator_is_refused(rank, size, whole_job):
    with pytest.raises(ValueError, match=f"rank 5 of 8, but the communicator says rank {rank} of {size}"):
        fit_mapping(Mapping(8, 5), rank, size, whole_job=whole_job)
