"""Test error directly after each initialization, compared with the reference implementations.

python -m benchmarks.step_zero
"""

from functools import partial
from statistics import geometric_mean, mean

from benchmarks import data
from benchmarks.cases import make_table_mlp
from benchmarks.reporting import print_header, print_row
from headstart.comparison.training import RunConfig, Trainer

METHODS = ("auto", "ideal", "swim", "head", "lsuv")
SPLIT_COUNT = 10
# Table, hidden layer sizes, and the test errors of IDEAL's and SWIM's reference code on one split.
REFERENCE_RESULTS = [
    ("iris", [10], 0.50, 0.053),
    ("wine", [10], 0.24, 0.022),
    ("breast cancer", [10], 0.37, 0.042),
    ("digits", [10], 0.27, 0.23),
    ("diabetes", [10] * 3, 0.57, 0.51),
    ("california", [10] * 3, 0.38, 0.58),
    ("letter", [256] * 2, 0.92, 0.26),
    ("satimage", [256] * 2, 0.79, 0.13),
    ("california", [256] * 2, 0.29, 0.34),
]


def measure_initial_errors(table_name, hidden_sizes, seed):
    """Return the test error at step 0 for each of `METHODS`.

    Args:
        table_name: A key of `table_data.TABLE_LOADERS`.
        hidden_sizes: The size of each hidden layer.
        seed: Seeds the split and the initialization.
    """
    X_train, X_test, y_train, y_test = data.load_encoded_table(table_name, seed)
    make_model = partial(make_table_mlp, table_name, hidden_sizes)
    trainer = Trainer(make_model, (X_train, y_train), (X_test, y_test))
    return [
        trainer.train_model(RunConfig(method, "adamw", lr=1.0, steps=0), seed, [0])[0].error
        for method in METHODS
    ]


def compute_column_statistic(statistic, rows):
    """Apply the function `statistic` to each column of the list of lists `rows`."""
    return [statistic(column) for column in zip(*rows, strict=True)]


def main():
    print_header("Data set, hidden layers", "IDEAL's code", "SWIM's code", *METHODS)
    error_rows = []
    for table_name, hidden_sizes, *reference_errors in REFERENCE_RESULTS:
        errors_by_split = [
            measure_initial_errors(table_name, hidden_sizes, seed) for seed in range(SPLIT_COUNT)
        ]
        errors = [*reference_errors, *compute_column_statistic(mean, errors_by_split)]
        error_rows.append(errors)
        label = f"{table_name}, {'-'.join(map(str, hidden_sizes))}"
        print_row(label, *(f"{error:.3f}" for error in errors))
    geometric_means = compute_column_statistic(geometric_mean, error_rows)
    print_row("Geometric mean", *(f"{error:.3f}" for error in geometric_means))


if __name__ == "__main__":
    main()
