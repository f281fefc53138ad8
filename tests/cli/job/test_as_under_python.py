"""What a program may do under plain python, it may do under the command."""

import os
import subprocess
import sys

import pytest

from tests.cli.files.caches import saved, timed
from tests.cli.job.commands import CACHE, command, saved_ops, take_reports, write_script
from tests.launch.jobs import TIMEOUT_S, environment, run

# A rank that comes first must wait for the other's new address, and not find its old one.
TWO_GROUPS = """
import torch.distributed as dist
from disttune.ops import all_reduce
for phase in range(3):
    disttune.init().barrier()
    time.sleep(0.3 * ((rank() + phase) % 2))
    dist.init_process_group("gloo")
    assert all_reduce(torch.ones(1)) == 2 and pick(f"phase {phase}") == "fast"
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("launcher", ["-n", "mpirun"])
def test_a_process_group_can_be_destroyed_and_made_again(tmp_path, launcher):
    write_script(tmp_path, TWO_GROUPS)
    run(command(launcher, "-m", "job"), tmp_path)
    assert saved_ops(tmp_path / CACHE) == ["disttune::all_reduce", "phase 0", "phase 1", "phase 2"]


def test_a_lone_command_on_path_gets_no_variables_of_a_rank(tmp_path):
    (folder := tmp_path / "bin").mkdir()
    script = folder / write_script(folder, "pick('op'), report(argv=sys.argv, names=list(os.environ))", "engine")
    script.write_text(f"#!{sys.executable}\n{script.read_text()}")
    script.chmod(0o755)
    run(command("none", "engine", "serve"), tmp_path, PATH=folder)
    (report,) = take_reports(tmp_path)
    assert report["argv"] == [str(script), "serve"] and saved_ops(tmp_path / CACHE) == ["op"]
    assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"} & set(report["names"])


def test_a_lone_script_is_the_first_to_import_torch_and_a_bad_cache_still_stops_it(tmp_path):
    (tmp_path / "job.py").write_text("import sys\nprint('@', 'torch' in sys.modules)")
    for verb in ("tune", "run"):
        job = [sys.executable, "-m", "disttune", verb]
        (tmp_path / "bad.json").write_text('{"kind": "disttune-cache", "format_version": 99, "entries": []}')
        assert "@" not in run([*job, "--cache", "bad.json", "job.py"], tmp_path, status=1)
        saved(tmp_path / CACHE, timed())
        assert "@ False" in run([*job, "job.py"], tmp_path)


@pytest.mark.parametrize("how", ["no reader", "closed by the shell", "closed by the script"])
def test_closed_output_does_not_end_a_tuning(tmp_path, how):
    closing = "sys.stdout.close(), sys.stderr.close()\n" if how == "closed by the script" else ""
    job = command("none", write_script(tmp_path, closing + "pick('a'), pick('b')"))
    if how == "closed by the shell":
        job = ["sh", "-c", 'exec "$@" >&- 2>&-', "sh", *job]
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as gone:
        done = subprocess.run(job, cwd=tmp_path, env=environment(), stdout=gone, stderr=gone, timeout=TIMEOUT_S)
    assert (done.returncode, saved_ops(tmp_path / CACHE)) == (0, ["a", "b"])
