"""Time the commands as whole processes, against equivalent scikit-learn scripts.

    python -m benchmarks.command_line help housing sweep limits xor

`housing` reads housing.csv from the directory in HEADSTART_DATA. To sweep selected cases:

    python -m benchmarks.command_line sweep --cases wide classes
"""

import argparse
import contextlib
import io
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

HEADSTART_COMMAND = [sys.executable, "-m", "headstart"]
MODEL_PATH = "headstart.model"
HELP_REPEATS = 9
XOR_TABLE = "0 0 0\n0 1 1\n1 0 1\n1 1 0\n"
XOR_SEED_COUNT = 100
# Too little memory to process any of the inputs that exceed a limit.
ADDRESS_SPACE_LIMIT_BYTES = 2 * 10**9

# Rows, columns and classes.
CASES = {
    "small": (100, 5, 2),
    "long": (1_000_000, 50, 2),
    "wide": (2_000, 5_000, 2),
    "classes": (20_000, 20, 1_000),
}

# Runs in its own process, because a child process inherits its parent's peak memory.
GENERATE_TABLES_SCRIPT = """
import sys
import numpy as np, pyarrow as pa, pyarrow.csv
LATENT_DIM = 5
MIN_CLUSTER_COUNT = 20
MAX_TEST_ROWS = 10_000
train_count, column_count, class_count = map(int, sys.argv[1:])
rng = np.random.default_rng(0)
projection = rng.normal(size=(LATENT_DIM, column_count)) / 2
centers = rng.normal(size=(max(class_count, MIN_CLUSTER_COUNT), LATENT_DIM))
cluster_std = 1 / 2 if class_count < MIN_CLUSTER_COUNT else 1 / 8
for path, row_count in (("train.csv", train_count), ("test.csv", min(train_count, MAX_TEST_ROWS))):
    clusters = rng.integers(len(centers), size=row_count)
    latents = centers[clusters] + rng.normal(size=(row_count, LATENT_DIM)) * cluster_std
    table = {
        f"x{index}": (latents @ projection[:, index] + rng.normal(size=row_count) / 10).round(4)
        for index in range(column_count)
    }
    table["y"] = np.array([f"c{index}" for index in range(class_count)])[clusters % class_count]
    pyarrow.csv.write_csv(pa.table(table), path, pyarrow.csv.WriteOptions(quoting_style="none"))
"""

SKLEARN_TRAIN_SCRIPT = """
import sys
import joblib, pandas as pd
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
path, target_column, stopping, epochs = sys.argv[1:]
X = pd.read_csv(path)
y = X.pop(target_column)
options = {"random_state": 0, "early_stopping": stopping == "early", "max_iter": int(epochs)}
estimator = MLPClassifier(**options)
if y.dtype.kind == "f":
    estimator = TransformedTargetRegressor(MLPRegressor(**options), transformer=StandardScaler())
preprocessor = make_column_transformer(
    (make_pipeline(SimpleImputer(), StandardScaler()), list(X.select_dtypes("number"))),
    remainder=OneHotEncoder(handle_unknown="ignore"))
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.1, random_state=0)
model = make_pipeline(preprocessor, estimator).fit(X_train, y_train)
joblib.dump(model, "sklearn.model")
print(model.score(X_test, y_test))
"""

SKLEARN_INFERENCE_SCRIPT = """
import sys
import joblib, pandas as pd
command, path = sys.argv[1:]
model = joblib.load("sklearn.model")
X = pd.read_csv(path)
if command == "predict":
    pd.Series(model.predict(X), name="prediction").to_csv(sys.stdout, index=False)
else:
    print(model.score(X, X["y"]))
"""


class ProcessResult(NamedTuple):
    """The wall time, peak resident memory and standard output of one process."""

    seconds: float
    peak_megabytes: float
    stdout: str

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak_megabytes:.0f} MB"


def run_process(*command, expected_status=0, **popen_options):
    """Run a process to completion, and return its `ProcessResult`.

    Args:
        *command: The program and its arguments, each converted with `str`.
        expected_status: Any other exit status ends the benchmark.
        **popen_options: Passed to `subprocess.Popen`.
    """
    with tempfile.TemporaryFile("w+") as stdout_file:
        start_time = time.perf_counter()
        process = subprocess.Popen([*map(str, command)], stdout=stdout_file, **popen_options)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        if process.returncode != expected_status:
            raise SystemExit(
                f"The command ending in {command[-4:]} exited with status {process.returncode}; "
                f"expected {expected_status}."
            )
        stdout_file.seek(0)
        return ProcessResult(seconds, usage.ru_maxrss * 1024 / 1e6, stdout_file.read())


def run_headstart(*arguments, **options):
    """Run `headstart` with `arguments`. `options` are those of `run_process`."""
    return run_process(*HEADSTART_COMMAND, *arguments, **options)


def run_script(source, *arguments):
    """Run the Python code `source` in a new process, with `arguments` in `sys.argv`."""
    return run_process(sys.executable, "-W", "ignore", "-c", source, *arguments)


def benchmark_help():
    """Print the median time of `headstart --help` and of `import numpy`."""
    help_timings = []
    numpy_timings = []
    for _ in range(HELP_REPEATS):
        help_timings.append(run_headstart("--help").seconds)
        numpy_timings.append(run_script("import numpy").seconds)
    help_seconds = statistics.median(help_timings)
    numpy_seconds = statistics.median(numpy_timings)
    print(
        f"--help {help_seconds:.3f} s, import numpy {numpy_seconds:.3f} s: "
        f"{help_seconds / numpy_seconds:.2f} times as long"
    )


