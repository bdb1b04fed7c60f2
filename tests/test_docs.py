"""Run the examples of the documentation pages and docstrings, and check the pages' links."""

import doctest
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parent.parent
SOURCE_DIRECTORY = REPOSITORY_ROOT / "src"
CODE_BLOCK_PATTERN = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHELL_COMMAND_PATTERN = re.compile(r"^\$ (.*)", re.MULTILINE)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https?:)([^)#]+)")

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if CODE_BLOCK_PATTERN.search(page.read_text())]
MODULES_WITH_DOCTESTS = [
    ".".join(path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts)
    for path in sorted(SOURCE_DIRECTORY.rglob("*.py"))
    if ">>>" in path.read_text()
]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_page_examples_run(page, tmp_path, monkeypatch):
    """The blocks of one page run in order, in one namespace and an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {"__name__": "example"}
    for language, code in CODE_BLOCK_PATTERN.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for command in SHELL_COMMAND_PATTERN.findall(code):
            subprocess.run(command, shell=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    links = RELATIVE_LINK_PATTERN.findall(page.read_text())
    broken_links = [link for link in links if not (page.parent / link).exists()]
    assert broken_links == []


@pytest.mark.parametrize("module_name", MODULES_WITH_DOCTESTS)
def test_doctests_pass(module_name):
    results = doctest.testmod(import_module(module_name))
    assert results.attempted > 0
    assert results.failed == 0
