"""Run the scripts in examples/. The integration tests run those that need a framework."""

import runpy
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
FRAMEWORK_PREFIXES = ("lightning_", "transformers_", "torchrun_")
STANDALONE_SCRIPTS = [
    script
    for script in sorted(EXAMPLES_DIRECTORY.glob("*.py"))
    if not script.name.startswith(FRAMEWORK_PREFIXES)
]


@pytest.mark.parametrize("script", STANDALONE_SCRIPTS, ids=lambda script: script.name)
def test_example_runs_and_prints_output(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [script.name])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
