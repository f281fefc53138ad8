"""An entry as the cells of a table. The text is raw: escape it for a terminal or a page."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from disttune.cache import Entry, Environment, Pin, Stored, describe_tactic
from disttune.cache.pins import PinnedBucket
from disttune.cache.text import bucket_name, layouts_in_words, shapes_text

Describe = Callable[[Any], str]

DEFAULT, PINNED = " (default)", " (pinned)"
OWN_MINUS_ONE = {"dict": {"tactic": -1}}  # how a tunable function's -1 is stored, where it isn't the default


def row_order(entry: Entry) -> tuple[Any, ...]:
    key = entry.key
    return key.op, key.runners, key.inputs, key.options, key.shapes[::-1], entry.environment, entry.rank or 0


def environment_text(environment: Environment) -> str:
    return f"{environment.device} ({environment.libraries})"


def bucket_text(item: Entry | Pin) -> str:
    return _short_name(place_of(item)[1])


def place_of(item: Entry | Pin) -> tuple[str, PinnedBucket | None]:
    return (item.op, item.bucket) if isinstance(item, Pin) else (item.key.op, item.key.bucket)


def _short_name(bucket: PinnedBucket | None) -> str:
    return "every bucket" if bucket is None else bucket_name(*bucket) or "-"


class BucketNames:
    """Names that tell an op's buckets apart. A short one omits repeats and Nones, so two buckets can share it."""

    def __init__(self, stored: Stored) -> None:
        buckets = {*map(place_of, stored.entries), *map(place_of, stored.pins.active())}
        self._uses = Counter((op, _short_name(bucket)) for op, bucket in buckets)

    def of(self, item: Entry | Pin) -> str:
        op, bucket = place_of(item)
        short = _short_name(bucket)
        if bucket is None or self._uses[op, short] < 2:
            return short
        shapes, inputs, options = bucket
        return " ".join(filter(None, (shapes_text(shapes), layouts_in_words(inputs), options))) or short


def tactic_words(tactic: Any) -> str:
    """A dict of options, as a Triton configuration is, reads `BM=64 num_warps=4`."""
    match tactic:
        case {"dict": dict(options)} if options and all(name.isidentifier() for name in options):
            return " ".join(f"{name}={describe_tactic(value)}" for name, value in options.items())
    return describe_tactic(tactic)


def tactic_label(entry: Entry, tactic: Any, describe: Describe = describe_tactic) -> str:
    """One of the entry's candidates, by the name that its author knows."""
    for default in entry.evidence.named_default:
        if tactic == -1 or tactic == default:
            return describe(default) + DEFAULT
        if tactic == OWN_MINUS_ONE:
            return "-1"
    return "default" if tactic == -1 else describe(tactic)


def pick_text(entry: Entry, describe: Describe = describe_tactic) -> str:
    tactic = tactic_label(entry, entry.tactic, describe) + (PINNED if entry.pin else "")
    return tactic if len(entry.key.runners) == 1 else f"{entry.runner} {tactic}"


def pin_text(pin: Pin, describe: Describe = describe_tactic) -> str:
    tactic = "default" if pin.tactic == -1 else describe(pin.tactic)
    return f"{pin.runner} {tactic}" if pin.runner else tactic


def duration_text(time_us: float | None) -> str:
    if time_us is None:
        return "-"
    return f"{time_us:.1f} us" if time_us < 10_000 else f"{time_us / 1000:.1f} ms"


def gain_text(entry: Entry) -> str:
    evidence = entry.evidence
    if evidence.gain is None and evidence.time_us and evidence.typical_us:
        return f"{evidence.typical_us / evidence.time_us:.2f}x*"
    return "-" if evidence.gain is None else f"{evidence.gain:.2f}x"


def notes(entry: Entry, *, cached: bool = False) -> list[str]:
    kinds = entry.evidence.failure_kinds
    rejected = kinds.count("VerificationError")
    set_aside = len(entry.evidence.set_aside)
    applying = {
        f"rank {entry.rank}": entry.rank is not None,
        f"group of {entry.group_size}": entry.group_size is not None,
        "cached": cached,
        "unfinished": not entry.complete and not entry.pin,
        "no pick" if entry.evidence.no_pick else "unverified": not entry.evidence.verified and not entry.pin,
        f"{rejected} rejected": rejected > 0,
        f"{len(kinds) - rejected} failed": len(kinds) > rejected,
        f"{set_aside} set aside": set_aside > 0,
    }
    return [note for note, applies in applying.items() if applies]
