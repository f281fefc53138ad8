"""Where the tests find the engines. As a script, it fetches their Python files and tables to there."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

RELEASES = ("vllm==0.26.0", "sglang==0.5.16")  # for torch 2.11, the oldest that disttune supports
FOLDER = Path(sys.prefix, "moe-engines")


def python_path():
    """For a process that needs them. Releases on PYTHONPATH come first."""
    root = Path(__file__).parents[3]
    folders = [root, os.environ.get("PYTHONPATH"), FOLDER, FOLDER.with_name("triton-3.6.0")]  # the Triton that they pin
    return os.pathsep.join(map(str, filter(None, folders)))


def is_found():
    return all(any(Path(folder, name).is_dir() for folder in python_path().split(os.pathsep)) for name in ENGINES)


def fetch():
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12"]
        options += ["--platform=manylinux_2_28_x86_64", "--platform=manylinux_2_34_x86_64"]  # no binary is used
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "--dest", scratch, *RELEASES], check=True)
        for wheel in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                wanted = [name for name in archive.namelist() if name.endswith((".py", ".json", "/METADATA"))]
                archive.extractall(Path(scratch, "files"), wanted)
        Path(scratch, "files").rename(FOLDER)


ENGINES = tuple(release.partition("==")[0] for release in RELEASES)

if __name__ == "__main__":
    fetch()
