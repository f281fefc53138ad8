import sys

import pytest

from disttune.cli.job.script import run_script, script_traceback, source_of
from disttune.cli.options import parse_run_options


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(source):
        (tmp_path / "job.py").write_bytes(source)
        run_script(parse_run_options(["job.py", "", "x"], "run"))
        return sys.modules["__main__"]

    return run


def test_it_runs_as_python_would_run_it(run, tmp_path):
    main = run(b"# coding: latin-1\nimport sys\nseen = __name__, __file__, sys.argv[:], sys.path[0], '\xe9'")
    assert main.seen == ("__main__", str(tmp_path / "job.py"), ["job.py", "", "x"], str(tmp_path), "é")


@pytest.mark.parametrize(("name", "file"), [("engine_a.serve", "serve"), ("engine_b", "__main__")])
def test_a_module_runs_as_python_would_run_it(run, tmp_path, name, file):
    (package := tmp_path / name.partition(".")[0]).mkdir()
    (package / "__init__.py").write_text("size = 3")
    source = "import sys\nfrom . import size\nseen = __name__, __spec__.name, sys.argv[:], sys.path[0], size"
    (path := package / f"{file}.py").write_text(source)
    options = parse_run_options(["-m", name, "x"], "run")
    assert source_of(options) == source and package.name not in sys.modules
    run_script(options)
    assert sys.modules["__main__"].seen == ("__main__", f"{package.name}.{file}", [str(path), "x"], str(tmp_path), 3)


@pytest.mark.parametrize("code", [b"", b"0"])
def test_a_clean_exit_is_no_failure(run, code):
    assert run(b"step = 1\nraise SystemExit(%s)\nstep = 2" % code).step == 1


@pytest.mark.parametrize(("source", "kind"), [(b"def (", SyntaxError), (b"1 / 0", ZeroDivisionError)])
def test_a_traceback_starts_in_the_script(run, source, kind):
    with pytest.raises(kind) as caught:
        run(source)
    error = caught.value.with_traceback(caught.tb.tb_next.tb_next)  # less this test and its fixture
    (place,) = [line for line in script_traceback(error).splitlines() if line.startswith("  File ")]
    assert 'job.py", line 1' in place
