"""Whole jobs with `--kernels`. Triton really compiles, for a stand-in GPU or a real one."""

import ctypes.util
import hashlib
import json
import os
import re
import shutil
import sys
import textwrap

import pytest

from tests import stand_in_gpu
from tests.cli.job.commands import CACHE
from tests.launch import jobs

pytest.importorskip("triton")

TUNE, RUN = ([sys.executable, "-m", "disttune", verb] for verb in ("tune", "run"))
HEADER = "import sys\nfrom tests.kernels.program import *\n"
JOB = "report(means=call_all(int(sys.argv[1])))"
# As the name and BLOCK of each: the tuned kernel for two sizes, and the tactic's for two buckets.
WINNERS = [("in_tactic", 64), ("in_tactic", 64), ("plain", 16), ("single", 16), ("tuned", 64), ("tuned", 64)]


class Machine:
    """A folder to work in, with an empty Triton cache."""

    def __init__(self, folder, env):
        self.folder, self.kernels = folder, folder / "kernels"
        self.env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": folder / "triton", **env}
        self.write(JOB)

    def write(self, body, name="job.py"):
        (self.folder / name).write_text(HEADER + textwrap.dedent(body))

    def take(self, other):
        shutil.copy(other.folder / CACHE, self.folder)
        shutil.copytree(other.kernels, self.kernels)
        return self

    def run(self, *command, status=0, **env):
        """Returns the reports, taken together."""
        self.output = jobs.run(command, self.folder, status=status, **self.env | env)
        reports = [json.loads(text) for text in re.findall(r"report: (\{.*?\})", self.output)]
        assert reports or status, self.output
        return {name: [item for report in reports for item in report[name]] for name in (reports or [{}])[0]}

    def shipped(self):
        sources = ((path.stem.partition("-")[2], path.read_text()) for path in self.kernels.glob("*/*.ttir"))
        return sorted((name, int(re.search(r"make_range \{end = (\d+)", text)[1])) for name, text in sources)

    def contents(self):
        return {path.relative_to(self.kernels): path.read_bytes() for path in self.kernels.glob("*/*")}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    if ctypes.util.find_library("cuda") or shutil.which("nvidia-smi") or not shutil.which("gcc"):
        pytest.skip("the stand-in GPU needs gcc, and a machine without NVIDIA's driver")
    return stand_in_gpu.build(tmp_path_factory.mktemp("libcuda"))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, stand_in):
    machine = Machine(tmp_path_factory.mktemp("tuned"), stand_in)
    assert machine.run(*TUNE, "--kernels", "kernels", "job.py", "2")["built"]
    assert "kernels has 6 compiled kernels" in machine.output
    return machine


@pytest.fixture
def machine(tmp_path, stand_in):
    return Machine(tmp_path, stand_in)


@pytest.fixture
def warm(machine, tuned):
    """With the Triton cache of the machine that tuned, which saves time where compiling isn't the subject."""
    machine.env["TRITON_CACHE_DIR"] = tuned.env["TRITON_CACHE_DIR"]
    return machine


def test_a_moved_folder_has_only_winners_and_serves_without_compiling_or_writing(tuned, machine):
    assert tuned.shipped() == WINNERS
    before = machine.take(tuned).contents()
    for path in (machine.kernels, *machine.kernels.rglob("*")):
        path.chmod(0o555)
    # One row is a bucket that the tuning run never called. Nothing can be made under a file, not even by root.
    report = machine.run(*RUN, "--strict", "--kernels", "kernels", "job.py", "1", TRITON_CACHE_DIR="job.py/cache")
    assert (report["compiled"], report["built"]) == ([], [])
    assert "as usual" not in machine.output and machine.contents() == before


def test_cached_picks_give_a_whole_folder_and_a_new_pick_replaces_the_old(tuned, warm):
    shutil.copy(tuned.folder / CACHE, warm.folder)
    warm.run(*TUNE, "--kernels", "kernels", "job.py", "2")
    assert "Nothing was timed" in warm.output
    assert sorted(os.listdir(warm.kernels)) == sorted(os.listdir(tuned.kernels))

    notes = [place / "notes.txt" for place in (warm.kernels, *warm.kernels.glob("in_tactic-*"))]
    for path in notes:
        path.write_text("mine")
    warm.run(*TUNE, "--retune", "--kernels", "kernels", "job.py", "2", FASTEST=32)
    renewed = [(name, 32 if block == 64 else block) for name, block in WINNERS]
    # The program launched the old winner at a size that no search saw, so nothing shows that it is no longer needed.
    assert warm.shipped() == [*renewed, ("tuned", 64)]
    assert [path.read_text() for path in notes] == ["mine"] * 3


