"""All that a traced call holds apart from its tensors and symbolic sizes, as text that any graph format can carry."""

import base64
import copy
import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from disttune.cache import decode_tactic, encode_tactic
from disttune.integrations.compiler.modes import Autocast
from disttune.integrations.compiler.op import LOOK_UP, Op
from disttune.integrations.compiler.trees import map_leaves


class Operands(NamedTuple):
    """What the graph passes."""

    read: Sequence[Tensor]
    written: Sequence[Tensor]
    sizes: Sequence[Any]


READ, WRITTEN, SIZE = range(3)  # positions in Operands


@dataclass(frozen=True)
class Slot:
    """Stands for one of the operands."""

    group: int
    index: int


@dataclass(frozen=True)
class Output:
    """Stands for a new tensor, and has what the compiled code assumes of it."""

    dtype: str
    shape: tuple[int | str, ...]  # a symbolic size is there as text, so that Inductor's cache key has it
    order: tuple[int, ...]  # of the dimensions in memory, outermost first; empty if contiguous


@dataclass(frozen=True)
class TorchValue:
    """Stands for a device, or for a constant of the torch module such as a dtype."""

    name: str
    is_device: bool = False


class Plan(NamedTuple):
    arguments: list[Any]
    tactic: Any
    autocast: Autocast
    result: Any = None  # a tree of Output, None, and Slot for a written argument that is returned
    returned: tuple[Output | Slot, ...] = ()  # the same, flat and without None
    serial: int = 0  # from 1, for the calls of a graph that may be random: a compiler merges calls that look equal

    def fill(self, operands: Operands) -> list[Any]:
        def value_of(leaf: Any) -> Any:
            return operands[leaf.group][leaf.index] if type(leaf) is Slot else leaf

        return [
            operands[item.group][item.index] if type(item) is Slot else map_leaves(value_of, item)
            for item in self.arguments
        ]

    def result_from(self, outputs: Sequence[Tensor], written: Sequence[Tensor]) -> Any:
        remaining = iter(outputs)
        return map_leaves(lambda at: at and (written[at.index] if type(at) is Slot else next(remaining)), self.result)


def take_apart(op: Op, values: Sequence[Any]) -> tuple[list[Any], Operands]:
    """The arguments of a plan, and its operands."""
    groups: tuple[list[Any], ...] = [], [], []

    def slot_for(group: int, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor | torch.SymInt):
            return specialized(leaf)
        group = group if isinstance(leaf, Tensor) else SIZE
        groups[group].append(leaf)
        return Slot(group, len(groups[group]) - 1)

    arguments = []
    for index, value in enumerate(values):
        group = WRITTEN if index in op.mutates or index in op.scratch else READ
        arguments.append(map_leaves(functools.partial(slot_for, group), value))
        try:
            encode_tactic(map_leaves(_portable, arguments[-1]))
        except TypeError:
            raise TypeError(
                f"a compiled graph can't pass {op.parameter_names[index]!r}, a {type(value).__name__}, to {op.name!r}: "
                f"use tensors, numbers, strings, None, dtypes, devices, enums, and lists, tuples or dicts of those"
            ) from None
    return arguments, Operands(*groups)


def write_plan(plan: Plan) -> str:
    forced = () if plan.tactic is LOOK_UP else (plan.tactic,)
    parts: tuple[Any, ...] = (
        map_leaves(_portable, plan.arguments),
        forced,
        plan.autocast,
        _unnamed(plan.result),
        plan.returned,
    )
    parts += (plan.serial,) if plan.serial else ()
    # Base 64, because Inductor pastes a string into C++ unescaped.
    return base64.b64encode(json.dumps(list(map(encode_tactic, parts)), separators=(",", ":")).encode()).decode()


@functools.lru_cache(maxsize=4096)
def read_plan(text: str) -> Plan:
    arguments, forced, *rest = map(decode_tactic, json.loads(base64.b64decode(text)))
    return Plan(map_leaves(_native, arguments), forced[0] if forced else LOOK_UP, *rest)


def specialized(value: Any) -> Any:
    """With numbers for symbolic ones. The code is then compiled for these values."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](value)
    if isinstance(value, list | tuple | dict):
        return map_leaves(specialized, value)
    if dataclasses.is_dataclass(type(value)):
        original, value = value, copy.copy(value)
        for field in dataclasses.fields(original):
            object.__setattr__(value, field.name, specialized(getattr(original, field.name)))
    return value


def _unnamed(tree: Any) -> Any:
    """With plain tuples for torch's own result types, which can't be encoded."""
    if isinstance(tree, dict):
        return {key: _unnamed(item) for key, item in tree.items()}
    if not isinstance(tree, list | tuple):
        return tree
    items = list(map(_unnamed, tree))
    return items if isinstance(tree, list) else tree._make(items) if hasattr(tree, "_make") else tuple(items)


def _portable(leaf: Any) -> Any:
    if isinstance(leaf, torch.dtype | torch.layout | torch.memory_format | torch.device):
        return TorchValue(str(leaf).removeprefix("torch."), isinstance(leaf, torch.device))
    return leaf


def _native(leaf: Any) -> Any:
    if type(leaf) is TorchValue:
        return torch.device(leaf.name) if leaf.is_device else getattr(torch, leaf.name)
    return leaf
