"""Which GPU each rank gets, and that the program is the one to start CUDA."""

import os
import sys

import pytest

from tests.cli.job.commands import command
from tests.cli.job.eight_gpus import run_jobs
from tests.launch.jobs import run

HEADER = "import os, torch, disttune\nfrom tests.cli.job.eight_gpus import *\nrank = int(os.environ['RANK'])\n"
TUNE, PLAIN = ["tune", "--quiet", "--timeout", "20"], []
# What a library does, where the command can't see it in the script's text.
CHOOSE = "getattr(torch.cuda, 'set_' + 'device')"
JOIN = "getattr(torch.distributed, 'init_' + 'process_group')('gloo')"
VISIBLE = "CUDA_VISIBLE_DEVICES"

# The command, the script, the variables, and what each rank shows.
GIVEN = {
    "nothing starts CUDA": (TUNE, "show(bool(driver))", {}, "False", "False"),
    "nor for a script that chooses": (TUNE, "show(bool(driver))  # LOCAL_RANK", {}, "False", "False"),
    "an unchanged script": (TUNE, "show(gpu(), gpu(0), gpu_of_a_thread(), run_op(0))", {}, "0 0 0 0", "1 1 1 1"),
    "under run": (["run"], "show(gpu(), gpu(0), torch.cuda.device_count())", {}, "0 0 1", "1 1 1"),
    "the shell's list": (TUNE, "show(gpu(0))", {VISIBLE: "6,3,1"}, "6", "3"),
    "a list with GPUs that don't exist": (TUNE, "show(gpu(0))", {VISIBLE: "7,8"}, "7", "7"),
    "the script's list": (TUNE, f"os.environ['{VISIBLE}'] = '4,5'\nshow(gpu(0))", {VISIBLE: "0,1"}, "4", "5"),
    "the script's list, if none is set": (
        TUNE, f"if not os.getenv('{VISIBLE}'): os.environ['{VISIBLE}'] = '4,5'\nshow(gpu(0))", {}, "4", "5",
    ),
    "a library's default list": (
        TUNE, "os.environ.setdefault('CUDA_VISIBLE' + '_DEVICES', '4,5')\nshow(gpu(0))", {}, "4", "5",
    ),
    "a list for a child": (
        TUNE, f"gpu()\nos.environ['{VISIBLE}'] = '4,5'\nshow(os.environ['{VISIBLE}'])", {VISIBLE: "0,1"}, "4,5", "4,5",
    ),
    "the launcher's list for each rank": (TUNE, "show(gpu(0), gpu(1))", {VISIBLE: "{rank},7"}, "0 7", "1 7"),
    "set_device(0) in a script for one GPU": (TUNE, "torch.cuda.set_device(0)\nshow(run_op())", {}, "0", "1"),
    "LOCAL_RANK after an import has started CUDA": (
        TUNE, "torch.cuda.get_device_name(0)\nown = int(os.environ['LOCAL_RANK'])\ntorch.cuda.set_device(own)\n"
        "show(run_op(own), gpu_of_a_thread(), torch.cuda.device_count())", {}, "0 0 8", "1 1 8",
    ),
    "another choice": (TUNE, "torch.cuda.set_device(1 - rank)\nshow(run_op(), contexts)", {}, "1 {1}", "0 {0}"),
    "a library's choice": (
        TUNE, f"torch.cuda.is_available()\n{CHOOSE}(5 + rank)\nshow(run_op(), contexts)", {}, "5 {5}", "6 {6}",
    ),
    "a library's late choice of the same": (TUNE, f"gpu()\n{CHOOSE}(rank)\nshow(run_op())", {}, "0", "1"),
    "a library's process group": (
        TUNE, f"{JOIN}\nshow(gpu(), gpu_of_a_thread(), torch.cuda.device_count())", {}, "0 0 8", "1 1 8",
    ),
    "--gpus all": ([*TUNE, "--gpus", "all"], "show(gpu(), gpu(7))", {}, "0 7", "1 7"),
    "--gpus own": ([*TUNE, "--gpus", "own"], "show(run_op(0))  # LOCAL_RANK", {}, "0", "1"),
    "init()": (PLAIN, "disttune.init()\nshow(gpu_of_a_thread(), run_op())", {}, "0 0", "1 1"),
    "init() after a query": (PLAIN, "torch.cuda.get_device_name(0)\ndisttune.init()\nshow(run_op())", {}, "0", "1"),
    "init() after a choice": (PLAIN, "torch.cuda.set_device(1 - rank)\ndisttune.init()\nshow(run_op())", {}, "1", "0"),
    "init() with one GPU": (PLAIN, "disttune.init().barrier()\nshow(bool(driver))", {VISIBLE: "3"}, "False", "False"),
    "init() in ranks that one srun task has started": (
        PLAIN, f"{JOIN}\ndel os.environ['RANK']\ndisttune.init()\nshow(run_op())",
        {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}, "0", "1",
    ),
}  # fmt: skip
# The same, with the status and what one of the ranks says.
NOTICED = {
    "cuda:0 where all are visible": (TUNE, "run_op(0)  # LOCAL_RANK", {}, 1, "which another rank of the job is using"),
    "one choice for all": (TUNE, "torch.cuda.set_device(3)\nrun_op()", {}, 1, "on cuda:3, which another rank"),
    "a late choice of another": (TUNE, f"gpu()\n{CHOOSE}(5)", {}, 1, "can't choose GPU 5 any more"),
    "a hidden GPU": (TUNE, "gpu(1)", {}, 1, "pass --gpus all"),
    "set_device(0) on all before init()": (
        PLAIN, "torch.cuda.set_device(0)\ndisttune.init(timeout_s=3)\nrun_op()", {}, 1, "has 8 GPUs for 2 ranks",
    ),
    "more ranks than GPUs": (TUNE, "run_op()", {VISIBLE: "2"}, 0, "have 1 GPU between them, so they share"),
}  # fmt: skip


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, described = tmp_path_factory.mktemp("gpus"), []
    for index, (start, script, variables, *_) in enumerate((GIVEN | NOTICED).values()):
        (folder / f"job{index}.py").write_text(HEADER + script)
        described.append(([*start, f"job{index}.py"], variables))
    (folder / "disttune-cache.json").write_text('{"kind": "disttune-cache", "format_version": 1, "entries": []}')
    return dict(zip(GIVEN | NOTICED, run_jobs(folder, described), strict=True))


