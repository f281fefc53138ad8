"""FlashInfer's runners as disttune's, launched on the inputs and after the preparation that FlashInfer gives them."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from disttune.cache import encode_tactic
from disttune.integrations.flashinfer import internals
from disttune.integrations.flashinfer.internals import Profile, Runner, Shapes
from disttune.serving.environment import device_of
from disttune.spec import FALLBACK, OptimizationProfile, TunableRunner, TuningConfig
from disttune.spec.inputs import build_inputs
from disttune.spec.traits import Traits
from disttune.verify.guard import Arguments, InputGuard
from disttune.verify.scope import apart_from_caller

if TYPE_CHECKING:
    from disttune.integrations.flashinfer.request import Request

Name = tuple[tuple[str, Any], ...]

WORKSPACE_BYTES = 1 << 20  # the least that a flat array of bytes has, to be taken for a workspace


class _Built(NamedTuple):
    profile: Profile
    shell: list[Any]  # empty. A hook may return a subclass of list, with attributes that the runner needs
    is_bucket: bool


class Trials:
    """What the runners of one call share while it is tuned."""

    def __init__(self, request: "Request", kwargs: dict[str, Any]) -> None:
        tuner, config, inputs = request.tuner, request.config, request.inputs
        self.tuner, self.op, self.kwargs, self.after = tuner, request.op, kwargs, request.after
        self.default_runner = request.runners[0]
        self.profiles = internals.profiles(tuner, config, inputs)
        self.lists_by_ranking = False  # a runner's `get_valid_tactics` tunes its parts
        self.unstorable: str | None = None
        self._config, self._inputs = config, inputs
        self._dims = internals.varying_dims(config, inputs) or []
        self._maps = [spec.map_to_tuning_buckets for spec in config.dynamic_tensor_specs]
        self._scratch = self._workspaces()
        self._built: dict[Shapes, _Built] = {}
        # For each spec, the size at which FlashInfer would time each bucket. The op may have no room for a larger one.
        axes = zip(*(self._sizes(profile.get_opt_shapes()) for profile in self.profiles), strict=True)
        self._timed_at = [
            {to_bucket(size): size for size in sorted(axis, key=lambda size: (to_bucket(size) == size, size))}
            for to_bucket, axis in zip(self._maps, axes, strict=True)
        ]
        self._own_sizes = self._sizes(request.shapes)
        for size, timed_at, to_bucket in zip(self._own_sizes, self._timed_at, self._maps, strict=True):
            timed_at.setdefault(to_bucket(size), size)
        self.buckets = [tuple(sizes) if self.after is None else () for sizes in self._timed_at]

    def options(self) -> dict[str, Any]:
        """For disttune's config. No CUDA graph is kept, since a runner may free the workspace that one has captured."""
        return {
            "tensor_initializers": [(index, _empty) for linked in self._dims for index, _ in linked],
            "inputs_pre_hook": self._in_place_of,
            "use_cold_l2_cache": self._config.use_cold_l2_cache,
            "scratch": self._scratch,
            "key_ignore": tuple(self.kwargs),
        }

    def build(self, profile: Profile) -> list[Any]:
        """It may write to the caller's tensors, as the op's hook may."""
        made = internals.synthesized(self.tuner, profile, self._inputs)
        inputs = [_laid_out_as(given, value) for given, value in zip(self._inputs, made, strict=True)]
        if (hook := self._config.inputs_pre_hook) is None:
            return inputs
        return hooked if isinstance(hooked := hook(inputs), list) else list(hooked)

    def recall(self, inputs: list[Any]) -> tuple[list[Any], _Built]:
        """`inputs` in the kind of list that they were built in."""
        built = self._built[self.size_of(inputs)]
        return _refilled(built.shell, inputs), built

    def size_of(self, inputs: list[Any]) -> Shapes:
        """Without the workspaces, which a runner may resize."""
        shapes = internals.shapes_of(self.tuner, inputs)
        return tuple(shape for index, shape in enumerate(shapes) if index not in self._scratch)

    @contextlib.contextmanager
    def undone(self, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        """What the block writes to these tensors, workspaces aside, and the random numbers that it draws."""
        tensors = [value if isinstance(value, torch.Tensor) else None for value in inputs]
        guard = InputGuard(TuningConfig(scratch=self._scratch), Arguments(tensors, kwargs))
        try:
            with apart_from_caller(device_of([*tensors, *kwargs.values()])):
                yield
        finally:
            guard.notice_writes(large_too=True)
            guard.release()

    def _in_place_of(self, placeholders: list[Any]) -> list[Any]:
        wanted = self._sizes(internals.shapes_of(self.tuner, placeholders))
        axes = list(zip(wanted, self._timed_at, self._maps, strict=True))
        is_bucket = all(size in timed_at or to_bucket(size) == size for size, timed_at, to_bucket in axes)
        for size, timed_at, _ in axes if is_bucket else ():
            timed_at.setdefault(size, size)  # the user has asked for it, as with a log of misses
        sizes = [
            timed_at.get(size, min(size, max(own, *timed_at.values())))
            for (size, timed_at, _), own in zip(axes, self._own_sizes, strict=True)
        ]
        profile = internals.profile_at(self.tuner, self._config, self._inputs, sizes)
        inputs = self.build(profile)
        self._built[self.size_of(inputs)] = _Built(profile, _refilled(inputs, []), is_bucket)
        return inputs

    def _sizes(self, shapes: Shapes) -> list[int]:
        return [shapes[index][dim] for (index, dim), *_ in self._dims]

    def _workspaces(self) -> list[int]:
        """FlashInfer's ops don't declare them. An array of scales is flat too, but grows with the bucket."""
        shapes = [profile.get_opt_shapes() for profile in self.profiles]
        return [
            index
            for index, value in enumerate(self._inputs)
            if isinstance(value, torch.Tensor)
            and value.dtype in (torch.uint8, torch.int8)
            and value.dim() == 1
            and value.numel() >= WORKSPACE_BYTES
            and all(each[index] == value.shape for each in shapes)
        ]


class Adapter(TunableRunner, Traits):
    """Every runner of a call is one of these."""

    knows_its_list = True  # FlashInfer lists nothing while serving, and a listing may compile or tune

    def __init__(self, runner: Runner, name: Name, trials: Trials | None) -> None:
        self.runner, self._name, self._trials = runner, name, trials
        self.version = internals.version()
        self._listed: dict[Shapes, list[Any]] = {}
        self._in_bucket: list[Any] = []
        self._needs_preparation = trials is not None and internals.needs_preparation(runner)
        self._prepared_for: Shapes | None = None

    def __reduce__(self) -> Any:
        raise TypeError("FlashInfer's runners work only in the process that has made them")

    def unique_id(self) -> dict[str, Any]:
        return dict(self._name)

    def get_valid_tactics(self, inputs: list[Any], profile: OptimizationProfile, **_: Any) -> list[Any]:
        trials = self._trials
        assert trials is not None
        inputs, built = trials.recall(inputs)
        listed = self._in_bucket
        if built.is_bucket or not trials.lists_by_ranking:  # or each check at another size would be a tuning
            tactics = self.runner.get_valid_tactics(inputs, built.profile)
            listed = _storable(trials, internals.allowed(trials.tuner, trials.op, self.runner, tactics))
        if built.is_bucket:
            self._in_bucket = listed
        self._listed[trials.size_of(inputs)] = listed
        if trials.after is not None:
            return [tactic for tactic in listed if tactic not in trials.after] or [FALLBACK]  # which ends the ranking
        return [FALLBACK, *listed] if self.runner is trials.default_runner else listed

    def forward(self, inputs: list[Any], *, tactic: Any = FALLBACK, do_preparation: bool = False, **kwargs: Any) -> Any:
        trials = self._trials
        assert trials is not None
        inputs, built = trials.recall(inputs)
        # A check launches at other sizes too, and a runner's buffers fit the size that it was last prepared for.
        if self._needs_preparation and (size := trials.size_of(inputs)) != self._prepared_for:
            self._prepared_for = None
            # Preparing often runs the default, whose results would pass for those of the launch that follows.
            with contextlib.nullcontext() if do_preparation else trials.undone(inputs, kwargs):
                internals.prepare(self.runner, inputs, self._listed.get(size) or [FALLBACK], built.profile, kwargs)
            self._prepared_for = size
        if do_preparation:
            return None
        with internals.measuring():
            result = self.runner(inputs, tactic=tactic, **kwargs)
        # One runner of an op returns the argument that it has written, and another returns nothing.
        return None if any(result is value for value in inputs) else result

    def validate_tactic(self, inputs: list[Any], tactic: Any) -> bool:
        """For a check's other sizes. The takeover asks at each hit, with the program's own list of inputs."""
        if (trials := self._trials) is None:
            return True
        return internals.accepts(trials.tuner, trials.op, self.runner, trials.recall(inputs)[0], tactic)


def adapter_for(runner: Runner, name: Name, trials: Trials | None) -> Adapter:
    return _adapter_class(type(runner).__name__)(runner, name, trials)


@functools.cache
def _adapter_class(name: str) -> type[Adapter]:
    """Entries, messages and other ranks know a runner by the name of its class."""
    return type(name, (Adapter,), {})


def _storable(trials: Trials, tactics: list[Any]) -> list[Any]:
    """Each is launched in the form that will be served."""
    kept = []
    for tactic in tactics:
        for form in (tactic, internals.as_plain_data(tactic)):
            try:
                encode_tactic(form)
            except TypeError:
                continue
            kept.append(form)
            break
        else:
            trials.unstorable = type(tactic).__name__
    return kept


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _laid_out_as(given: Any, made: Any) -> Any:
    """The entry is stored under the caller's layout, so that is what must be measured."""
    if made is given or given.is_contiguous() or (made.dim(), made.dtype) != (given.dim(), given.dtype):
        return made
    return build_inputs(TuningConfig(tensor_initializers=[(0, lambda *_: made)]), [given], (tuple(made.shape),))[0]


def _refilled(shell: list[Any], items: list[Any]) -> list[Any]:
    result = copy.copy(shell)
    list.__init__(result, items)
    return result
