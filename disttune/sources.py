"""The kernels that ship as source."""

from pathlib import Path


def source_path(name: str) -> Path:
    """A file of `csrc/`: inside the package once installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    for folder in (package, package.parent):
        if (path := folder / "csrc" / name).is_file():
            return path
    raise FileNotFoundError(f"csrc/{name} is missing from {package}")