@pytest.mark.parametrize("name", GIVEN)
def test_each_rank_is_on_the_right_gpu(outcomes, name):
    statuses, outputs = outcomes[name]
    shown = [line[2:] for output in outputs for line in output.splitlines() if line.startswith("@ ")]
    assert (statuses, shown) == ([0, 0], list(GIVEN[name][3:])), outputs


@pytest.mark.parametrize("name", NOTICED)
def test_no_rank_is_on_anothers_gpu_unnoticed(outcomes, name):
    (statuses, outputs), (status, complaint) = outcomes[name], NOTICED[name][3:]
    assert statuses == [status] * 2 and complaint in "".join(outputs), outputs


SETS_UP_CUDA = """
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
import multiprocessing, torch
from disttune.comm.gpus import driver_has_started
from disttune.serving.environment import local_environment

def in_child(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start(), child.join()
    assert child.exitcode == 0, target

def hide():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert not torch.cuda.is_available()

early = local_environment()
assert not driver_has_started()
in_child(hide)
in_child(lambda: torch.ones(1, device="cuda").item())
x = torch.ones(1 << 22, device="cuda")
assert torch.cuda.memory_snapshot()[-1]["is_expandable"]
assert early == local_environment() and early.device.startswith("cuda")
print("as under python")
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("launcher", "ranks"), [("none", 1), ("-n", 2)])
def test_the_script_sets_cuda_up_itself(tmp_path, launcher, ranks):
    (tmp_path / "job.py").write_text(SETS_UP_CUDA)
    output = run(command(launcher, "job.py"), tmp_path, CUDA_VISIBLE_DEVICES=os.environ.get(VISIBLE, "0"))
    assert output.count("as under python") == ranks


@pytest.mark.gpu
def test_the_drivers_start_is_seen_before_torch_counts_it():
    source = "import torch; from disttune.comm.gpus import driver_has_started as started; "
    source += "print('@', started(), torch.cuda.is_available(), torch.cuda.is_initialized(), started())"
    assert "@ False True False True" in run(
        [sys.executable, "-c", source], CUDA_VISIBLE_DEVICES=os.getenv(VISIBLE, "0")
    )
