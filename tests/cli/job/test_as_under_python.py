"""What a program may do under plain python, it may do under the command."""

import os
import signal
import subprocess
import sys

import pytest

from tests.cli.files.caches import saved, timed
from tests.cli.job.commands import CACHE, command, saved_ops, take_reports, wait_until, write_script
from tests.launch.jobs import TIMEOUT_S, environment, free_port, run, started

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


# The tuner's ranks meet in the first group's store, or in one that they open on the same port before it.
GROUPS_ON_ONE_PORT = """
import datetime
import torch.distributed as dist
os.environ |= {"WORLD_SIZE": "2", "MASTER_PORT": sys.argv[2], "RANK": "0" if (child := os.fork()) else "1"}
if sys.argv[1] == "before":
    disttune.init()
for phase in range(3):
    time.sleep(0.3 * ((rank() + phase) % 2))
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
    for group in (None, dist.new_group([0, 1])):
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total == 2
    comm = disttune.init()
    comm.barrier(), dist.destroy_process_group(), comm.barrier()
assert not child or os.wait()[1] == 0
"""


@pytest.mark.parametrize("when", ["before", "after"])
def test_without_the_command_too_a_group_can_be_made_again(tmp_path, when):
    run([sys.executable, write_script(tmp_path, GROUPS_ON_ONE_PORT), when, str(free_port())], tmp_path)


FAILS_WITH_A_FILE_OPEN = """
import atexit, threading
atexit.register(Path("hook").touch)
threading.Thread(target=lambda: (threading.main_thread().join(), pick("late"))).start()
(result := open("result", "w")).write("kept")
"""


@pytest.mark.parametrize(
    ("launcher", "ending", "status"), [("none", "sys.exit(3)", 3), ("none", "1 / 0", 1), ("mpirun", "", 0)]
)
def test_a_lone_script_ends_in_the_ordinary_way(tmp_path, launcher, ending, status):
    script = write_script(tmp_path, FAILS_WITH_A_FILE_OPEN + ending)
    output = run(command(launcher, script, ranks=1), tmp_path, status=status)
    assert (tmp_path / "result").read_text() == "kept" and (tmp_path / "hook").exists()
    assert saved_ops(tmp_path / CACHE) == ["late"] and CACHE in output.splitlines()[-1]


def test_a_script_has_the_path_and_the_modules_that_it_has_under_python(tmp_path):
    (folder := tmp_path / "program").mkdir()
    (folder / "secrets.py").write_text("key = 'mine'")
    (folder / "job.py").write_text("import secrets, sys\nprint(secrets.key, sys.path)")
    saved(tmp_path / CACHE, timed())
    plain, covered = (
        run([sys.executable, *how, "program/job.py"], tmp_path) for how in ([], ["-m", "disttune", "run"])
    )
    assert covered == plain


SERVER = """
import ctypes
def stop(*arguments):  # it puts back the handler that it found, as servers do
    signal.signal(signal.SIGTERM, found)
    time.sleep(0.5)
    Path("stopped").touch()
    signal.raise_signal(signal.SIGTERM) if sys.argv[1] == "raises it again" else sys.exit()

if sys.argv[1] != "blocked":
    found = signal.signal(signal.SIGTERM, stop)
pick("first"), pick("second"), report()
if sys.argv[1] == "blocked":  # where Python runs no handler
    mutex = ctypes.create_string_buffer(64)
    ctypes.CDLL(None).pthread_mutex_lock(mutex), ctypes.CDLL(None).pthread_mutex_lock(mutex)
time.sleep(600)
"""


@pytest.mark.parametrize(("how", "status"), [("blocked", -15), ("raises it again", -15), ("exits", 0)])
def test_a_server_that_is_terminated_lists_its_misses_and_leaves_no_folder(tmp_path, how, status):
    saved(tmp_path / CACHE, timed())
    job = [sys.executable, "-m", "disttune", "run", write_script(tmp_path, SERVER), how]
    with started(job, tmp_path, environment(TMPDIR=tmp_path)) as server:
        wait_until((tmp_path / "rank0.report").exists, "the server was up")
        assert list(tmp_path.glob("disttune-*/"))
        server.send_signal(signal.SIGTERM)
        output = server.communicate(timeout=TIMEOUT_S)[0]
    assert server.returncode == status and output.count("job.py had 2 misses") == 1, output
    assert (tmp_path / "stopped").exists() == (how != "blocked") and not list(tmp_path.glob("disttune-*/"))
