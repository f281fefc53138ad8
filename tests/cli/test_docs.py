"""The README and the guide, followed as a reader would."""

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
        else:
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], path
