"""The variables that a function can read besides its arguments: closures, globals, and those of its helpers."""

import builtins
import dis
import functools
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

Read = Callable[[], Any]  # gives a variable's current value

UNKNOWN = object()  # the value of the variables that a thorough search can't list

_CODE = (types.FunctionType, type, types.ModuleType)
_LIBRARIES = frozenset({*sys.stdlib_module_names, "disttune", "torch", "triton"})  # however they are installed
_WEIGHTLESS = _LIBRARIES | {"_pytest", "einops", "mpi4py", "numpy", "scipy"}  # known to keep no trainable tensors
_MAX_VARIABLES = 2000  # each is read at every call
_READS_BY_NAME = frozenset({"getattr", "vars", "__dict__"})
_READS_ANYTHING = frozenset({"eval", "exec", "__import__", "import_module"})
_COMMUNICATES = re.compile(
    r".*(all_?(reduce|gather|to_?all)|reduce_scatter|send|recv|bcast|barrier).*|i?(broadcast|reduce|gather|scatter)v?"
    r"|(broadcast|gather|scatter)_object.*",
    re.IGNORECASE,
)


class Variables:
    """Those of a function or a class, and of all the code that it names."""

    def __init__(self, root: Any, package: str, *, thorough: bool = False) -> None:
        """`package` is the user's own, which is no library even if it is installed as one.

        A `thorough` search goes into installed libraries too, and allows for names that are computed.
        """
        self._root, self._package, self._thorough = root, package, thorough
        self.names: set[str] = set()  # of the attributes that the code reads
        self.modules: set[str] = set()  # that it uses, or takes a function from
        self._found = self._find()

    def values(self) -> list[Any]:
        """The data that they hold now."""
        code, data = self._found
        for read, expected in code:
            if read() is not expected:
                code, data = self._found = self._find()
                break
        return [read() for read in data] if data else []

    def _find(self) -> tuple[list[tuple[Read, Any]], list[Read]]:
        code: list[tuple[Read, Any]] = []
        data: list[Read] = []
        seen, owners = {id(self._root)}, [self._root]
        while owners:
            self._note(owner := owners.pop())
            if self._thorough and len(code) + len(data) > _MAX_VARIABLES:
                return [], [lambda: UNKNOWN]
            for read in variables_of(owner, self._package, thorough=self._thorough):
                if not issubclass(type(value := read()), _CODE):  # `isinstance` would ask a proxy's target
                    data.append(read)
                    continue
                code.append((read, value))
                if id(value) not in seen:
                    seen.add(id(value))
                    owners.append(value)
        return code, data

    def _note(self, owner: Any) -> None:
        if isinstance(owner, types.ModuleType):
            self.modules.add(owner.__name__)
        elif isinstance(owner, types.FunctionType):
            self.modules.add(module := str(owner.__globals__.get("__name__")))
            if not is_left_out(module, self._package, self._thorough):
                self.names |= _names_in(owner.__code__).attributes
            elif module.startswith("torch.distributed"):
                self.names.add(owner.__name__)


def names_communication(variables: Variables) -> bool:
    """Whether the code uses torch.distributed or mpi4py, and names a call that reaches other ranks."""
    has_library = any(module.startswith(("torch.distributed", "mpi4py")) for module in variables.modules)
    return (has_library or "distributed" in variables.names) and any(map(_COMMUNICATES.fullmatch, variables.names))


def variables_of(owner: Any, package: str, *, thorough: bool = False) -> Iterator[Read]:
    """Those that a function or a class has itself. A module's count for the functions that name them."""
    if isinstance(owner, types.FunctionType):
        yield from _of_function(owner, package, thorough)
    elif isinstance(owner, type):
        for cls in owner.__mro__:
            if not is_left_out(cls.__module__, package, thorough):
                for name, value in list(vars(cls).items()):
                    if not name.startswith("__") or isinstance(value, types.FunctionType):
                        yield _of_member(cls, name, value)
    elif not isinstance(owner, types.ModuleType):  # a decorator may have made the function an object
        yield lambda: owner