def benchmark_housing(table_path, seed_count, sklearn_epochs):
    """Print the training time and the validation R² on California housing.

    Args:
        table_path: The absolute path of housing.csv.
        seed_count: The number of headstart runs.
        sklearn_epochs: scikit-learn's `max_iter`.
    """
    target_column = "median_house_value"
    for seed in range(seed_count):
        result = run_headstart(
            "train", "-i", table_path, "--target", target_column, "-o", MODEL_PATH, "--seed", seed
        )
        score = json.loads(run_headstart("info", "-m", MODEL_PATH, "--json").stdout)["score"]
        print(f"housing, seed {seed}: {result}, R2 {score['value']:.3f}")
    for stopping in ("default", "early"):
        result = run_script(
            SKLEARN_TRAIN_SCRIPT, table_path, target_column, stopping, sklearn_epochs
        )
        r2 = float(result.stdout)
        print(f"housing, scikit-learn, {stopping} stopping: {result}, R2 {r2:.3f}")


def benchmark_xor():
    """Print the number of seeds for which a 2-4-1 network learns XOR."""
    from headstart.cli import main as run_cli

    Path("xor.txt").write_text(XOR_TABLE)
    expected_lines = ["prediction", "0", "1", "1", "0"]
    success_count = 0
    for seed in range(XOR_SEED_COUNT):
        train_command = f"train -i xor.txt -n 3000 -l 2,4,1 -o {MODEL_PATH} --seed {seed}"
        with contextlib.redirect_stdout(io.StringIO()):
            assert run_cli(train_command.split()) == 0
        assert run_cli(["predict", "-m", MODEL_PATH, "-i", "xor.txt", "-o", "out.csv"]) == 0
        success_count += Path("out.csv").read_text().split() == expected_lines
    print(f"XOR: all four rows correct for {success_count} of {XOR_SEED_COUNT} seeds")


def benchmark_shapes(case_names, sklearn_epochs):
    """Print the time and memory of each command on generated tables: headstart | scikit-learn.

    Args:
        case_names: Keys of `CASES`.
        sklearn_epochs: scikit-learn's `max_iter`.
    """
    for case_name in case_names:
        run_script(GENERATE_TABLES_SCRIPT, *CASES[case_name])
        print("{:,} rows, {:,} columns, {:,} classes".format(*CASES[case_name]))

        result = run_headstart("train", "-i", "train.csv", "-o", MODEL_PATH)
        sklearn_result = run_script(SKLEARN_TRAIN_SCRIPT, "train.csv", "y", "early", sklearn_epochs)
        print(f"  train     {result} | {sklearn_result}", flush=True)

        result = run_headstart("predict", "-m", MODEL_PATH, "-i", "train.csv")
        sklearn_result = run_script(SKLEARN_INFERENCE_SCRIPT, "predict", "train.csv")
        print(f"  predict   {result} | {sklearn_result}", flush=True)

        result = run_headstart("evaluate", "-m", MODEL_PATH, "-i", "test.csv", "--json")
        sklearn_result = run_script(SKLEARN_INFERENCE_SCRIPT, "evaluate", "test.csv")
        print(f"  evaluate  {result} | {sklearn_result}", flush=True)

        accuracy = json.loads(result.stdout)["accuracy"]
        print(f"  accuracy  {accuracy:.3f} | {float(sklearn_result.stdout):.3f}")
        print(f"  info      {run_headstart('info', '-m', MODEL_PATH)}")


def benchmark_limits():
    """Print the time and memory that `train` needs to reject inputs that exceed its limits."""

    def limit_address_space():
        resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_LIMIT_BYTES,) * 2)

    # Each file exceeds the documented limit that it is named after.
    Path("columns.csv").write_text(("1," * 20_000 + "1\n") * 100)
    Path("line.csv").write_text("1," * 6_000_000)
    class_rows = "".join(f"{index},c{index // 2}\n" for index in range(20_002))
    Path("classes.csv").write_text("x,y\n" + class_rows)
    with Path("cells.csv").open("w") as file:
        file.writelines(("1," * 99 + "1\n") * 10_000 for _ in range(520))
    with Path("workbook.xlsx").open("wb") as file:
        file.write(b"PK\x03\x04")  # the ZIP signature
        file.truncate(201 * 10**6)
    Path("xor.txt").write_text(XOR_TABLE)

    oversized_files = ("columns.csv", "line.csv", "classes.csv", "cells.csv", "workbook.xlsx")
    for input_arguments in (*oversized_files, "xor.txt -l 2,50000,50000,1"):
        result = run_headstart(
            *f"train -i {input_arguments}".split(),
            expected_status=1,
            preexec_fn=limit_address_space,
            stderr=subprocess.STDOUT,
        )
        print(f"rejected in {result}: {result.stdout.strip()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "benchmarks", nargs="+", choices=["help", "housing", "sweep", "limits", "xor"]
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-epochs", type=int, default=200, help="scikit-learn's max_iter")
    arguments = parser.parse_args()
    housing_path = Path(os.environ.get("HEADSTART_DATA", ".")).resolve() / "housing.csv"
    benchmarks = {
        "help": benchmark_help,
        "housing": partial(benchmark_housing, housing_path, arguments.seeds, arguments.peer_epochs),
        "sweep": partial(benchmark_shapes, arguments.cases, arguments.peer_epochs),
        "limits": benchmark_limits,
        # Last, because it runs in this process and raises the peak memory that children inherit.
        "xor": benchmark_xor,
    }
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name, run_benchmark in benchmarks.items():
            if name in arguments.benchmarks:
                run_benchmark()


if __name__ == "__main__":
    main()
