"""Reproduce the comparison in IDEAL's paper: `he`, `ideal` and `auto` on its architectures.

    python -m benchmarks.published [--out published.png] [--idx MNIST=DIRECTORY ...]

Each directory contains the four IDX files of an MNIST-like data set. The SMS messages are included
if HEADSTART_DATA is set.
"""

import argparse
import math
import os
from functools import partial

import torch
from matplotlib.figure import Figure
from torch import nn

import headstart
from benchmarks import data
from benchmarks.cases import make_table_mlp
from benchmarks.models import RecurrentClassifier
from benchmarks.reporting import print_header, print_row

METHODS = ["he", "ideal", "auto"]
HIDDEN_SIZES_BY_TABLE = {
    "iris": [10],
    "wine": [10],
    "breast cancer": [10],
    "digits": [10],
    "diabetes": [10] * 3,
    "california": [10] * 3,
}
TABLE_OPTIONS = {"steps": 300}
IMAGE_OPTIONS = {"steps": 100, "lr": 1e-3}
SEQUENCE_OPTIONS = {"steps": 60, "lr": 1e-3, "batch_size": 32}
TEST_IMAGE_COUNT = 1000
TEST_MESSAGE_COUNT = 300
PLOT_COLUMN_COUNT = 3


def make_five_filter_cnn(class_count):
    """Build the paper's convolutional network, for inputs of shape `(batch, 1, 28, 28)`."""
    return nn.Sequential(
        nn.Conv2d(1, 5, 5), nn.ReLU(), nn.Flatten(), nn.Linear(5 * 24 * 24, class_count)
    )


def generate_experiments(image_directories):
    """Yield each experiment's name, data split, model factory and options for `compare`.

    Args:
        image_directories: Maps the name of each image data set to the directory of its IDX files.
    """
    for name, hidden_sizes in HIDDEN_SIZES_BY_TABLE.items():
        make_model = partial(make_table_mlp, name, hidden_sizes)
        yield name, data.load_encoded_table(name), make_model, TABLE_OPTIONS

    for name, directory in image_directories.items():
        split = data.load_images(directory, test_count=TEST_IMAGE_COUNT)
        _, _, y_train, _ = split
        yield name, split, partial(make_five_filter_cnn, int(y_train.max()) + 1), IMAGE_OPTIONS

    make_rnn = partial(RecurrentClassifier, nn.RNN, hidden_size=256, num_layers=2)
    split = data.make_distribution_sequences(sample_count=1200)
    make_model = partial(make_rnn, input_size=10, class_count=3)
    yield "three distributions", split, make_model, SEQUENCE_OPTIONS

    if "HEADSTART_DATA" in os.environ:
        X_train, X_test, y_train, y_test = data.load_sms_token_ids(sequence_length=20)
        split = (X_train, X_test[:TEST_MESSAGE_COUNT], y_train, y_test[:TEST_MESSAGE_COUNT])
        make_model = partial(
            make_rnn, input_size=32, class_count=2, vocabulary_size=data.VOCABULARY_SIZE
        )
        yield "SMS spam", split, make_model, SEQUENCE_OPTIONS


def save_plot(comparisons, output_path):
    """Save one panel for each item of `comparisons`, a dict from title to `Comparison`."""
    plot_row_count = math.ceil(len(comparisons) / PLOT_COLUMN_COUNT)
    figure = Figure(figsize=(11, 2.7 * plot_row_count), layout="constrained")
    for index, (name, comparison) in enumerate(comparisons.items(), start=1):
        comparison.draw(figure.add_subplot(plot_row_count, PLOT_COLUMN_COUNT, index, title=name))
    figure.axes[0].legend(frameon=False)
    figure.supylabel("test error: mean and 95% confidence interval")
    figure.savefig(output_path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="published.png")
    parser.add_argument("--idx", nargs="*", default=[], metavar="NAME=DIRECTORY")
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    image_directories = {"Fashion-MNIST": data.FASHION_MNIST_DIRECTORY}
    image_directories.update(assignment.split("=", 1) for assignment in arguments.idx)

    comparisons = {}
    print_header("Data set", *METHODS)
    for name, split, make_model, options in generate_experiments(image_directories):
        X_train, X_test, y_train, y_test = split
        comparisons[name] = headstart.compare(
            make_model,
            (X_train, y_train),
            (X_test, y_test),
            METHODS,
            repeats=arguments.repeats,
            **options,
        )
        mean_errors = comparisons[name].to_frame().groupby(["method", "step"])["error"].mean()
        curves = (mean_errors[method] for method in METHODS)
        print_row(name, *(f"{curve.iloc[0]:.3f} → {curve.iloc[-1]:.3f}" for curve in curves))
    save_plot(comparisons, arguments.out)


if __name__ == "__main__":
    main()
