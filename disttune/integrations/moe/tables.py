"""Writing the files that an engine loads."""

import json
from collections.abc import Sequence
from pathlib import Path

from disttune.cache.atomic import status_of_file, write_atomically
from disttune.integrations.moe.engines import Engine, Table
from disttune.integrations.moe.layer import MoeError
from disttune.integrations.moe.tuning import Row


def write_tables(engine: Engine, rows: Sequence[Row], folder: Path) -> list[Path]:
    """Returns the layer's files, once the engine's own loader has read the rows back from them."""
    table, down = {row.tokens: row.config for row in rows}, {row.tokens: row.down_config for row in rows}
    path = folder / engine.path_of_table()
    files = {path: table}
    try:
        for place, shipped in engine.hidden_tables().items():
            if not (folder / place).exists():
                _write(folder / place, shipped.read_bytes())
        _write(path, _text_of(table))
        # Unless it has its own, the down projection follows the table, or an older file of its own if there is one.
        if _read_back(engine, folder)[1] or down != table:
            files[path := path.with_stem(f"{path.stem}_down")] = down
            _write(path, _text_of(down))
    except OSError as error:
        raise MoeError(f"{error.filename or path}: can't be written: {error.strerror}") from error
    if _read_back(engine, folder) != (table, {} if down == table else down):
        raise MoeError(f"{path} is written, but {engine} doesn't load it. A deterministic mode ignores all tables")
    return list(files)


def _read_back(engine: Engine, folder: Path) -> tuple[Table, Table]:
    with engine.as_known():
        engine.load_from(folder)
        return engine.loaded_tables()


def _text_of(table: Table) -> bytes:
    return f"{json.dumps(table, indent=4)}\n".encode()


def _write(path: Path, data: bytes) -> None:
    """Whole or not at all, since a server may start at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, path, data, status_of_file(path))
