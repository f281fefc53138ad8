from importlib import metadata

import pytest

from disttune.cli import main
from disttune.cli.options import parse_tune_options


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("job.py", "job", "-odd.py"):
        (tmp_path / name).touch()


def parse(*arguments):
    return parse_tune_options(arguments, "tune")


def test_defaults():
    options = parse("job.py")
    assert (options.cache, options.strategy, options.timeout) == ("disttune-cache.json", "parallel", 600)
    assert (options.ranks, options.pp, options.skip) == (1, 1, [])
    assert options.budget is options.tp is options.isolate is options.backend is None
    assert not options.retune and not options.quiet


def test_every_option():
    flags = "--cache c.json --strategy Merge --budget 1.5 --tp 2 --pp=3 --timeout 9 --isolate 0.5 --backend gloo"
    flags += " --skip a --skip b --retune --quiet -n6 --no-triton --gpus own --kernels /srv/kernels/"
    flags += " --misses a.jsonl --misses b.jsonl --no-flashinfer --max-trials 7 --check-all --all-output"
    assert vars(parse(*flags.split(), "job.py")) == {
        "script": "job.py", "script_arguments": [], "flags": flags.split(), "cache": "c.json", "strategy": "merge",
        "budget": 1.5, "tp": 2, "pp": 3, "timeout": 9, "isolate": 0.5, "backend": "gloo", "skip": ["a", "b"],
        "retune": True, "quiet": True, "ranks": 6, "triton": False, "path": "job.py", "gpus": "own",
        "kernels": "/srv/kernels", "misses": ["a.jsonl", "b.jsonl"], "max_trials": 7, "flashinfer": False,
        "check_all": True, "all_output": True, "misplaced": [],
    }  # fmt: skip


@pytest.mark.parametrize("before", [[], ["--"], ["--quiet"], ["--skip", "job.py", "--"]], ids=str)
@pytest.mark.parametrize(
    "arguments", [["--"], ["--", "--", "x"], ["-n", "3"], ["", ""], ["-h"], ["--retune", "--", "--cache"]], ids=str
)
def test_all_that_follows_the_script_is_its_own(before, arguments):
    options = parse(*before, "job.py", *arguments)
    assert (options.script, options.script_arguments) == ("job.py", arguments)
    assert (options.ranks, options.retune) == (1, False)


@pytest.mark.parametrize("arguments", [[], ["--", "x"], ["a", "--", "--"], ["-n", "3"], ["-m", "x", "-h"]], ids=str)
def test_all_that_follows_a_module_is_its_own(arguments):
    options = parse("--quiet", "-m", "job", *arguments)
    assert (options.script, options.path, options.script_arguments) == ("job", None, arguments)
    assert (options.flags, options.ranks) == (["--quiet"], 1)


@pytest.mark.parametrize("start", ["#!/usr/bin/env python3", "#!/bin/sh\n'''exec' '/a b/python' \"$0\""])
def test_a_command_on_path_is_found_beside_a_folder_of_its_name(tmp_path, monkeypatch, start):
    for name in ("bin", "engine"):
        (tmp_path / name).mkdir()
    (command := tmp_path / "bin" / "engine").write_text(start)
    command.chmod(0o755)
    monkeypatch.setenv("PATH", str(command.parent))
    assert parse("engine", "serve").path == str(command)


def test_a_script_whose_name_looks_like_an_option():
    assert parse("--", "-odd.py").script == "-odd.py"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "no command"),
        ("polish", "unknown command 'polish'"),
        ("shwo", "Did you mean show? (see"),
        ("job.py", "Did you mean disttune tune job.py?"),
        ("tune --budgt 5 job.py", "Did you mean --budget?"),
        ("tune --strategy paralel job.py", "Did you mean parallel?"),
        ("export --fromat=json", "Did you mean --format?"),
        ("show", "disttune-cache.json"),
        ("tune", "no script to run"),
        ("tune gone.py", "gone.py: no such script"),
        ("tune \x1b[2J.py", "\\x1b[2J.py: no such script"),
        ("tune -m", "-m needs the name of a module"),
        ("tune -m gone.main", "gone.main: no such module"),
        ("run -m .job", ".job: no such module"),
        ("tune sh job.py", "isn't a Python script"),
        ("tune .", "is a folder"),
        ("tune --cache job.py job.py", "--cache needs"),
        ("tune --cache ./job job", "--cache needs"),
        ("tune --cache= job.py", "--cache needs"),
        ("tune --strategy best job.py", "invalid choice: 'best'"),
        ("tune --budget -1 job.py", "--budget"),
        ("tune --budget nan job.py", "--budget"),
        ("tune --max-trials 0 job.py", "--max-trials"),
        ("tune --timeout 0 job.py", "--timeout"),
        ("tune --isolate inf job.py", "--isolate"),
        ("tune --tp 1.5 job.py", "isn't an int"),
        ("tune -n 0 job.py", "isn't an int from 1 up"),
        ("tune --re job.py", "unrecognized arguments: --re"),
    ],
)
def test_misuse_gets_one_line(capsys, line, complaint):
    assert main(line.split()) == 2
    output, errors = capsys.readouterr()
    assert not output and errors.startswith("disttune: ") and errors.count("\n") == 1
    assert complaint in errors


@pytest.mark.parametrize("arguments", [["--version"], ["tune", "--version"]])
def test_the_version(capsys, arguments):
    assert main(arguments) == 0
    assert capsys.readouterr().out == f"disttune {metadata.version('disttune')}\n"


def test_our_options_are_noticed_after_the_script():
    line = "--tp 2 job.py --tp 2 --budget=5 --size 3 --retune -h --budget 6 -- --quiet"
    assert parse(*line.split()).misplaced == ["--budget", "--retune"]


def test_n_is_refused_under_a_launcher(capsys, monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert main(["tune", "-n", "2", "job.py"]) == 2
    assert "torchrun has started 4 already" in capsys.readouterr().err
