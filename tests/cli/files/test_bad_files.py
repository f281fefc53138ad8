import pytest

from disttune.cache import read_stored, save_entries
from tests.cli.files.bad_files import BAD, state_of
from tests.cli.files.caches import refusal, saved, succeed, timed


@pytest.mark.parametrize("cause", BAD)
def test_every_command_names_the_cause_in_one_line_and_changes_nothing(tmp_path, cause):
    good, bad, out = saved(tmp_path / "good.json", timed()), tmp_path / "b\nad.json", tmp_path / "out.json"
    BAD[cause](bad)
    before = state_of(tmp_path)
    commands = [("show", bad), ("diff", good, bad), ("merge", good, bad, "-o", out), ("pin", bad, "linear", "slow")]
    commands += [("diff", bad, good), ("pin", bad, "linear", "--unpin"), ("report", bad, "-o", tmp_path / "out.html")]
    commands.append(("export", bad))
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
