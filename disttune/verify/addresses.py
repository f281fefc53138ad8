"""Finds the tensors that a kernel reaches through addresses in its arguments."""

import bisect
import gc
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from disttune.verify.state import CannotRestoreError

_LOWEST = 1 << 22  # the heap of an executable that isn't position independent starts above this
_LOW_MAPPINGS = 1 << 30  # where those begin that ask for 32-bit addresses
_SURELY_ADDRESS = 1 << 40  # a count or an index this large doesn't lie in mapped memory by chance
_LONGEST_TABLE, _LONGEST_DISTANCES = 1 << 16, 1 << 12
_ALIGNED_ELEMENTS = 8  # 64 bytes of the widest dtype


def pointed_at(tensors: Iterable[torch.Tensor], numbers: Iterable[int]) -> list[torch.Tensor]:
    """Each storage that a table among `tensors`, or one of `numbers`, points into, as a flat tensor."""
    tables = [(values, tensor.is_cpu) for tensor in tensors if (values := _large_values(tensor))]
    numbers = {number for number in numbers if number >= _LOWEST}
    if not tables and not numbers:
        return []
    bounds = _mapped_bounds()

    def is_mapped(address: int) -> bool:
        return bisect.bisect_right(bounds, address) % 2 == 1

    addresses = set()
    for table, is_on_host in tables:
        mapped = set(filter(is_mapped, table))
        # Under Debian's Python the heap lies low, where a count can't be told from an address.
        addresses |= mapped if is_on_host and len(mapped) == len(table) else {a for a in mapped if a >= _SURELY_ADDRESS}
        numbers |= mapped if is_on_host else set()
    numbers = set(filter(is_mapped, numbers))
    return _storages_at(sorted(addresses), numbers) if addresses or numbers else []


def at_distances(tensors: Sequence[torch.Tensor], numbers: Iterable[int]) -> list[torch.Tensor]:
    """Each storage with a tensor that starts one of `numbers` of elements away from one of `tensors`.

    A number that could be a size or a stride of one of them is left to `room_for_distances`.
    """
    most = _most_elements(tensors)
    distances = {number for number in numbers if not -1 <= number <= most}
    if not distances:
        return []
    bounds = _mapped_bounds()
    starts = {tensor.data_ptr() + distance * tensor.itemsize for tensor in tensors for distance in distances}
    mapped = {start for start in starts if bisect.bisect_right(bounds, start) % 2}
    return _storages_at([], mapped) if mapped else []


def room_for_distances(tensors: Sequence[torch.Tensor], numbers: Iterable[int]) -> int:
    """The bytes to leave behind copies of `tensors`, in case a kernel adds a seeming size to their addresses."""
    most = _most_elements(tensors)
    farthest = max((number for number in numbers if number <= most), default=0)
    steps = [
        farthest * tensor.itemsize
        for tensor in tensors
        if (tensor.storage_offset() + farthest) * tensor.itemsize >= tensor.untyped_storage().nbytes() > 0
    ]
    return max(steps) + max(tensor.untyped_storage().nbytes() for tensor in tensors) if steps else 0


def possible_distances(tensors: Iterable[torch.Tensor], numbers: Iterable[int]) -> set[int]:
    """`numbers`, and the values of tables that could be distances between allocations, which are aligned."""
    tables = (tensor for tensor in tensors if tensor.dtype == torch.int64 and 0 < tensor.numel() <= _LONGEST_DISTANCES)
    lists = (table.flatten().tolist() for table in tables)
    return set(numbers).union(*(values for values in lists if not any(value % _ALIGNED_ELEMENTS for value in values)))


def _most_elements(tensors: Sequence[torch.Tensor]) -> int:
    return max((tensor.untyped_storage().nbytes() // tensor.itemsize for tensor in tensors), default=0)


def _large_values(tensor: torch.Tensor) -> list[int]:
    if tensor.dtype not in (torch.int64, torch.uint64) or tensor.numel() > _LONGEST_TABLE:
        return []
    values = tensor.view(torch.int64).cpu()
    large: list[int] = values[values >= _LOWEST].unique().tolist()
    return large


def _mapped_bounds() -> list[int]:
    """The start and the end of each mapping in turn. CUDA reserves the addresses of device memory here too."""
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    spans = [[int(bound, 16) for bound in line.split()[0].split(b"-")] for line in lines]
    heap = next((start for (start, _), line in zip(spans, lines, strict=True) if line.endswith(b"[heap]")), 0)
    lowest = min(heap, _LOW_MAPPINGS)  # below it is only Python's own image
    return sorted(bound for span in spans if span[0] >= lowest for bound in span)


def _storages_at(addresses: list[int], numbers: set[int]) -> list[torch.Tensor]:
    """A number alone is as often a stream or a library's handle, so it counts only as a tensor's exact address."""
    found: dict[int, torch.Tensor] = {}
    unexplained = set(addresses)
    for tensor in gc.get_objects():
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not torch._C._has_storage(tensor):
            continue
        try:
            storage = tensor.untyped_storage()
            start = storage.data_ptr()
        except RuntimeError:
            continue
        inside = addresses[
            bisect.bisect_left(addresses, start) : bisect.bisect_left(addresses, start + storage.nbytes())
        ]
        if start and (inside or tensor.data_ptr() in numbers):
            unexplained.difference_update(inside)
            found.setdefault(start, torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage))
    if unexplained:
        raise CannotRestoreError(
            "an argument holds addresses of memory that no tensor owns, which couldn't be put back"
        )
    return [found[start] for start in sorted(found)]
