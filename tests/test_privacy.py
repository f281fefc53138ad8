"""Nothing outside a package uses its private members. `import-linter` holds the imports, and this the attributes."""

import ast
from collections import defaultdict
from pathlib import Path

import disttune

ROOT = Path(disttune.__file__).parent
# Members of named tuples and of torch, some of which have namesakes in disttune.
OTHERS = {"_replace", "_asdict", "_fields", "_make", "_op", "_parameters", "_version"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in OTHERS


def trespasses(sources):
    defined, used = defaultdict(set), []
    for path, source in sources.items():
        package = Path(path).parts[0]
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(package)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[node.id].add(package)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                if isinstance(node.ctx, ast.Store):
                    defined[node.attr].add(package)
            elif isinstance(node, ast.Attribute) and not ast.unparse(node).startswith(("torch.", "os.", "sys.")):
                used.append((path, package, node.attr))
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("disttune."):
                used += [(path, package, alias.name) for alias in node.names]
    # A name that no package defines is another library's.
    return {
        (path, name)
        for path, package, name in used
        if is_private(name) and defined[name] and package not in defined[name]
    }


def test_no_package_uses_the_private_members_of_another():
    found = trespasses({str(path.relative_to(ROOT)): path.read_text() for path in ROOT.rglob("*.py")})
    assert found == set()


def test_such_a_use_is_noticed():
    owner = "class Tuner:\n    def __init__(self):\n        self._state = 1"
    sources = {"tuner/a.py": owner, "tuner/b.py": "tuner._state", "ops/c.py": "tuner._state"}
    assert trespasses(sources) == {("ops/c.py", "_state")}
