"""An entry as the cells of a table. The text is raw: escape it for a terminal or a page."""

from typing import Any

from disttune.cache import Entry, describe_tactic


def row_order(entry: Entry) -> tuple[Any, ...]:
    key = entry.key
    return key.op, key.runners, key.inputs, key.options, key.shapes[::-1], entry.environment, entry.rank or 0


def bucket_text(entry: Entry) -> str:
    shapes = ("x".join("*" if size < 0 else str(size) for size in shape) for shape in entry.key.shapes if shape)
    kinds = dict.fromkeys(kind for kind in entry.key.inputs.split(", ") if kind not in ("None", "_"))
    return " ".join(filter(None, (", ".join(shapes), ", ".join(kinds), entry.key.options)))


def pick_text(entry: Entry) -> str:
    tactic = "default" if entry.tactic == -1 else describe_tactic(entry.tactic)
    return tactic if len(entry.key.runners) == 1 else f"{entry.runner} {tactic}"


def figure(entry: Entry, name: str) -> float | None:
    """A positive number of the evidence, which can hold anything when it comes from a file."""
    value = entry.evidence.get(name)
    return float(value) if type(value) is not bool and isinstance(value, int | float) and 1e-9 < value < 1e18 else None


def duration_text(time_us: float | None) -> str:
    if time_us is None:
        return "-"
    return f"{time_us:.1f} us" if time_us < 10_000 else f"{time_us / 1000:.1f} ms"
