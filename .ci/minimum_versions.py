"""Print pip constraints that pin each dependency to the minimum that pyproject.toml declares.

A package that constraints.txt already pins keeps that version.
"""

import re
import tomllib
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
# These extras hold development tools, for which no minimum is declared.
DEVELOPMENT_EXTRAS = ("test", "dev", "benchmarks")


def list_minimum_pins(project: dict, pinned_names: set[str]) -> list[str]:
    """Return `name==minimum` for each runtime requirement that is not in `pinned_names`.

    Args:
        project: The `[project]` table of pyproject.toml.
        pinned_names: Packages whose version is fixed elsewhere.

    Raises:
        ValueError: A runtime requirement does not have the form `name>=version`.
    """
    requirements = list(project["dependencies"])
    for extra, extra_requirements in project["optional-dependencies"].items():
        if extra not in DEVELOPMENT_EXTRAS:
            requirements += extra_requirements

    pins = []
    for requirement in requirements:
        if requirement.startswith(f"{project['name']}["):
            continue
        match = re.fullmatch(r"([\w.-]+)>=([\d.]+)", requirement)
        if match is None:
            raise ValueError(f"Requirement {requirement!r} must have the form name>=version.")
        name, version = match.groups()
        if name not in pinned_names:
            pins.append(f"{name}=={version}")
    return pins


def main() -> None:
    pyproject = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text())
    constraints = (PROJECT_DIRECTORY / "constraints.txt").read_text()
    pinned_names = set(re.findall(r"^([\w.-]+)==", constraints, flags=re.MULTILINE))
    print("\n".join(list_minimum_pins(pyproject["project"], pinned_names)))


if __name__ == "__main__":
    main()
