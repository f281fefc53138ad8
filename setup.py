"""Ships the top-level csrc/ inside the package, as disttune/csrc/, and the report's assets. See pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["disttune", "disttune.*"]), "disttune.csrc"],
    package_dir={"disttune.csrc": "csrc"},
    package_data={
        "disttune": ["py.typed"],
        "disttune.csrc": ["*.c", "*.cpp", "*.h", "*.cu"],
        "disttune.cli.report": ["assets/*"],
    },
)