def test_damage_is_said_once_and_compiled_around_and_then_repaired(tuned, machine):
    machine.take(tuned)
    (cubin,), (utils,) = machine.kernels.glob("plain-*/*.cubin"), machine.kernels.glob("cuda_utils-*/*.so")
    cubin.write_bytes(cubin.read_bytes()[:-1] + b"!")
    utils.write_bytes(utils.read_bytes()[:1000])  # loading this would crash the process
    report = machine.run(*RUN, "--kernels", "kernels", "job.py", "2")
    assert report["compiled"] == ["plain"] and len(report["built"]) == 1
    assert machine.output.count("as usual") == machine.output.count("is damaged") == 1

    machine.run(*TUNE, "--kernels", "kernels", "job.py", "2")
    for place in (cubin.parent, utils.parent):
        for name, digest in json.loads((place / "manifest.json").read_text())["files"].items():
            assert hashlib.sha256((place / f"{digest[:16]}-{name}").read_bytes()).hexdigest() == digest


def test_the_variable_names_a_folder_and_another_stack_is_said_once(tuned, machine):
    machine.take(tuned).write("call_plain(), call_single(), report()")
    assert machine.run(sys.executable, "job.py", DISTTUNE_KERNELS="kernels", MAJOR=8) == {
        "compiled": ["plain", "single"],
        "built": [],
    }
    assert machine.output.count("as usual") == 1
    assert "were built for another stack (GPU sm_90, not sm_80" in machine.output


def test_autotune_stores_only_in_its_block_and_a_programs_own_cache_manager_gets_the_rest(tuned, warm):
    (warm.folder / "own.py").write_text(
        textwrap.dedent("""
            from triton.runtime.cache import FileCacheManager

            asked = []

            class Manager(FileCacheManager):
                def get_group(self, filename):
                    asked.append(filename)
                    return super().get_group(filename)
        """)
    )
    warm.write("""
        import own
        call_plain()  # loaded before the folder is named
        with disttune.autotune(cache_path="picks.json", kernels="kernels"):
            call_plain(), call_op(2)
        call_single()
        report()
    """)
    warm.run(sys.executable, "job.py")
    assert warm.shipped() == WINNERS[:3]

    warm.write("""
        import own
        with disttune.autotune(False, "picks.json", kernels="kernels"):
            pass
        call_plain(), call_op(1), call_single()
        report(asked=own.asked)
    """)
    report = warm.run(sys.executable, "job.py", TRITON_CACHE_MANAGER="own:Manager")
    assert report["asked"] == ["single.json"] and warm.shipped() == WINNERS[:3]
    assert warm.output.count("as usual") == 1


def test_every_rank_and_worker_stores_its_own_and_is_served(warm):
    warm.write("""
        import multiprocessing, signal

        def work(call):
            call(), report()
            os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            rank = os.environ.get("RANK")
            if rank != "0":
                for how, call in (("fork", call_plain), ("spawn", call_single)):
                    worker = multiprocessing.get_context(how).Process(target=work, args=(call,))
                    worker.start(), worker.join()
            call_op(2), call_tuned(256)
            if rank != "0":
                call_tuned(250)
            report()
    """)
    warm.run(*TUNE, "-n", "2", "--kernels", "kernels", "job.py")
    assert warm.shipped() == WINNERS
    report = warm.run(*RUN, "--strict", "--kernels", "kernels", "job.py", TRITON_CACHE_DIR=warm.folder / "empty")
    assert report == {"compiled": [], "built": []} and warm.output.count("report:") == 3


def test_a_pin_and_a_winner_of_the_isolated_worker_are_stored_though_never_called(warm):
    warm.write("""
        import disttune.cli

        class Runner(disttune.TunableRunner):
            def get_valid_tactics(self, inputs, profile):
                return [-1, 16]

            def forward(self, inputs, *, tactic=-1):
                assert tactic == 16
                plain[(1,)](inputs[0], 256, tactic)

        with disttune.autotune(cache_path="picks.json"):
            call_op(2)
        disttune.cli.main(["pin", "picks.json", "op", "32"])
        with disttune.autotune(cache_path="picks.json", kernels="kernels"):
            call_op(2)
            config = disttune.TuningConfig(timeout_s=100, verify=False)
            disttune.AutoTuner.get().choose_one("isolated", [Runner()], config, [torch.zeros(256)])
        report(not_isolated=[disttune.AutoTuner.get().stats["isolated"].not_isolated])
    """)
    assert warm.run(sys.executable, "job.py")["not_isolated"] == [0]
    assert warm.shipped() == [("in_tactic", 32), ("in_tactic", 32), ("plain", 16)], warm.output


