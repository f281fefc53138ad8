"""What a function that Triton has decorated was made from."""

from typing import Any, NamedTuple

_JIT_OPTIONS = (
    "version",
    "do_not_specialize",
    "do_not_specialize_on_alignment",
    "debug",
    "noinline",
    "launch_metadata",
)
# By the class that they give: the module and the name of a decorator, and the options that it takes.
_DECORATORS = {
    "JITFunction": ("triton", "jit", _JIT_OPTIONS),
    "InterpretedFunction": ("triton", "jit", _JIT_OPTIONS),
    "GluonJITFunction": ("triton.experimental.gluon", "jit", _JIT_OPTIONS),
    "ConstexprFunction": ("triton", "constexpr_function", ()),
}


class Decoration(NamedTuple):
    module: str
    decorator: str
    function: Any
    options: dict[str, Any]


def decoration_of(value: Any) -> Decoration | None:
    kind = type(value)
    if not str(kind.__module__).startswith("triton.") or kind.__name__ not in _DECORATORS:
        return None
    module, decorator, option_names = _DECORATORS[kind.__name__]
    return Decoration(module, decorator, value.fn, {name: getattr(value, name, None) for name in option_names})
