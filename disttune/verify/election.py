"""Which candidate the others are compared with, for an op that has no default of its own, as a Triton kernel hasn't."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Agreement(NamedTuple):
    matches: bool
    coverage: int  # as `partials.coverage` gives it


def elect(
    voters: Sequence[Item], leader: Item, compare: Callable[[Item, Item], Agreement], family: Callable[[Item], Hashable]
) -> Item:
    """The first voter, unless it is the odd one out. `compare` takes a candidate and a reference.

    Candidates of one `family`, such as those with the same block sizes, are likely to share a fault. Where nothing
    else decides, the fastest one, which Triton would run, prevails if most families agree with it.
    """
    groups: list[list[Item]] = []
    covered_by: dict[Item, set[Item]] = {voter: set() for voter in voters}
    waiting = list(voters)
    while waiting:
        head, *others = waiting
        agreements = {other: compare(other, head) for other in others}
        groups.append([head, *(other for other in others if agreements[other].matches)])
        waiting = [other for other in others if not agreements[other].matches]
        for other in waiting:
            if agreements[other].coverage > 0:
                covered_by[head].add(other)
            elif agreements[other].coverage < 0:
                covered_by[other].add(head)

    def families(group: list[Item]) -> int:
        return len(set(map(family, group)))

    def support(group: list[Item]) -> tuple[bool, bool, bool, bool]:
        is_varied = families(group) > 1
        is_whole = not any(covered_by[member] for member in group)
        if group is not groups[0] and voters[0] in covered_by[group[0]]:
            is_varied = False  # block sizes that are all too small leave the same gap
        return is_varied, is_whole, len(group) > 1, leader in group and families(group) > families(groups[0])

    return max(groups, key=support)[0]
