"""A tunable function's parameters, less `tactic`. A call becomes a list with one value for each."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

_P = inspect.Parameter
_POSITIONAL = (_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD, _P.VAR_POSITIONAL)


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._title = title = function.__name__
        declared = list(inspect.signature(function).parameters.values())
        names = [parameter.name for parameter in declared]
        if "tactic" not in names or declared[names.index("tactic")].kind not in (
            _P.KEYWORD_ONLY,
            _P.POSITIONAL_OR_KEYWORD,
        ):
            raise TypeError(f"a tunable function takes the tactic by keyword: def {title}(..., *, tactic)")
        if names[0] in ("self", "cls"):
            raise TypeError(f"{title} is a method: make it a function or static method, and pass it the tensors")
        own = []
        for position, parameter in enumerate(declared):
            follows = position > names.index("tactic")
            if parameter.kind is _P.VAR_KEYWORD or (follows and parameter.kind is _P.VAR_POSITIONAL):
                raise TypeError(f"a tunable function can't take {parameter}{' after tactic' * follows}: name them")
            if parameter.name != "tactic":
                own.append(parameter.replace(kind=_P.KEYWORD_ONLY) if follows else parameter)
        # Without annotations, which need not survive pickling.
        self._signature = inspect.Signature([parameter.replace(annotation=_P.empty) for parameter in own])
        self.names = tuple(parameter.name for parameter in own)
        self.positional = sum(parameter.kind in _POSITIONAL for parameter in own)
        self._keywords = self.names[self.positional :]
        self._has_rest = any(parameter.kind is _P.VAR_POSITIONAL for parameter in own)
        self._defaults = tuple(parameter.default for parameter in own)
        self.are_positional = self.positional == len(self.names) and not self._has_rest
        self._recipes: dict[Any, list[int | slice]] = {}

    def index(self, name: Any, option: str) -> int:
        if name not in self.names:
            raise ValueError(f"{option} names {name!r}, but the arguments of {self._title} are {', '.join(self.names)}")
        return self.names.index(name)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """`Signature.bind` costs more than a lookup, so it runs once for each way of calling."""
        if self.are_positional and not kwargs and len(args) == self.positional:
            return list(args)
        form = len(args), *kwargs
        recipe = self._recipes.get(form)
        if recipe is None:
            recipe = self._recipes[form] = self._recipe(len(args), list(kwargs))
        pool = *args, *kwargs.values(), *self._defaults
        return [pool[source] for source in recipe]

    def bind_unchecked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """`bind` in code that Dynamo can read, and without its errors."""
        named = self.positional - 1 if self._has_rest else self.positional  # a symbolic int can't subtract a bool
        values = [
            args[index] if index < min(named, len(args)) else kwargs.get(name, self._defaults[index])
            for index, name in enumerate(self.names)
        ]
        if self._has_rest:
            values[named] = args[named:]
        return values

    def apply(self, function: Callable[..., Any], values: Sequence[Any], /, **more: Any) -> Any:
        if self._keywords:
            more.update(zip(self._keywords, values[self.positional :], strict=True))
            values = values[: self.positional]
        return function(*values[:-1], *values[-1], **more) if self._has_rest else function(*values, **more)

    def caller_of(self, function: Callable[..., Any], option: str) -> Callable[[Sequence[Any]], Any]:
        """Calls `function` with those arguments that it names, or else in the way that the op is called."""
        theirs = inspect.signature(function)
        kinds = {parameter.kind for parameter in theirs.parameters.values()}
        named = [name for name, parameter in theirs.parameters.items() if parameter.kind is not _P.VAR_KEYWORD]
        required = {name for name in named if theirs.parameters[name].default is _P.empty}
        if required <= set(self.names) and not kinds & {_P.POSITIONAL_ONLY, _P.VAR_POSITIONAL}:
            wanted = [(name, i) for i, name in enumerate(self.names) if name in named or _P.VAR_KEYWORD in kinds]
            return lambda values: function(**{name: values[index] for name, index in wanted})
        try:
            theirs.bind(*range(self.positional - self._has_rest), **dict.fromkeys(self._keywords))
        except TypeError as error:
            raise TypeError(f"{option} must take the arguments of {self._title}{self._signature}: {error}") from None
        return lambda values: self.apply(function, values)

    def _recipe(self, count: int, keywords: list[str]) -> list[int | slice]:
        """Where each value is among the positional arguments, the keyword ones and the defaults."""
        try:
            given = self._signature.bind(
                *range(count), **{name: count + i for i, name in enumerate(keywords)}
            ).arguments
        except TypeError as error:
            raise TypeError(f"{self._title}(): {error}") from None
        recipe = [given.get(name, count + len(keywords) + index) for index, name in enumerate(self.names)]
        if self._has_rest:
            recipe[self.positional - 1] = slice(self.positional - 1, count)
        return recipe
