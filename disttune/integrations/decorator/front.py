"""The decorator."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from disttune.integrations.decorator.dynamo_call import call_under_dynamo
from disttune.integrations.decorator.function_op import FunctionOp
from disttune.integrations.decorator.grad_search import GradSearch
from disttune.integrations.decorator.options import config_from
from disttune.integrations.decorator.parameters import Parameters
from disttune.integrations.decorator.runner import Tactics
from disttune.integrations.decorator.source import name_of, version_of
from disttune.search import Space

Result = TypeVar("Result", covariant=True)


class Tunable(Protocol[Result]):
    name: str
    """The op's name in the cache and in the tuner's statistics."""
    tactics: Any
    """The list of its tactics, with the default first, or the `Space` or the function that it was given."""

    def __call__(self, *args: Any, **kwargs: Any) -> Result: ...

    def register_fake(self, fake: Callable[..., Any], /) -> Callable[..., Any]: ...

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None: ...


def tunable(
    tactics: Iterable[Any] | Space | Callable[..., Iterable[Any] | Space],
    *,
    dynamic: Mapping[str, int] | None = None,
    name: str | None = None,
    **config: Any,
) -> Callable[[Callable[..., Result]], Tunable[Result]]:
    """Make a function with a `tactic` parameter run the fastest of `tactics`. It tunes inside `autotune()`.

    Args:
        tactics: A list, a `Space`, or a function of the arguments that returns either. The list's first, or the
            space's `default`, is the default: it runs on a miss, and the others must return what it does.
        dynamic: Maps argument names to a dimension that they share, whose size varies. The size rounds up to a power
            of two, and every smaller power is tuned too.
        name: The op's name in the cache. By default it is made of the package, the file and the function, and
            the values that the function closes over are in the key.
        **config: Any `TuningConfig` field, with argument names for indexes, as in `mutates=("out",)`.

    Returns:
        A decorator. The function that it returns has its `name` and `tactics`, and `register_fake` and
        `register_autograd` as a `torch.library.custom_op` has. A call that needs gradients runs the default unless a
        formula is registered.

    >>> @disttune.tunable(tactics=["plain", "transposed"], dynamic={"x": 0})
    ... def project(x, w, *, tactic):
    ...     return (w @ x.T).T.contiguous() if tactic == "transposed" else x @ w.T
    >>> x, w = torch.ones(4, 8), torch.ones(2, 8)
    >>> with disttune.autotune():
    ...     y = project(x, w)  # tunes 1, 2 and 4 rows
    >>> project(x[:1], w)  # runs the pick for 1 row
    tensor([[8., 8.]])
    >>> project(x[:1], w, tactic="transposed")  # forces a tactic
    tensor([[8., 8.]])
    """
    if inspect.isfunction(tactics) and "tactic" in inspect.signature(tactics).parameters:
        raise TypeError("tunable needs the tactics: write @tunable(tactics=[...])")
    if name is not None and not (isinstance(name, str) and name):
        raise TypeError(f"name must be a string that isn't empty, not {name!r}")

    def decorate(function: Callable[..., Result]) -> Tunable[Result]:
        source = inspect.unwrap(function)
        if not isinstance(source, types.FunctionType) or isinstance(function, staticmethod | classmethod):
            raise TypeError(f"tunable decorates a Python function, not {function!r}")
        parameters = Parameters(function)
        runner = Tactics(function, parameters, tactics, version_of(source), is_named=name is not None)
        tuning_config = config_from(parameters, dynamic, config)
        op = FunctionOp(name or name_of(source), parameters, runner, tuning_config, GradSearch(function, source))
        wrapped = _wrap(function, op)
        wrapped.tactics = list(runner.fixed) if isinstance(runner.fixed, list) else tactics
        return wrapped

    return decorate


def _wrap(function: Callable[..., Result], op: FunctionOp) -> Tunable[Result]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call_under_dynamo(op, function, args, kwargs)
        return op.call(args, kwargs)

    # Dynamo limits its compilations for each code object, which all tunable functions would otherwise share.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    # Not the function's attributes: those of a compiled one would lead Dynamo past the lookup.
    functools.update_wrapper(call, function, updated=())
    vars(call).update(name=op.name, register_fake=op.register_fake, register_autograd=op.register_autograd)
    return cast(Tunable[Result], call)
