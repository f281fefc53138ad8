"""The manual, followed as a reader would."""

import re
import shlex

import pytest

from tests.launch.jobs import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def follow(page, folder):
    """Save each Python block under the name in its first line, run each command, and find each quoted output."""
    output, commands = "", []
    for language, body in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            (folder / re.match(r"# (\w+\.py)\n", body)[1]).write_text(body)
        elif language == "text":
            assert body.strip() in output
        elif language != "console":  # the output of a GPU's run
            assert language == "sh"
            for line in body.splitlines():
                if not line.startswith("make "):  # that is how this suite was started
                    output = run_line(line, folder)
                    commands.append(line)
    return commands


def run_line(line, folder):
    status = 1 if "# fails" in line else 0
    return run(["sh", "-c", f"cd {shlex.quote(str(folder))}\n{line}\ntest $? = {status}"])


def test_the_readme(tmp_path):
    assert len(follow(ROOT / "README.md", tmp_path)) >= 3
    assert "model.project" in (tmp_path / "report.html").read_text()


def test_the_guide(tmp_path):
    assert len(follow(ROOT / "docs/guide.md", tmp_path)) >= 10
    shown = run_line("disttune show all.json", tmp_path)
    assert "disttune::linear" in shown
    assert "pinned" in shown
    (tmp_path / "picks.py").write_text(scripts_in("cache-format.md")["picks.py"])
    assert "model.norm" in run_line("python picks.py", tmp_path)


def scripts_in(name):
    """The blocks that are whole programs, which their first line names."""
    text = (ROOT / "docs" / name).read_text()
    return {script: body for body, script in re.findall(r"^```python\n(# (\w+\.py)\n.*?)^```", text, re.M | re.S)}


# How each page says to start its programs, where that isn't with plain python.
LAUNCHERS = {
    "job.py": "mpirun -n 2 python",
    "layer.py": "torchrun --nproc-per-node 2",
    "double.py": "TRITON_INTERPRET=1 disttune tune -n 2",
}
SCRIPTS = {
    script: body
    for name in ("api.md", "distributed.md", "integrations.md", "ops.md", "writing-ops.md")
    for script, body in scripts_in(name).items()
    if script != "test_project.py"  # tests/test_install.py runs it
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_pages_program_runs(script, tmp_path):
    (tmp_path / script).write_text(SCRIPTS[script])
    output = run_line(f"{LAUNCHERS.get(script, 'python')} {script}", tmp_path)
    assert "uses its fallback" not in output and "untuned, because" not in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], path
