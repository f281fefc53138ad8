"""One `choose_one` call, as the cache sees it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from disttune.cache import Entry, Environment, Key, describe_tactic, encode_tactic, tactic_text
from disttune.comm.gpus import claim_gpu
from disttune.serving.environment import device_of, environment_of
from disttune.spec import FALLBACK, TunableRunner, TuningConfig
from disttune.spec.identity import stable_text
from disttune.spec.memory import tensors_held_by
from disttune.spec.runner_identity import identities_of
from disttune.spec.signature import KeyedArguments, extras_of, inputs_text
from disttune.spec.space import Bucket, BucketSpace, shapes_of
from disttune.spec.traits import traits_of
from disttune.spec.values import NO_KEY

LookupKey = tuple[Key, Environment, int | None]  # the last is the size of a collective op's group


@dataclass(frozen=True)
class Candidate:
    """A runner and a tactic, in a form that means the same on every rank."""

    runner: str  # one of `Call.names`
    text: str
    tactic: Any = field(compare=False)  # encoded

    def __hash__(self) -> int:
        return hash(self.text)  # a race hashes each candidate dozens of times, and a str keeps its hash

    @classmethod
    def of(cls, runner: str, tactic: Any) -> "Candidate":
        encoded = encode_tactic(tactic)
        return cls(runner, tactic_text(encoded), encoded)

    @property
    def is_fallback(self) -> bool:
        return type(self.tactic) is int and self.tactic == FALLBACK

    def __str__(self) -> str:
        return f"tactic {describe_tactic(self.tactic)} of {self.runner}"


def check_arguments(op: Any, runners: Any, config: Any) -> None:
    if not isinstance(op, str) or not op:
        raise TypeError(f"custom_op must be the op's name, not {op!r}")
    if not isinstance(runners, list | tuple):
        raise TypeError(f"runners must be a list of TunableRunner, not {type(runners).__name__}")
    if not runners:
        raise ValueError(f"{op!r} has no runners")
    if not isinstance(config, TuningConfig):
        raise TypeError(f"tuning_config must be a TuningConfig, not {type(config).__name__}")


class Call:
    def __init__(
        self,
        op: str,
        runners: Sequence[TunableRunner],
        config: TuningConfig,
        inputs: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        check_arguments(op, runners, config)
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"inputs must be a list, not {type(inputs).__name__}")
        self.op, self.runners, self.config, self.inputs, self.kwargs = op, runners, config, inputs, kwargs
        self.identities = identities_of(runners)
        self.traits = traits_of(runners[0])
        self.shapes = shapes_of(inputs)
        self.device = device_of((*inputs, *kwargs.values()))
        self.environment = environment_of(self.device)
        claim_gpu(self.device)
        self.runner_versions = versions_of(runners, self.identities)
        if self.traits.is_foreign:  # it has a key of its own, and passes its tensors only to have them protected
            kwargs = {name: value for name, value in kwargs.items() if next(tensors_held_by(value), None) is None}
        self.keyed = KeyedArguments(config, inputs, kwargs)
        self._options = ", ".join([*self.keyed.options, *sorted(extras_of(runners, inputs))])
        self.has_key = not any(NO_KEY in text for text in (*self.identities, *self.keyed.inputs, self._options) if text)

    def space(self, round_up_to: tuple[int, ...] = ()) -> BucketSpace:
        return BucketSpace(self.config, self.shapes, round_up_to)

    def key(self, space: BucketSpace, bucket: Bucket) -> Key:
        shapes = space.key_shapes(bucket)
        inputs = inputs_text(self.config, self.inputs, shapes, takes_gaps=self.traits.is_ready_made, keyed=self.keyed)
        return Key(self.op, tuple(sorted(self.identities)), shapes, inputs, self._options)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """What other ranks know the runners by. An identity may hold the rank, so the class is used where it can be."""
        classes = [type(runner).__qualname__ for runner in self.runners]
        return tuple(c if classes.count(c) == 1 else own for c, own in zip(classes, self.identities, strict=True))

    def identity_of(self, candidate: Candidate) -> str:
        return self.identities[self.names.index(candidate.runner)]

    def label(self, candidate: Candidate, default: Any = FALLBACK) -> str:
        """As the op's author knows it. `default` is their name for the fallback, encoded."""
        text = describe_tactic(default if candidate.is_fallback else candidate.tactic)
        return text if len(self.runners) == 1 else f"{text} of {candidate.runner}"

    def picked_in(self, entry: Entry) -> Candidate:
        name = dict(zip(self.identities, self.names, strict=True)).get(entry.runner, entry.runner)
        return Candidate(name, tactic_text(entry.tactic), entry.tactic)


def versions_of(runners: Sequence[TunableRunner], identities: Sequence[str]) -> tuple[str, ...]:
    by_identity = dict(zip(identities, runners, strict=True))
    versions = (by_identity[identity].version for identity in sorted(identities))
    return tuple("" if v is None else stable_text(v() if callable(v) else v) for v in versions)
