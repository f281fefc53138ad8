"""The doctor's checks, and the process that runs them, on machines made of stand-in modules and tools."""

import signal
import sys
from contextlib import closing

import pytest
import torch

from disttune.cli import main
from disttune.cli.doctor import checks
from disttune.cli.doctor.probe import Probe
from disttune.comm.launcher import Launch
from tests.cli.files.bad_files import BAD
from tests.cli.job.commands import assert_gone


def put_on_path(monkeypatch, folder, name, text):
    (folder / name).write_text(f"#!/bin/sh\necho '{text}'\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


def test_a_check_that_hangs_is_killed_and_the_next_gets_a_new_process(tmp_path, monkeypatch):
    pid = tmp_path / "pid"
    (tmp_path / "torch.py").write_text(
        f"import os, time\nopen({str(pid)!r}, 'w').write(str(os.getpid()))\ntime.sleep(600)"
    )
    (tmp_path / "triton.py").write_text("import os\nprint('{noise')\n__version__ = os.environ.get('PMI_RANK', 'no')")
    monkeypatch.setattr("sys.path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("PMI_RANK", "0")
    with closing(Probe(Launch("MPICH"), 120)) as probe:
        assert probe.run("triton") == {"version": "no"}  # it doesn't inherit the rank's place in the job
        probe._limit_s = 1.0
        assert probe.run("torch") == {"error": "it didn't finish within 1 s"}
        assert_gone([int(pid.read_text())])
        probe._limit_s = 120
        assert "version" in probe.run("python")


@pytest.mark.parametrize(
    ("text", "family", "version"),
    [
        ("mpirun (Open MPI) 4.1.6", "Open MPI", "4.1.6"),
        ("mpiexec (OpenRTE) 4.1.2", "Open MPI", "4.1.2"),
        ("HYDRA build details:\n    Version:  5.0.2", "MPICH", "5.0.2"),
        ("something else 1.0", None, ""),
    ],
)
def test_the_mpirun_on_path_is_recognised(tmp_path, monkeypatch, text, family, version):
    put_on_path(monkeypatch, tmp_path, "mpirun", text)
    assert checks.run_check("mpirun", 0) == {"path": str(tmp_path / "mpirun"), "family": family, "version": version}


def test_gpus_that_torch_doesnt_see_are_counted(tmp_path, monkeypatch):
    put_on_path(monkeypatch, tmp_path, "nvidia-smi", "GPU 0: H100 (UUID: GPU-a)\nGPU 1: H100 (UUID: GPU-b)")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert checks.run_check("gpu", 0) == {"on_host": 2, "why": None}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_cache_gets_one_line_with_the_cause(tmp_path, monkeypatch, cause):
    BAD[cause](tmp_path / "c.json")
    monkeypatch.setenv("DISTTUNE_CACHE", str(tmp_path / "c.json"))
    (line,) = checks.run_check("cache", 0)["error"].splitlines()
    assert line.startswith(str(tmp_path / "c.json"))
    assert cause in line


def test_alone_it_reports_variables_that_make_no_sense_and_goes_on(tmp_path, monkeypatch, capfd):
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so: no such file')")
    monkeypatch.setattr("sys.path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("RANK", "first")
    monkeypatch.setenv("WORLD_SIZE", "2")
    handler = signal.getsignal(signal.SIGINT)
    assert main(["doctor"]) == 1
    output = capfd.readouterr().out
    assert "problem: the launcher's variable RANK should be a number, but is 'first'" in output
    assert "problem: torch can't be imported: OSError: libtorch.so: no such file" in output
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("arguments", [["--timeout", "0"], ["--timeout", "nan"], ["extra"]])
def test_bad_options_get_one_line(arguments, capsys):
    assert main(["doctor", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert arguments[-1] in line
