import os

import pytest

from disttune.cache import limits, read_stored, save_entries
from tests.commands.caches import refusal, saved, succeed, timed


def oversized(path):
    with path.open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)


def with_bad_pin(path):
    succeed("pin", saved(path, timed()), "linear", "slow")
    path.write_text(path.read_text().replace('"bucket": null', '"bucket": {"shapes": 3}'))


BAD = {
    "no such file": lambda path: None,
    "is empty": lambda path: path.touch(),
    "cut short": lambda path: path.write_bytes(saved(path, timed()).read_bytes()[:-40]),
    "may not be a disttune cache": lambda path: path.write_bytes(b"\x89PNG\r\n\x1a\n" * 9),
    "not a disttune cache": lambda path: path.write_text('{"entries": []}'),
    "newer format": lambda path: path.write_text('{"kind": "disttune-cache", "format_version": 2}'),
    "pin 1 is unreadable": with_bad_pin,
    "too large": oversized,
    "is a folder": lambda path: path.mkdir(),
    "not a regular file": os.mkfifo,
    "can't be": lambda path: path.symlink_to(path),
}


def state_of(folder):
    return {path.name: (status := path.lstat(), status.st_size, status.st_mtime_ns)[1:] for path in folder.iterdir()}


@pytest.mark.parametrize("cause", BAD)
def test_every_command_names_the_cause_in_one_line_and_changes_nothing(tmp_path, cause):
    good, bad, out = saved(tmp_path / "good.json", timed()), tmp_path / "b\nad.json", tmp_path / "out.json"
    BAD[cause](bad)
    before = state_of(tmp_path)
    commands = [("show", bad), ("diff", good, bad), ("merge", good, bad, "-o", out), ("pin", bad, "linear", "slow")]
    if cause not in ("no such file", "is empty"):
        commands.append(("merge", good, "-o", bad))
    for command in commands:
        line = refusal(*command)
        assert cause in line and r"b\nad.json" in line
    assert state_of(tmp_path) == before


def test_a_save_rescues_the_pins_of_a_damaged_file(tmp_path):
    path = saved(tmp_path / "c.json", timed())
    succeed("pin", path, "linear", "slow")
    path.write_bytes(path.read_bytes()[:-40])
    save_entries(path, [])
    assert [pin.tactic for pin in read_stored(path, strict=True).pins] == ["slow"]
