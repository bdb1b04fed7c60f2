"""The command as a process: imports, pipes and locales."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from headstart import network
from headstart.cli import arguments
from headstart.cli.console import escape_for_terminal
from headstart.core.losses import REGRESSION_LOSSES
from headstart.tables import Settings

COMMAND = [sys.executable, "-m", "headstart"]


def list_imported_modules(*lines):
    script = f"""
import contextlib, sys
from headstart.cli import main
for line in {lines!r}:
    with contextlib.suppress(SystemExit):
        assert main(line.split()) == 0
print(*sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    return set(process.stdout.decode().splitlines()[-1].split())


def test_help_imports_no_numerical_library():
    assert not list_imported_modules("--help", "train --help") & {"numpy", "pandas", "pyarrow"}


def test_commands_import_neither_pytorch_nor_scikit_learn(write_file, orders):
    command_lines = [
        f"{command} -m m -i {write_file(orders)}" for command in ("predict", "evaluate")
    ]
    modules = list_imported_modules("train -i table.csv -o m", *command_lines, "info -m m")
    assert "headstart.tables" in modules
    assert not modules & {"torch", "sklearn"}


def test_flag_choices_match_the_network():
    assert set(arguments.OPTIMIZERS) == set(network.OPTIMIZERS)
    assert set(arguments.ACTIVATIONS) == {"auto", *network.ACTIVATIONS}
    assert set(arguments.LOSSES) == set(REGRESSION_LOSSES)
    for name in arguments.INITIALIZERS:
        Settings(init=name)


def test_pipes_work_under_ascii_locale(orders):
    ascii_environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    options = {"capture_output": True, "check": True, "env": ascii_environment}
    train_command = [*COMMAND, "train", "-i", "-", "--target", "city", "-n", "20", "-o", "m"]
    subprocess.run(train_command, input=orders.to_parquet(), **options)
    predict_command = [*COMMAND, "predict", "-p", "-m", "m", "-i", "-"]
    lines = subprocess.run(
        predict_command, input=orders.to_csv().encode(), **options
    ).stdout.splitlines()
    assert len(lines) == 121
    assert lines[0].decode().endswith("probability_Zürich")


def test_predictions_stream_and_exit_silently_on_broken_pipe(model_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    generator_script = "print('order date,city,note,amount,weight')\nwhile True: print(',,,3000,')"
    with subprocess.Popen([sys.executable, "-c", generator_script], **pipes) as generator:
        pipes["stdin"] = generator.stdout
        with subprocess.Popen(
            [*COMMAND, "predict", "-m", model_path, "-i", "-"], **pipes
        ) as process:
            first_lines = [process.stdout.readline() for _ in range(2)]
            process.stdout.close()
            stderr = process.stderr.read()
        generator.kill()
    assert first_lines == [b"prediction\n", b"Kept\n"]
    assert (process.returncode, stderr) == (141, b"")


def test_redirection_cannot_overwrite_input(run_cli, write_file, orders, model_path, monkeypatch):
    with Path(write_file(orders)).open("r+") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", file)
        assert "would overwrite the input" in run_cli("train -i - -o table.csv").get_error()
        patch.setattr(sys, "stdout", file)
        assert (
            "redirected to the input file"
            in run_cli(f"predict -m {model_path} -i table.csv").get_error()
        )


@pytest.mark.parametrize("line", ["", "fit", "train", "train -i a --unknown"])
def test_usage_error_is_single_line(run_cli, line):
    result = run_cli(line)
    assert result.exit_status == 2
    assert "--help" in result.get_error()


def test_demo_validates_plot_path_before_running(run_cli, monkeypatch):
    paths = []
    demo = SimpleNamespace(run_demo=paths.append)
    monkeypatch.setitem(sys.modules, "headstart.comparison.demo", demo)
    assert "nowhere does not exist" in run_cli("demo --plot nowhere/a.png").get_error()
    assert run_cli("demo").exit_status == 0
    assert paths == [Path("headstart-demo.png")]


def test_control_characters_are_escaped():
    assert escape_for_terminal("é\x1b[2J\nb") == "é\\x1b[2J b"
