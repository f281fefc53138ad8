import dataclasses
import enum
import functools
import json
import math
import sys
import types
from collections import OrderedDict, namedtuple
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disttune.cache import (
    Evidence,
    decode_tactic,
    describe_tactic,
    encode_tactic,
    read_cache,
    save_entries,
    tactic_text,
)
from disttune.cache.limits import MAX_TACTIC_NESTING
from disttune.cache.tactics import is_encoded_tactic
from tests.cache.samples import Config, Feature, Layout, Tile, make_entry

quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)

scalars = st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.floats(allow_nan=False)
leaves = scalars | st.sampled_from(Layout) | st.integers(0, 31).map(Feature)
keys = leaves | st.tuples(leaves, leaves) | st.builds(Config, leaves)
tactics = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(st.sampled_from(["tuple", "dict", "float", "fields"]), inner)
        | st.builds(Tile, inner, inner)
        | st.builds(Config, inner, inner)
    ),
    max_leaves=8,
)


def through_json(tactic, **options):
    return json.loads(json.dumps(encode_tactic(tactic), allow_nan=False, **options))


def text_of(tactic):
    return tactic_text(encode_tactic(tactic))


@quick
@given(tactics)
def test_round_trip(tactic):
    encoded = through_json(tactic)
    assert is_encoded_tactic(encoded)
    decoded = decode_tactic(encoded)
    assert decoded == tactic
    assert repr(decoded) == repr(tactic)  # the types, at every level
    assert tactic_text(through_json(tactic, sort_keys=True)) == text_of(tactic)


words = st.sampled_from(
    [
        *["tuple", "dict", "float", "int", "enum", "member", "flag", "members", "unnamed_bits"],
        *["dataclass", "namedtuple", "fields", "extras"],
        *["1.5", "m", "n", "tile", "warps", "ROW", "TMA"],
        *[f"tests.cache.samples:{name}" for name in ("Config", "Feature", "Layout", "Tile")],
    ]
)
json_data = st.recursive(
    st.none() | st.integers() | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=3),
)


@quick
@given(tactics, json_data, st.randoms(use_true_random=False))
def test_whatever_passes_validation_is_safe_to_use(tactic, junk, rng):
    encoded = node = [encode_tactic(tactic)]
    while True:
        place = rng.choice(list(node) if type(node) is dict else range(len(node)))
        if type(node[place]) not in (dict, list) or not node[place] or rng.random() < 0.2:
            break
        node = node[place]
    node[place] = junk
    if is_encoded_tactic(encoded):
        assert describe_tactic(encoded).startswith("[")
        assert tactic_text(encoded).startswith("[")
        try:
            assert type(decode_tactic(encoded)) is list
        except LookupError as error:
            assert "tactic" in str(error)


def test_plain_values_stand_for_themselves():
    assert encode_tactic([1, "a", None, True, [-1]]) == [1, "a", None, True, [-1]]


def test_unusual_numbers():
    assert math.isnan(decode_tactic(through_json(math.nan)))
    assert decode_tactic(through_json(-(10**5000))) == -(10**5000)


def test_numpy_scalars_become_python_ones():
    values = (np.int32(3), np.float32(0.5), np.float64(2), np.longdouble(1), np.bool_(True), np.str_("a"))
    assert repr(decode_tactic(through_json(values))) == "(3, 0.5, 2.0, 1.0, True, 'a')"


def test_text_tells_types_apart():
    values = [1, 1.0, True, "1", [1], (1,), {1: 1}, {"1": 1}, Feature.TMA, Tile(1, 1), (1, 1), {"tuple": [1]}]
    assert len(set(map(text_of, values))) == len(values)


def test_equal_tactics_have_one_text():
    assert text_of({"a": 1, "b": {2: 0.0, (1,): 3}}) == text_of({"b": {(1,): 3, 2: -0.0}, "a": 1})
    assert text_of({"b": (1.0,), "a": None}) == '{"dict":{"a":null,"b":{"tuple":[{"float":"1.0"}]}}}'


@dataclass
class Mutable:
    block: int


@pytest.mark.parametrize("value", [{1}, b"", 1j, Mutable(1), OrderedDict(), np.zeros(2), np.complex64(1), Config, len])
def test_other_types_are_refused_by_name(value):
    with pytest.raises(TypeError, match=type(value).__name__):
        encode_tactic([{"nested": value}])


def test_the_deepest_tactic_fits_in_a_file_and_a_deeper_one_is_refused(path):
    tactic = 0.5
    for _ in range(MAX_TACTIC_NESTING):
        tactic = {1: tactic}
    save_entries(
        path, [make_entry(tactic=tactic, evidence=Evidence({"finalists": [{"tactic": encode_tactic(tactic)}]}))]
    )
    assert decode_tactic(read_cache(path)[0].tactic) == tactic
    with pytest.raises(TypeError, match="deeper"):
        encode_tactic([tactic])


