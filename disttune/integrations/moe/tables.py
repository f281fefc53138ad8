"""Writing the files that an engine loads, and losing nothing of those that are there."""

import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from disttune.cache.atomic import status_of_file, write_atomically
from disttune.integrations.moe.engines import Engine, Table
from disttune.integrations.moe.layer import MoeError
from disttune.integrations.moe.tuning import Row, nearest


def write_tables(engine: Engine, rows: Sequence[Row], folder: Path) -> dict[Path, Path | None]:
    """Returns the layer's files, each with the copy of what it replaced, once the engine's loader has read them."""
    path = folder / engine.path_of_table()
    down_path = path.with_stem(f"{path.stem}_down")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        shipped = {folder / place: source.read_bytes() for place, source in engine.hidden_tables().items()}
        _add_missing(shipped, folder)
        table, down = _merged(engine, rows, folder)
        files = {path: _replace(path, table, shipped.get(path))}
        # Unless it has its own, the down projection follows the table, or an older file of its own if there is one.
        if down != table or down_path.exists() or _read_back(engine, folder)[1]:
            files[down_path] = _replace(down_path, down, shipped.get(down_path))
    except OSError as error:
        raise MoeError(f"{error.filename or path}: can't be written: {error.strerror}") from error
    if _read_back(engine, folder) != (table, {} if down == table else down):
        raise MoeError(f"{path} is written, but {engine} doesn't load it. A deterministic mode ignores all tables")
    return files


def _add_missing(shipped: Mapping[Path, bytes], folder: Path) -> None:
    """Not for a layer that has a table in the folder: one for another Triton, or a `_down`, could overrule it."""
    covered = {path.stem.removesuffix("_down") for path in folder.glob("configs/*/*.json")}
    for path, data in shipped.items():
        if path.stem.removesuffix("_down") not in covered:
            _write(path, data)


def _merged(engine: Engine, rows: Sequence[Row], folder: Path) -> tuple[Table, Table]:
    """A token count that wasn't tuned keeps what the engine would serve it with from this folder."""
    configs = {row.tokens: (row.config, row.down_config) for row in rows}
    with contextlib.suppress(MoeError):  # a table that the engine can't read has no rows to keep
        earlier, earlier_down = _read_back(engine, folder)
        untuned = {*configs, *earlier, *earlier_down} - {row.tokens for row in rows if row.is_tuned}
        for count in untuned if earlier else ():
            up, down = (table[nearest(table, count)] for table in (earlier, earlier_down or earlier))
            configs[count] = up, down
    counts = sorted(configs)
    return {count: configs[count][0] for count in counts}, {count: configs[count][1] for count in counts}


def _read_back(engine: Engine, folder: Path) -> tuple[Table, Table]:
    with engine.as_known():
        engine.load_from(folder)
        return engine.loaded_tables()


def _replace(path: Path, table: Table, shipped: bytes | None) -> Path | None:
    """Returns the copy of the earlier table, which may have taken hours to make."""
    data, copy = f"{json.dumps(table, indent=4)}\n".encode(), None
    if status_of_file(path) and (earlier := path.read_bytes()) not in (data, shipped):
        copies = (Path(f"{path}.old{number}") for number in itertools.count(1))
        _write(copy := next(copy for copy in copies if not copy.exists()), earlier)
    _write(path, data)
    return copy


def _write(path: Path, data: bytes) -> None:
    """Whole or not at all, since a server may start at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, path, data, status_of_file(path))
