"""Which GPU each rank gets, and that the program is the one to start CUDA."""

import os
import sys

import pytest

from tests.cli.job.commands import command
from tests.cli.job.eight_gpus import run_jobs
from tests.launch.jobs import run

HEADER = "import os, torch, disttune\nfrom tests.cli.job.eight_gpus import *\nrank = int(os.environ['RANK'])\n"
TUNE, PLAIN = ["tune", "--quiet", "--all-output", "--timeout", "20"], []
# What a library does, where the command can't see it in the script's text.
CHOOSE = "getattr(torch.cuda, 'set_' + 'device')"
JOIN = "getattr(torch.distributed, 'init_' + 'process_group')('gloo')"
OWN = "int(os.environ['LOCAL' + '_RANK'])"
VISIBLE = "CUDA_VISIBLE_DEVICES"
PAIR = f"os.environ['{VISIBLE}'] = ['4,5', '6,7'][rank]"
SETTINGS = f"import os\nif '{VISIBLE}' not in os.environ: os.environ['{VISIBLE}'] = '4,5'"
EARLY_POOL = "pool = ThreadPoolExecutor(1)\npool.submit(int).result()\ngpu()"

# The command, the script, the variables, and what each rank shows.
GIVEN = {
    "nothing starts CUDA": (TUNE, "show(bool(driver))", {}, "False", "False"),
    "nor for a script that chooses": (TUNE, "show(bool(driver))  # LOCAL_RANK", {}, "False", "False"),
    "an unchanged script": (TUNE, "show(gpu(), gpu(0), gpu_of_a_thread(), run_op(0))", {}, "0 0 0 0", "1 1 1 1"),
    "under run": (["run"], "show(gpu(), gpu(0), torch.cuda.device_count())", {}, "0 0 1", "1 1 1"),
    "the shell's list": (TUNE, "show(gpu(0))", {VISIBLE: "6,3,1"}, "6", "3"),
    "a list with GPUs that don't exist": (TUNE, "show(gpu(0))", {VISIBLE: "7,8"}, "7", "7"),
    "the script's list": (TUNE, f"os.environ['{VISIBLE}'] = '4,5'\nshow(gpu(0))", {VISIBLE: "0,1"}, "4", "5"),
    "a library's list, if none is set": (TUNE, "import settings\nshow(run_op(0))", {}, "4", "5"),
    "a default list": (TUNE, f"os.environ['{VISIBLE}'] = os.getenv('{VISIBLE}', '4,5')\nshow(gpu(0))", {}, "4", "5"),
    "a list after queries": (
        TUNE, "torch.cuda.is_available(), torch.cuda.device_count()\nimport settings\nshow(gpu(0))", {}, "4", "5",
    ),
    "an empty list": (TUNE, f"os.environ['{VISIBLE}'] = ''\nshow(torch.cuda.is_available())", {}, "False", "False"),
    "a list that NVML can't count": (
        TUNE, "show(torch.cuda.device_count(), gpu(0))", {VISIBLE: "4,5", "NVML_COUNT": "-1"}, "1 4", "1 5",
    ),
    "a library reads the list": (TUNE, f"show(os.environ['{VISIBLE}'].split(',')[{OWN}])", {VISIBLE: "4,5"}, "4", "5"),
    "a comment names the list": (TUNE, f"# {VISIBLE}=0 python job.py\nshow(run_op(0))", {}, "0", "1"),
    "a patched environment": (
        TUNE, "from unittest import mock\nwith mock.patch.dict(os.environ, A='1'): gpu()\n"
        "show(torch.cuda.device_count(), run_op(0))", {}, "1 0", "1 1",
    ),
    "a copied environment": (
        TUNE, f"import copy\ncopied = copy.deepcopy(os.environ)\ncopied['{VISIBLE}'] = '6'\nshow(copied['{VISIBLE}'])",
        {VISIBLE: "4,5,6"}, "6", "6",
    ),
    "a loop over the GPUs": (TUNE, "show(*map(gpu, range(torch.cuda.device_count())))", {}, "0", "1"),
    "threads that are older than CUDA": (TUNE, f"{EARLY_POOL}\nshow(pool.submit(gpu).result())", {}, "0", "1"),
    "a pair for each rank": (TUNE, f"{PAIR}\nshow(gpu(0), gpu(1))  # LOCAL_RANK", {}, "4 5", "6 7"),
    "a pair for each rank's child": (TUNE, f"{PAIR}\nshow(subprocess.getoutput('echo ${VISIBLE}'))", {}, "4,5", "6,7"),
    "a child before CUDA starts": (TUNE, "show(gpu_of_a_child(env=os.environ.copy()))", {}, "0", "1"),
    "a child that sets the list again": (
        TUNE, f"exec(first := 'os.environ[\"{VISIBLE}\"] = \"4,5\"')\nshow(gpu(0), gpu_of_a_child(first))",
        {}, "4 4", "5 5",
    ),
    "a child with its own default list": (TUNE, "show(gpu_of_a_child('import settings'))", {}, "4", "5"),
    "a child after CUDA starts": (TUNE, f"gpu()\nshow(subprocess.getoutput('echo ${VISIBLE}'))", {}, "0", "1"),
    "a child of a program that chooses": (TUNE, f"{JOIN}\nshow(gpu_of_a_child())", {}, "0", "0"),
    "a forked child": (TUNE, "os.wait() if os.fork() else (show(gpu(0)), os._exit(0))", {}, "0", "1"),
    "a stream starts CUDA": (
        TUNE, "try: torch.cuda.Stream()\nexcept RuntimeError: start_natively()\nshow(gpu(0))", {}, "0", "1",
    ),
    "native code starts CUDA": (TUNE, "start_natively()\nshow(torch.cuda.device_count(), run_op())", {}, "8 0", "8 1"),
    "a host with one GPU has no hooks": (
        TUNE, "show(hasattr(torch._C._cuda_init, '__wrapped__'), hasattr(torch._C._cuda_setDevice, '__wrapped__'))",
        {"NVML_COUNT": "1"}, "False False", "False False",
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
    "a library's choice, and then its group": (
        TUNE, f"{CHOOSE}({OWN})\n{JOIN}\nshow(run_op(), torch.cuda.device_count())", {}, "0 8", "1 8",
    ),
    "a library's choice among those counted": (
        TUNE, f"{CHOOSE}(rank % torch.cuda.device_count())\nshow(run_op())", {}, "0", "1",
    ),
    "a choice by a device object": (TUNE, f"{CHOOSE}(torch.cuda.device(2 + rank))\nshow(run_op())", {}, "2", "3"),
    "a choice through torch.accelerator": (
        TUNE, "getattr(torch.accelerator, 'set_' + 'device_index')(2 + rank)\nshow(run_op())", {}, "2", "3",
    ),
    "--gpus own, with a choice": ([*TUNE, "--gpus", "own"], f"{CHOOSE}(5)\n{JOIN}\nshow(run_op())", {}, "0", "1"),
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
    "a hidden GPU's name": (TUNE, "torch.cuda.get_device_name(1)", {}, 1, "pass --gpus all"),
    "a pair for each rank, with no sign of a choice": (TUNE, f"{PAIR}\ngpu(1)", {}, 1, "pass --gpus all"),
    "cuda:0 after native code has started CUDA": (TUNE, "start_natively()\nrun_op(0)", {}, 1, "unless native code"),
    "a list after MPI has started CUDA": (TUNE, "import settings\ngpu()", {"MPI_STARTS_CUDA": "1"}, 1, "too late"),
    "another thread starts CUDA": (TUNE, "gpu_of_a_thread()\nrun_op()  # LOCAL_RANK", {}, 1, "thread that is older"),
    "a pool that is older than CUDA": (
        TUNE, f"{EARLY_POOL}\npool.submit(run_op).result()  # LOCAL_RANK", {}, 1, "thread that is older",
    ),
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
    (folder / "settings.py").write_text(SETTINGS)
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
    output = run(
        command(launcher, "--all-output", "job.py"), tmp_path, CUDA_VISIBLE_DEVICES=os.environ.get(VISIBLE, "0")
    )
    assert output.count("as under python") == ranks


@pytest.mark.gpu
def test_the_drivers_start_is_seen_before_torch_counts_it():
    source = "import torch; from disttune.comm.gpus import driver_has_started as started; "
    source += "print('@', started(), torch.cuda.is_available(), torch.cuda.is_initialized(), started())"
    assert "@ False True False True" in run(
        [sys.executable, "-c", source], CUDA_VISIBLE_DEVICES=os.getenv(VISIBLE, "0")
    )


AS_IF_ON_TWO_GPUS = """
import os, torch
from disttune.cli.job.visibility import inherit_gpu
from disttune.comm.gpus import driver_has_started

torch.cuda._raw_device_count_nvml = lambda: 2
inherit_gpu()
assert torch.cuda.is_available() and torch.cuda.device_count() == 1
torch.cuda.set_device(0)
assert not driver_has_started() and os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"
with torch.cuda.stream(torch.cuda.Stream()):
    compiled = torch.compile(lambda x: x + torch.cuda.is_available(), backend="eager", fullgraph=True)
    print("@", compiled(torch.ones(1, device="cuda")).item(), os.environ["CUDA_VISIBLE_DEVICES"], "@")
"""


@pytest.mark.gpu
def test_the_list_is_narrowed_as_the_real_driver_starts():
    output = run([sys.executable, "-c", AS_IF_ON_TWO_GPUS], CUDA_VISIBLE_DEVICES="0,1", DISTTUNE_GPU="[0, 0, true]")
    assert "@ 2.0 0 @" in output