def globals_in(namespace: Mapping[str, Any]) -> list[Any]:
    """Without `__builtins__`, `__spec__` and the like."""
    return [value for name, value in list(namespace.items()) if not name.startswith("__")]


def _of_member(cls: type, name: str, value: Any) -> Read:
    if isinstance(value, staticmethod | classmethod | property):
        return functools.partial(getattr, value, "fget" if isinstance(value, property) else "__func__")
    return functools.partial(vars(cls).get, name)


def _of_function(function: types.FunctionType, package: str, thorough: bool) -> Iterator[Read]:
    namespace = function.__globals__
    reads: list[Read] = [functools.partial(_content_of, cell) for cell in function.__closure__ or ()]
    if is_left_out(namespace.get("__name__"), package, thorough):
        yield from [functools.partial(getattr, function, "__wrapped__")] if "__wrapped__" in vars(function) else reads
        return
    names = _names_in(function.__code__)
    # Libraries compute names to find their plug-ins and back ends, and a call into one would never keep its pick.
    if thorough and not is_library(namespace.get("__name__"), package):
        yield from _by_computed_names(function, names)
    reads += [functools.partial(namespace.get, n) for n in names.globals if n in namespace or n not in vars(builtins)]
    for name in names.imports:  # which may be relative
        reads += [functools.partial(sys.modules.get, n) for n in (name, f"{namespace.get('__package__')}.{name}")]
    reads += [
        functools.partial(getattr, function, n) for n in ("__defaults__", "__kwdefaults__") if getattr(function, n)
    ]
    modules = set()
    for read in reads:  # it grows by the attributes of each module
        module = read()
        is_new = issubclass(type(module), types.ModuleType) and module not in modules
        if is_new and not is_left_out(module.__name__, package, thorough):
            modules.add(module)
            reads += [functools.partial(vars(module).get, name) for name in names.attributes]
            if thorough and _READS_BY_NAME & (names.globals | names.attributes):
                yield functools.partial(globals_in, vars(module))
        yield read


def _by_computed_names(function: types.FunctionType, names: "_Names") -> Iterator[Read]:
    namespace, used = function.__globals__, names.globals | names.attributes
    if _READS_ANYTHING & (names.globals | (used & {"import_module"})) or ("sys" in used and "modules" in used):
        yield lambda: UNKNOWN
    if "globals" in names.globals:
        yield functools.partial(globals_in, namespace)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name in names.passed_on:
        value: Any = _content_of(cells[name]) if name in cells else namespace.get(name)
        if issubclass(type(value), types.ModuleType) and package_of(value.__name__) not in _WEIGHTLESS:
            yield functools.partial(globals_in, vars(value))


def _content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


class _Names(NamedTuple):
    globals: set[str]
    imports: set[str]
    attributes: set[str]
    passed_on: set[str]  # globals and closures that are used whole, so that other code may read any attribute


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _Names:
    names = _Names(set(), set(), set(), set())
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    for instruction, following in itertools.pairwise(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            names.passed_on.add(instruction.argval)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.globals.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            names.imports.update((instruction.argval, instruction.argval.partition(".")[0]))
        elif instruction.opcode in dis.hasname:
            names.attributes.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for own, inner in zip(names, _names_in(constant), strict=True):
                own |= inner
        elif isinstance(constant, str) and constant.isidentifier() and {"hasattr", *_READS_BY_NAME} & {*code.co_names}:
            names.attributes.add(constant)
    return names


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def is_left_out(module: Any, package: str, thorough: bool) -> bool:
    if thorough:
        return (top := package_of(module)) != package and top in _WEIGHTLESS
    return is_library(module, package)


@functools.lru_cache(maxsize=4096)
def is_library(module: Any, package: str) -> bool:
    if (top := package_of(module)) == package:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return top in _LIBRARIES or "site-packages" in file or "dist-packages" in file
