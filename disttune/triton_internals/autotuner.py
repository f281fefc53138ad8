"""`triton.autotune`, as the takeover patches, reads and launches it."""

import contextlib
import copy
import functools
import inspect
import sys
import textwrap
import threading
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Self

REFUSALS = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
MODULE = "triton.runtime.autotuner"

Autotuner = Any
Config = Any
Method = Callable[..., Any]

_nargs_lock = threading.RLock()


class Patch:
    """Routes `Autotuner.run` through a handler, which gets the original method as its first argument."""

    def __init__(self, module: ModuleType, load_handler: Callable[[], Method]) -> None:
        self._class = module.Autotuner
        self._load_handler = load_handler
        self._wrapper: Any = None
        self._is_on = False

    def apply(self) -> None:
        if self._wrapper is None:
            self._class.run = self._wrapper = self._wrap(self._class.run)
        self._is_on = True

    def undo(self) -> None:
        """A wrapper that another library has wrapped since has to stay, and only passes calls on."""
        self._is_on = False
        if self._class.run is self._wrapper:
            self._class.run, self._wrapper = self._wrapper.__wrapped__, None

    def _wrap(self, original: Method) -> Method:
        handler: Method | None = None

        @functools.wraps(original)
        def wrapper(tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal handler
            if not self._is_on:
                return original(tuner, *args, **kwargs)
            if handler is None:
                handler = self._load_handler()
            return handler(original, tuner, args, kwargs)

        return wrapper


def signature(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
    """Stands for Triton's key, and is cheaper. None if the kernel has nothing to choose from."""
    if len(tuner.configs) < 2:
        return None
    named = dict(zip(tuner.arg_names, args), **kwargs) if args else kwargs  # noqa: B905 (`strict` slows each hit)
    dtypes = [dtype for value in named.values() if (dtype := getattr(value, "dtype", None)) is not None]
    return *map(named.get, tuner.keys), *dtypes


class Pick(NamedTuple):
    config: Config
    options: dict[str, Any]

    @classmethod
    def of(cls, config: Config) -> "Pick":
        return cls(config, config.all_kwargs())

    def launch(self, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        config, options = self
        if config.pre_hook is not None:
            config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **options})
        return tuner.fn.run(*args, **kwargs, **options)

    def serve(self, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tuner.best_config = self.config
        return self.launch(tuner, args, kwargs)

    @property
    def meta_parameters(self) -> dict[str, Any]:
        return dict(self.config.kwargs)


class KernelCall:
    """One launch of an autotuned kernel. `kwargs` has Triton's `grid` and `warmup` too."""

    def __init__(self, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tuner, self.args, self.kwargs = tuner, args, kwargs
        named = dict(zip(tuner.arg_names, args, strict=False), **kwargs)
        self.arguments = {name: value for name, value in named.items() if name in tuner.arg_names}
        self.keyed = {name: self.arguments[name] for name in tuner.keys if name in self.arguments}
        self.dtypes = [str(value.dtype) for value in self.arguments.values() if hasattr(value, "dtype")]
        self.key = (*self.keyed.values(), *self.dtypes)

    def exchanged(self, exchange: Callable[[Any], Any]) -> Self:
        """The same launch, with each argument passed through `exchange`."""
        kwargs = {name: exchange(value) if name in self.arguments else value for name, value in self.kwargs.items()}
        twin = copy.copy(self)
        KernelCall.__init__(twin, self.tuner, tuple(map(exchange, self.args)), kwargs)
        return twin

    @property
    def is_for_triton(self) -> bool:
        """It only compiles, or makes a mistake for which Triton has the message."""
        clashes = any(self.kwargs.keys() & config.kwargs.keys() for config in self.tuner.configs)
        return clashes or bool(self.kwargs.get("warmup"))

    @property
    def is_interpreted(self) -> bool:
        return any(type(layer).__name__ == "InterpretedFunction" for layer in layers_of(self.tuner))

    def pruned(self) -> list[Pick]:
        with self._in_nargs():
            return [Pick.of(config) for config in self.tuner.prune_configs(self.kwargs)]

    def pointers(self) -> dict[str, Any]:
        """The arguments, with `triton.reinterpret` taken off."""
        return {name: v.base if type(v).__name__ == "TensorWrapper" else v for name, v in self.arguments.items()}

    def run_only(self, original: Method, pick: Pick) -> Any:
        """Triton's own first launch of a key that has one configuration left, but with no timing.

        Triton 3.9 just launches it. 3.6 times it, and so resets the arguments afterwards.
        """
        tuner = object.__new__(type(self.tuner))  # `copy.copy` would call a subclass's `__getattr__` on it while empty
        vars(tuner).update(vars(self.tuner))  # shares the cache and the hooks
        tuner.prune_configs = lambda kwargs: [pick.config]
        tuner._bench = lambda *args, **kwargs: [0.0] * 3
        tuner.cache_results = False
        self.tuner.best_config = pick.config
        with self._in_nargs():
            result = original(tuner, *self.args, **self.kwargs)
        for name in vars(tuner).keys() & {"configs_timings", "bench_time"}:
            setattr(self.tuner, name, getattr(tuner, name))
        return result

    def try_out(self, pick: Pick) -> None:
        """A trial launch, between the tuner's hooks."""
        with self._in_nargs():
            self._launch_between_hooks(pick)

    def _launch_between_hooks(self, pick: Pick) -> None:
        """Those for `restore_value` are left out: they would hide what was written, and every argument is restored."""
        tuner, named = self.tuner, self._for_hooks(pick)
        only_restores = bool(tuner.restore_value) and not tuner.user_defined_post_hook
        if pick.config.pre_hook is not None:
            pick.config.pre_hook(named)
        if only_restores and not tuner.user_defined_pre_hook:
            tuner.pre_hook(named, reset_only=True)
        else:
            tuner.pre_hook(named)
        error = None
        try:
            self._launch(pick)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if not only_restores:
                tuner.post_hook(named, exception=error)
            del error

    def _launch(self, pick: Pick) -> None:
        self.tuner.fn.run(*self.args, **self.kwargs, **pick.options)

    def reset(self, pick: Pick) -> None:
        """What Triton does between tuning a key and its first real launch."""
        with self._in_nargs():
            self.tuner.pre_hook(self._for_hooks(pick), reset_only=True)

    def replace_best(self, old: Pick, new: Pick) -> None:
        if self.tuner.best_config is old.config:
            self.tuner.best_config = new.config

    def announce(self, pick: Pick, *, was_tuned: bool) -> None:
        """Report a key's pick as Triton would. A loaded one counts as a hit in Triton's disk cache."""
        tuner, knobs = self.tuner, sys.modules["triton"].knobs.autotuning
        if (listener := getattr(knobs, "listener", None)) is not None:  # Triton 3.6 has none
            listener(
                fn=next(layer for layer in layers_of(tuner) if getattr(layer, "fn", None) is tuner.base_fn),
                key=self.key,
                best_config=pick.config,
                configs_timings=tuner.configs_timings,
                duration=tuner.bench_time if was_tuned else None,
                cache_hit=not was_tuned,
            )
        if knobs.print and was_tuned:  # in Triton's own words, which programs look for
            print(
                f"Triton autotuning for function {tuner.base_fn.__name__},\nwith key as {self.key},\n"
                f"finished after {tuner.bench_time:.2f}s,\nbest config selected: {pick.config};"
            )

    @contextlib.contextmanager
    def _in_nargs(self) -> Iterator[None]:
        """Pruning and a subclass's hooks read the arguments from the tuner, which other threads may be launching."""
        with _nargs_lock:
            earlier = vars(self.tuner).get("nargs")
            self.tuner.nargs = dict(zip(self.tuner.arg_names, self.args, strict=False))
            try:
                yield
            finally:
                self.tuner.nargs = earlier

    def _for_hooks(self, pick: Pick) -> dict[str, Any]:
        return {**self.arguments, **self.kwargs, **pick.options}


def is_tuner(value: Any) -> bool:
    return MODULE in sys.modules and issubclass(type(value), sys.modules[MODULE].Autotuner)


def has_own_bench(tuner: Autotuner) -> bool:
    """Whether a subclass or a patch has replaced the method that times a configuration."""
    return getattr(tuner._bench, "__globals__", {}).get("__name__") != MODULE


def is_unedited(tuner: Autotuner, configs: list[Config], key: Hashable, cached: Config) -> bool:
    return tuner.cache.get(key) is cached and tuner.configs == configs


def fields_of(config: Config) -> dict[str, Any]:
    """Equal to the configuration's `__dict__` until it is edited."""
    return vars(config) | {"kwargs": dict(config.kwargs)}


def own_picks(tuner: Autotuner) -> dict[Hashable, Config]:
    """Triton's picks, by key. Programs and subclasses read them."""
    picks: dict[Hashable, Config] = tuner.cache
    return picks


def report_timings(tuner: Autotuner, times_us: list[tuple[Pick, float]], tuning_s: float) -> None:
    tuner.configs_timings = {pick.config: [time_us / 1000] * 3 for pick, time_us in times_us}
    tuner.bench_time = tuning_s


def is_refusal(error: Exception) -> bool:
    """Whether Triton's tuner would skip a configuration that raises this. The kernel hasn't started."""
    return type(error).__name__ in REFUSALS


def configs_of(tuner: Autotuner) -> list[Config]:
    configs: list[Config] = tuner.configs
    return configs


def source_function(value: Any) -> FunctionType | None:
    """The Python function inside a kernel, or inside a function that kernels can call."""
    if not any(kind.__module__.startswith("triton.") for kind in type(value).__mro__):
        return None
    return next(filter(inspect.isfunction, layers_of(value)), None)


def source_text(value: Any) -> str:
    """As Triton read it, where it has kept that: the file may have been edited since."""
    kept = (layer.src for layer in layers_of(value) if hasattr(layer, "src"))
    return next(kept, None) or textwrap.dedent(inspect.getsource(next(filter(inspect.isfunction, layers_of(value)))))


def plain(value: Any) -> Any:
    """A `constexpr`'s value, or a Triton dtype's name."""
    language = sys.modules["triton.language"]
    value = value.value if isinstance(value, language.constexpr) else value
    return str(value) if isinstance(value, language.dtype) else value


def layers_of(value: Any) -> Iterator[Any]:
    while value is not None:
        yield value
        value = getattr(value, "__dict__", {}).get("fn")