@pytest.mark.parametrize(
    ("tactic", "text"),
    [
        ([None, "a", (1,), (), 1.0, {1: {"k": True}}], "[None, 'a', (1,), (), 1.0, {1: {'k': True}}]"),
        (Config(Tile(1, 2), Layout.ROW), "Config(tile=Tile(m=1, n=2), warps=Layout.ROW)"),
        ([Feature(5), Feature(0)], "[Feature.TMA|SWIZZLE, Feature(0)]"),
    ],
)
def test_description(tactic, text):
    assert describe_tactic(encode_tactic(tactic)) == text


def test_decoding_runs_no_constructor_and_restores_what_it_derived():
    calls = []

    @dataclass(frozen=True)
    class Blocks:
        side: int
        note: str = field(default="", compare=False)

        def __post_init__(self):
            calls.append("__post_init__")
            object.__setattr__(self, "area", self.side**2)

        @functools.cached_property
        def handle(self):
            return object()

    class Pair(namedtuple("Pair", "a b")):
        def __new__(cls, a):
            calls.append("__new__")
            return super().__new__(cls, a, a)

    class Bits(enum.Flag):
        A = 1
        B = 2

        @classmethod
        def _missing_(cls, value):
            calls.append("_missing_")

    blocks, pair = Blocks(3, "fast"), Pair(1)
    assert blocks.handle
    assert text_of(blocks) == text_of(Blocks(3, "slow"))
    both = {"flag": encode_tactic(Bits.A)["enum"], "members": ["A", "B"], "unnamed_bits": 0}
    calls.clear()
    decoded = decode_tactic([*through_json([blocks, pair]), both])
    assert decoded[:2] == [blocks, pair]
    assert (decoded[0].area, decoded[0].note, decoded[2].value) == (9, "fast", 3)
    assert calls == []


@pytest.fixture
def define(monkeypatch, request):
    """Defines a frozen dataclass, with a name that no other test uses, in a module; gives it and its stored form."""
    name = request.node.name.replace("[", "_").replace("]", "").replace("-", "_")

    def define(module, *fields):
        cls = dataclasses.make_dataclass(name, fields, frozen=True)
        cls.__module__ = module
        if module not in sys.modules:
            monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
        monkeypatch.setattr(sys.modules[module], name, cls, raising=False)
        return cls

    define.stored = lambda module: {"dataclass": f"{module}:{name}", "fields": {"block": 4}}
    return define


def test_local_and_nested_classes_are_found_without_having_been_encoded():
    class Outer:
        @dataclass(frozen=True, slots=True)
        class Inner:
            block: int

        class Mode(enum.Enum):
            FAST = 1

    prefix = f"{__name__}:{Outer.__qualname__}"
    assert decode_tactic({"dataclass": f"{prefix}.Inner", "fields": {"block": 4}}) == Outer.Inner(4)
    assert decode_tactic({"enum": f"{prefix}.Mode", "member": "FAST"}) is Outer.Mode.FAST


@pytest.mark.parametrize(("then", "now"), [("__main__", "my_model"), ("my_model", "__main__")])
def test_a_script_may_become_a_module_or_the_reverse(define, then, now):
    cls = define(now, "block")
    assert decode_tactic(define.stored(then)) == cls(4)


def test_namesakes_are_ambiguous_until_one_is_encoded(define):
    first, _ = define("model_a", "block"), define("model_b", "block")
    with pytest.raises(LookupError, match=r"ambiguous.*model_a, model_b"):
        decode_tactic(define.stored("__main__"))
    with pytest.raises(LookupError, match="not defined"):
        decode_tactic(define.stored("model_c"))
    encode_tactic(first(1))
    assert decode_tactic(define.stored("__main__")) == first(4)


def test_the_class_encoded_last_is_preferred(define):
    for cls in define("my_model", "block"), define("my_model", "block"):
        assert type(decode_tactic(encode_tactic(cls(4)))) is cls


@pytest.mark.parametrize(
    "encoded",
    [
        {"dataclass": "tests.cache.samples:Config", "fields": {"tile": 1}},
        {"dataclass": "tests.cache.samples:Config", "fields": {"tile": 1, "warps": 1, "stages": 1}},
        {"dataclass": "tests.cache.samples:Config", "fields": {"tile": 1, "warps": 1}, "extras": {"__class__": 1}},
        {"namedtuple": "tests.cache.samples:Tile", "fields": {"m": 1, "k": 1}},
        {"enum": "tests.cache.samples:Layout", "member": "DIAGONAL"},
        {"enum": "tests.cache.samples:Config", "member": "ROW"},
        {"dataclass": f"{__name__}:Mutable", "fields": {"block": 1}},
        {"dataclass": "builtins:dict", "fields": {}},
    ],
)
def test_a_changed_class_is_a_lookup_error(encoded):
    with pytest.raises(LookupError, match="has changed"):
        decode_tactic(encoded)


def test_decoding_neither_imports_nor_asks_a_module(tmp_path, monkeypatch):
    (tmp_path / "unimported.py").write_text("import enum\nMode = enum.Enum('Mode', 'A')\n")
    monkeypatch.syspath_prepend(tmp_path)
    asked = []
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    for module in "unimported", "lazy":
        with pytest.raises(LookupError, match="not defined"):
            decode_tactic({"enum": f"{module}:Mode", "member": "A"})
    assert "unimported" not in sys.modules
    assert asked == []
