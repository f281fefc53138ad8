"""Keeps trial runs from changing the caller's tensors or random state."""

import contextlib
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from disttune.spec import TuningConfig
from disttune.spec.inputs import checked_index, stride_order
from disttune.spec.memory import bits_of, rewind_version, tensors_held_by, version_of, write_bits

SNAPSHOT_LIMIT_BYTES = 512 << 20  # for the undeclared inputs of one bucket

_CHECKSUM_CHUNK = 1 << 22


class InputChangedError(RuntimeError):
    """A tactic wrote to an input of which there is no copy."""


@dataclass(eq=False)
class Watched:
    name: str
    tensor: torch.Tensor
    bits: torch.Tensor
    written: bool
    snapshot: torch.Tensor | None = None
    checksum: int = 0
    version: int = 0

    def values(self, bits: torch.Tensor) -> torch.Tensor:
        """`bits` in the tensor's own dtype."""
        if self.tensor.is_complex():
            return torch.view_as_complex(bits.view(self.tensor.real.dtype))
        return bits.view(self.tensor.dtype)


class InputGuard:
    """One copy of each input for the whole bucket. Only those that turn out to be written are restored for a trial."""

    def __init__(
        self, config: TuningConfig, inputs: Sequence[Any], kwargs: dict[str, Any], *, copies_all: bool = False
    ) -> None:
        mutates = {checked_index(index, inputs, "mutates") for index in config.mutates}
        self.scratch = {checked_index(index, inputs, "scratch") for index in config.scratch}
        named = [(f"input {i}", value, i in mutates) for i, value in enumerate(inputs) if i not in self.scratch]
        named += [(f"kwarg {name!r}", value, False) for name, value in kwargs.items()]
        seen: dict[int, Watched] = {}
        self.unprotected: list[str] = []
        for name, value, declared in named:
            for tensor in tensors_held_by(value):
                if id(tensor) in seen:
                    seen[id(tensor)].written |= declared
                elif (bits := bits_of(tensor)) is None:
                    self.unprotected.append(name)
                else:
                    seen[id(tensor)] = Watched(name, tensor, bits, declared, version=version_of(tensor))
        self._watched = list(seen.values())
        given = (*inputs, *kwargs.values())
        self._generators = [(value, value.get_state()) for value in given if isinstance(value, torch.Generator)]
        room = SNAPSHOT_LIMIT_BYTES
        for item in sorted(self._watched, key=lambda item: item.bits.nbytes):
            room -= 0 if item.written else item.bits.nbytes
            if item.written or room >= 0 or copies_all:
                item.snapshot = item.bits.clone()
            else:
                item.checksum = _checksum(item.bits)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [item.tensor for item in self._watched]

    @property
    def written(self) -> list[Watched]:
        return [item for item in self._watched if item.written]

    def expect_writes(self, names: Collection[str]) -> None:
        """These inputs were seen to be written in an earlier bucket."""
        for item in self._watched:
            item.written |= item.name in names and item.snapshot is not None

    def restore(self) -> None:
        for item in self.written:
            assert item.snapshot is not None
            write_bits(item.bits, item.snapshot)

    def notice_writes(self, outputs: Any = None) -> None:
        """After a launch: learn which inputs the op writes, even with the values that they held already."""
        returned = {_memory_of(tensor) for tensor in tensors_held_by(outputs)} - {None}
        for item in self._watched:
            touched = version_of(item.tensor) != item.version
            if item.snapshot is None:
                if touched:
                    self._check_sum(item)
            elif not item.written:
                # An input that comes back as a result is an `out` argument, unless it is the first passing through.
                is_out = item is not self._watched[0] and _memory_of(item.tensor) in returned
                item.written = touched or is_out or not torch.equal(item.bits, item.snapshot)

    def release(self) -> None:
        """Put everything back, and free the copies."""
        for generator, state in self._generators:
            generator.set_state(state)
        watched, self._watched = self._watched, []
        # Whatever can be restored is, before an input that can't be raises.
        for item in watched:
            if item.snapshot is not None:
                if item.written or not torch.equal(item.bits, item.snapshot):
                    write_bits(item.bits, item.snapshot)
                rewind_version(item.tensor, item.version)
        for item in watched:
            if item.snapshot is None:
                self._check_sum(item)

    def _check_sum(self, item: Watched) -> None:
        item.version = version_of(item.tensor)
        if _checksum(item.bits) != item.checksum:
            self._watched = [other for other in self._watched if other is not item]
            raise InputChangedError(
                f"a tactic changed {item.name} ({item.bits.nbytes >> 20} MiB), which was too large to copy unasked "
                f"and couldn't be restored: list it in TuningConfig's mutates or scratch"
            )


@contextlib.contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    gpu = device if device.type == "cuda" else torch.device("cuda") if torch.cuda.is_initialized() else None
    on_gpu = None if gpu is None else torch.cuda.get_rng_state(gpu)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if gpu is not None and on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, gpu)


def _memory_of(tensor: torch.Tensor) -> tuple[int, int] | None:
    return (tensor.data_ptr(), tensor.numel()) if tensor.layout is torch.strided and tensor.numel() else None


def _checksum(bits: torch.Tensor) -> int:
    """Sensitive to order too, and computed in pieces, as the tensor is too large to copy."""
    bits = bits.permute(stride_order(bits))
    if bits.numel() > _CHECKSUM_CHUNK:
        if bits.is_contiguous():
            return hash(tuple(map(_checksum, bits.view(-1).split(_CHECKSUM_CHUNK))))
        longest = max(range(bits.dim()), key=bits.size)
        return hash(tuple(map(_checksum, bits.chunk(2, longest))))
    flat = bits.reshape(-1).long()
    return int((flat * torch.arange(1, 2 * flat.numel(), 2, device=flat.device)).sum()) if flat.numel() else 0
