import errno
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from headstart.tables import TableModel

XOR = "0 0 0\n0 1 1\n1 0 1\n1 1 0\n"


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-n 3000 -l 2,4,1",
        "-n 3000 -l 2,4,1 --activation sigmoid --init uniform --optimizer gd",
    ],
)
def test_xor_is_learned(run_cli, write_file, flags):
    result = run_cli(f"train -i {write_file(XOR)} -o m {flags}")
    assert "Training accuracy: 1.0000 on 4 rows, no validation split" in result.stdout
    assert run_cli("predict -m m -i table.csv").stdout == "prediction\n0\n1\n1\n0\n"


def test_logical_and_needs_no_hidden_layer(run_cli, write_file):
    table = write_file("0 0 0\n0 1 0\n1 0 0\n1 1 1\n")
    assert "Network: 2-1, 3 parameters" in run_cli(f"train -i {table} -l 2,1 -o m").stdout
    assert run_cli(f"predict -m m -i {table}").stdout == "prediction\n0\n0\n0\n1\n"


def test_summary_lists_rows_task_and_column_types(run_cli, write_file, orders):
    table = orders.assign(site="A", code=np.arange(120) % 3 + 1000)
    table.loc[:2, "status"] = None
    result = run_cli(
        f"train -i {write_file(table)} --target Status --ignore note --text code -n 20"
    )
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    for prefix in [
        "Rows: 117",
        "Target: status",
        "Task: classification, 2 classes: 'Kept', 'Returned'",
        "order date date",
        "city category",
        "code category",
        "amount number",
        "site left out constant",
        "note left out by --ignore",
        "Validation accuracy: ",
        "Nothing was saved",
    ]:
        assert any(line.startswith(prefix) for line in lines), prefix
    assert "majority-class baseline" in result.stdout
    assert "dropped 3 rows with a missing target" in result.stderr
    assert [path.name for path in Path().iterdir()] == ["table.csv"]


def test_progress_shows_only_on_a_terminal(run_cli, write_file, monkeypatch):
    assert not run_cli(f"train -i {write_file(XOR)} -n 5").stderr
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "5/5" in run_cli("train -i table.csv -n 5").stderr


def test_quiet_prints_only_the_result(run_cli, write_file):
    result = run_cli(f"train -i {write_file(XOR)} -n 5 -o m --quiet")
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["Training", "Saved"]
    assert not result.stderr


@pytest.mark.parametrize(
    ("flags", "optimizer"), [("", "auto"), ("-a 0.1", "gd"), ("-a 0.1 --optimizer adam", "adam")]
)
def test_learning_rate_alone_selects_gradient_descent(run_cli, write_file, flags, optimizer):
    run_cli(f"train -i {write_file(XOR)} -n 5 -o m {flags}")
    assert TableModel.load("m").settings.optimizer == optimizer


def test_plot_and_gradient_check(run_cli, write_file):
    result = run_cli(f"train -i {write_file(XOR)} -n 20 -l 2,4,1 --plot loss.png --check-gradient")
    assert "Gradient check passed" in result.stdout
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def test_failed_gradient_check_stops_training(run_cli, write_file, monkeypatch):
    monkeypatch.setattr(TableModel, "check_gradient", lambda self, data: 0.3)
    assert (
        "gradient check failed"
        in run_cli(f"train -i {write_file(XOR)} -o m --check-gradient").get_error()
    )
    assert not Path("m").exists()


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", "", "is empty"),
        (XOR, "-l 3,4,1", "2"),
        (XOR, "-l 2,4,5", "5"),
        (XOR, "-l 2,0,1", "positive"),
        (XOR, "-l 2,1000000,1000000,1", "memory"),
        (XOR, "-n 0", "positive"),
        (XOR, "-n 99999999999", "at most 10,000,000"),
        (XOR, "-a -1", "positive"),
        (XOR, "-a nan", "positive"),
        (XOR, "--target price", "'price' is not a column"),
        (XOR, "--encoding hex", "not an encoding"),
        ("x,y\n1,a\n2,a\n3,A\n", "", "one"),
        ("x,y\n1,0\n2,0\n3,0\n", "--task regression", "one"),
        ("x,y\n1,\n2,\n", "", "has no values"),
        ("x,y\n1,a\n2,b\n", "--task regression", "'a' is not a number"),
    ],
)
def test_cli_error_is_single_line(run_cli, write_file, content, flags, message):
    assert message in run_cli(f"train -i {write_file(content)} -o m {flags}").get_error()
    assert not Path("m").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o table.csv", "would overwrite the input"),
        ("-o symbolic", "would overwrite the input"),
        ("-o hard", "would overwrite the input"),
        ("-o m.png --plot ./m.png", "would overwrite the model"),
        ("-o nowhere/m", "directory nowhere does not exist"),
        ("-o .", "requires a file name"),
        ("-o pipe", "not a regular file"),
        ("--plot loss.txt", "must end in"),
    ],
)
def test_output_paths_are_validated_before_reading(run_cli, write_file, flags, message):
    Path("symbolic").symlink_to(write_file(""))
    Path("hard").hardlink_to("table.csv")
    os.mkfifo("pipe")
    assert message in run_cli(f"train -i table.csv {flags}").get_error()


@pytest.mark.parametrize("exception", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_failed_save_preserves_existing_model(run_cli, write_file, monkeypatch, exception):
    def raise_exception(*_):
        raise exception

    write_file("old", "m")
    monkeypatch.setattr(os, "fsync", raise_exception)
    result = run_cli(f"train -i {write_file(XOR)} -n 5 -o m")
    assert result.exit_status == (1 if isinstance(exception, OSError) else 130)
    assert result.stderr in ("headstart: interrupted\n", "headstart: error: m: No space left\n")
    assert Path("m").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["m", "table.csv"]


def test_file_format_does_not_change_the_model(run_cli, write_file, orders):
    write_file(orders, "clean.csv")
    write_file(
        "Orders\n\n" + orders.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    )
    predictions = []
    for table in ("clean.csv", "table.csv"):
        run_cli(f"train -i {table} -n 20 -o m")
        predictions.append(run_cli("predict -m m -i clean.csv --probabilities").parse_csv())
    pd.testing.assert_frame_equal(*predictions, check_exact=True)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_extreme_scales_are_learned(run_cli, write_file, scale):
    x = np.random.default_rng(0).normal(size=200)
    run_cli(
        "train --n-estimators 1 -o m -i",
        write_file(pd.DataFrame({"x": x * scale, "y": 2 * x * scale})),
    )
    predicted = run_cli("predict -m m -i table.csv").parse_csv()["prediction"].astype(float) / scale
    assert np.median(np.abs(predicted - 2 * x)) < 0.1


def test_training_that_fails_to_beat_the_baseline_warns(run_cli, write_file):
    result = run_cli(f"train -i {write_file(XOR)} -l 2,4,1 -n 3000 -a 10 --quiet")
    assert "warning: the training accuracy, 0.5000, is no better than the constant" in result.stderr


def test_sigterm_leaves_no_partial_file(run_cli, write_file, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    result = run_cli(f"train -i {write_file(XOR)} -n 5 -o m")
    assert (result.exit_status, result.stderr) == (143, "headstart: terminated\n")
    assert [path.name for path in Path().iterdir()] == ["table.csv"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
