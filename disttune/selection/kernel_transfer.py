"""A finalist's Triton kernels go from the rank that compiled them to one rank of each other Triton cache."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from disttune.selection.member import Member
from disttune.selection.rank_group import RankGroup
from disttune.serving.call import Candidate
from disttune.triton_internals import cache_entries
from disttune.triton_internals.cache_entries import Files


def send_kernels(
    rank_group: RankGroup, owners: Mapping[Candidate, int], timed_by: Mapping[Candidate, Sequence[int]]
) -> None:
    """Whatever doesn't arrive, or doesn't fit the receiver, is compiled there as usual."""
    if not owners or cache_entries.cache_place() is None:
        return
    places = rank_group.ask_once(_cache_place)
    receivers = {c: _receivers(places, owner, timed_by[c]) for c, owner in owners.items()}
    owned = _grouped([(owners[candidate], candidate) for candidate in owners if receivers[candidate]])
    kernels = {c: found for reply in rank_group.ask(_find_kernels, owned).values() for c, found in reply.items()}

    # The hosts may share a file system, or have compiled it before.
    offered = _grouped([(rank, key) for c in kernels for rank in receivers[c] for key in kernels[c]])
    lacking = {rank: keys for rank, keys in rank_group.ask(_lacking, offered).items() if keys}
    wanted = set().union(*lacking.values())
    sources = {key: (owners[c], paths) for c in kernels for key, paths in kernels[c].items() if key in wanted}
    requests = _grouped([(owner, (key, paths)) for key, (owner, paths) in sources.items()])
    entries = {key: files for reply in rank_group.ask(_read, requests).values() for key, files in reply.items()}

    deliveries = {
        rank: (
            [c for c in kernels if rank in receivers[c] and keys & kernels[c].keys()],
            {key: entries[key] for key in keys & entries.keys()},
        )
        for rank, keys in lacking.items()
    }
    rank_group.ask(_launch_with, deliveries)


def _receivers(places: Mapping[int, Hashable], owner: int, ranks: Sequence[int]) -> set[int]:
    if places[owner] is None:
        return set()
    first_at = {places[rank]: rank for rank in reversed(ranks)}
    return {rank for place, rank in first_at.items() if place not in (None, places[owner])}


def _grouped(pairs: Sequence[tuple[int, Any]]) -> dict[int, tuple[list[Any]]]:
    """For each rank, its items as an order's one argument."""
    items = defaultdict(list)
    for rank, item in pairs:
        items[rank].append(item)
    return {rank: (own,) for rank, own in items.items()}


def _cache_place(member: Member[Any]) -> Hashable:
    return cache_entries.cache_place()


def _find_kernels(member: Member[Any], candidates: list[Candidate]) -> dict[Candidate, dict[str, list[str]]]:
    launch = member.evaluator.launch_again
    return {c: cache_entries.kernels_launched_by(functools.partial(launch, c)) for c in candidates}


def _lacking(member: Member[Any], keys: list[str]) -> set[str]:
    return {key for key in keys if not cache_entries.is_cached(key)}


def _read(member: Member[Any], kernels: list[tuple[str, list[str]]]) -> dict[str, Files]:
    entries = {}
    for key, paths in kernels:
        with contextlib.suppress(OSError):  # the cache has been cleared since
            entries[key] = cache_entries.read_files(paths)
    return entries


def _launch_with(member: Member[Any], candidates: list[Candidate], entries: dict[str, Files]) -> None:
    with cache_entries.offering(entries):
        member.warm(candidates, math.inf)