def test_the_kernel_of_an_edited_function_is_replaced(warm):
    kernel = """
        @triton.jit
        def edited(X):
            tl.store(X + tl.arange(0, {}), 1.0)

        edited[(1,)](torch.zeros(8))
        report()
    """
    warm.write(kernel.format(4) + "    call_plain()")
    warm.run(*TUNE, "--kernels", "kernels", "job.py")
    warm.write(kernel.format(8))
    warm.run(*TUNE, "--kernels", "kernels", "job.py")
    assert warm.shipped() == [("edited", 8), ("plain", 16)]


def test_an_unrecorded_block_covers_its_backward_pass_but_not_other_threads(warm):
    warm.write("""
        import threading
        from disttune import kernels

        class Backward(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x + 1)
            backward = staticmethod(lambda ctx, grad: (call_plain(250), grad)[1])

        def in_thread(target):
            (thread := threading.Thread(target=target)).start(), thread.join()

        with disttune.autotune(kernels="kernels"), kernels.unrecorded():
            call_plain(256)
            in_thread(Backward.apply(torch.ones((), requires_grad=True)).backward)  # as autograd does on CUDA
            in_thread(call_single)  # the program's own
        report()
    """)
    warm.run(sys.executable, "job.py")
    assert warm.shipped() == [("single", 16)]


def test_a_folder_that_cannot_be_completed_fails_the_command_but_not_the_program(warm):
    warm.write("""
        import shutil
        shutil.rmtree("kernels"), open("kernels", "w").close()
        call_plain(), call_single(), call_op(1), report()
    """)
    assert warm.run(*TUNE, "--kernels", "kernels", "job.py", status=1)
    assert warm.output.count("kernels is left incomplete") == 1 and (warm.folder / CACHE).exists()


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ([*TUNE, "--kernels", "file"], 1, "file: can't be written as a folder of kernels: Not a directory"),
        ([*RUN, "--cache", "file", "--kernels", "absent"], 1, "absent: can't be read as a folder of kernels: No such"),
        ([*TUNE, "--kernels"], 2, "needs the path of a folder, not 'job.py'"),
    ],
    ids=["a file", "missing", "forgotten"],
)
def test_a_bad_folder_is_refused_before_the_script_starts(tmp_path, command, status, message):
    (tmp_path / "file").write_text("mine")
    machine = Machine(tmp_path, {})
    assert not machine.run(*command, "job.py", "2", status=status)
    assert message in machine.output
    assert sorted(os.listdir(tmp_path)) == ["file", "job.py"] and (tmp_path / "file").read_text() == "mine"


@pytest.fixture
def on_gpu(tmp_path):
    """A machine that tunes, and one that serves."""
    env = {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}
    for name in ("tunes", "serves"):
        (tmp_path / name).mkdir()
    return Machine(tmp_path / "tunes", env), Machine(tmp_path / "serves", env)


@pytest.mark.gpu
def test_a_gpu_runs_what_was_shipped(on_gpu):
    tunes, serves = on_gpu
    assert tunes.run(*TUNE, "--kernels", "kernels", "job.py", "2")["built"]
    assert tunes.shipped() == WINNERS, tunes.output
    report = serves.take(tunes).run(*RUN, "--strict", "--kernels", "kernels", "job.py", "1")
    assert report == {"compiled": [], "built": [], "means": pytest.approx([1, 2, 2, 3, 4])}, serves.output


@pytest.mark.gpu
def test_a_ready_made_ops_tiles_are_shipped_for_every_bucket(on_gpu):
    for machine in on_gpu:
        machine.write("""
            weight = torch.ones(768, 4096, device="cuda", dtype=torch.bfloat16)
            with torch.no_grad():
                ys = [disttune.ops.linear(weight[: int(rows)].clone(), weight) for rows in sys.argv[1:]]
            report(means=[y.float().mean().item() for y in ys])
        """)
    tunes, serves = on_gpu
    tunes.run(*TUNE, "--kernels", "kernels", "job.py", "4")
    assert 1 <= len(list(tunes.kernels.glob("product_kernel-*"))) <= 3, "tiles take half of cuBLAS's time here"
    report = serves.take(tunes).run(*RUN, "--strict", "--kernels", "kernels", "job.py", "1", "2", "3")
    assert report == {"compiled": [], "built": [], "means": pytest.approx([4096] * 3)}, serves.output
