"""Time `initialize` and `compare` at extreme shapes, against other packages and training steps.

    python -m benchmarks.sweep [shapes] [families] [loaders] [compare] [imports]

The inputs are synthetic, and nothing was tuned on them.
"""

import subprocess
import sys
import time
import timeit
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import headstart
from benchmarks import models
from benchmarks.reporting import print_header, print_row
from headstart.methods import METHODS

# Rows, columns and classes.
SHAPES = [(100, 5, 2), (20_000, 50, 10), (1_000_000, 5, 2), (5000, 5000, 2), (20_000, 50, 1000)]
# The model factory and the shape of one sample.
FAMILIES = {
    "256-256": (partial(models.make_mlp, 16, 256, 256, 26), (16,)),
    "CNN": (models.make_cnn, (1, 28, 28)),
    "ResNet": (models.make_resnet, (1, 28, 28)),
    "transformer": (models.VisionTransformer, (1, 28, 28)),
    "LSTM": (partial(models.RecurrentClassifier, nn.LSTM, 20, 128, 10), (30, 20)),
}
FAMILY_SAMPLE_COUNT = 10_000

BATCH_SIZE = 128
WARMUP_STEPS = 9
MAX_TIMING_REPEATS = 5
TIMING_BUDGET_SECONDS = 0.4
INFORMATIVE_FEATURE_COUNT = 5
# The other packages use every row that they get, so they get as many as our methods fit on.
LSUV_ROW_COUNT = 2039
SWIM_ROW_COUNT = 4096

STREAM_BATCH_SIZE = 250
STREAM_ROW_COUNTS = (10_000, 100_000, 1_000_000)
STREAM_SCRIPT = """
import re, headstart
from benchmarks.models import make_mlp
from benchmarks.reporting import print_row
from benchmarks.sweep import STREAM_BATCH_SIZE, BatchStream
headstart.initialize(make_mlp(50, 8, 10), BatchStream(STREAM_BATCH_SIZE))  # warm-up
report = headstart.initialize(make_mlp(50, 256, 256, 10), BatchStream({row_count}))
peak_kilobytes = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print_row({row_count}, report.seconds, int(peak_kilobytes) // 1024)
"""

COMPARE_ROW_COUNTS = (100, 1_000_000)
COMPARE_STEPS = 300
COMPARE_REPEATS = 2


def measure_min_seconds(function, *argument_factories):
    """Return the shortest time of up to `MAX_TIMING_REPEATS` calls of `function`.

    Args:
        function: The callable to time.
        *argument_factories: Each builds one positional argument, untimed, before every call.
    """
    timings = []
    while len(timings) < MAX_TIMING_REPEATS and sum(timings) < TIMING_BUDGET_SECONDS:
        arguments = [make_argument() for make_argument in argument_factories]
        timings.append(timeit.timeit(partial(function, *arguments), number=1))
    return min(timings)


def make_synthetic_data(row_count, sample_shape, class_count):
    """Return Gaussian `X` of shape `(row_count, *sample_shape)` and linearly separable labels."""
    X = torch.randn(row_count, *sample_shape)
    informative_features = X.flatten(1)[:, :INFORMATIVE_FEATURE_COUNT]
    logits = informative_features @ torch.randn(INFORMATIVE_FEATURE_COUNT, class_count)
    return X, logits.argmax(1)


def measure_initializer_seconds(make_model, X, y):
    """Return the seconds of each of `METHODS` on tensors, then of "auto" on a `DataLoader`."""

    def measure_seconds(*data, **options):
        return measure_min_seconds(
            lambda model: headstart.initialize(model, *data, **options), make_model
        )

    timings = [measure_seconds(X, y, method=method) for method in METHODS]
    timings.append(measure_seconds(DataLoader(TensorDataset(X, y), BATCH_SIZE, shuffle=True)))
    return timings


def measure_step_seconds(make_model, X, y, steps=48):
    """Return the mean seconds of `steps` AdamW steps of a new model on batches of `(X, y)`."""
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def run_step():
        row_indices = torch.randint(len(X), (BATCH_SIZE,))
        optimizer.zero_grad()
        functional.cross_entropy(model(X[row_indices]), y[row_indices]).backward()
        optimizer.step()

    timeit.timeit(run_step, number=WARMUP_STEPS)
    return timeit.timeit(run_step, number=steps) / steps


def benchmark_shapes():
    """Print the seconds of each initializer on a 256-256 network, for each of `SHAPES`."""
    import lsuv
    from sklearn.pipeline import make_pipeline
    from swimnetworks import Dense, Linear

    def fit_swimnetworks(X, y, class_count):
        hidden_layers = [
            Dense(layer_width=256, activation="relu", parameter_sampler="relu") for _ in range(2)
        ]
        network = make_pipeline(*hidden_layers, Linear(regularization_scale=1e-8))
        network.fit(X.numpy(), functional.one_hot(y, class_count).double().numpy())

    print_header(
        "Rows × columns, classes", *METHODS, "auto, loader", "lsuv package", "swimnetworks"
    )
    for row_count, column_count, class_count in SHAPES:
        X, y = make_synthetic_data(row_count, (column_count,), class_count)
        make_model = partial(models.make_mlp, column_count, 256, 256, class_count)
        run_lsuv = partial(lsuv.lsuv_with_singlebatch, data=X[:LSUV_ROW_COUNT], verbose=False)
        run_swim = partial(fit_swimnetworks, X[:SWIM_ROW_COUNT], y[:SWIM_ROW_COUNT], class_count)
        print_row(
            f"{row_count:,} × {column_count:,}, {class_count:,}",
            *measure_initializer_seconds(make_model, X, y),
            measure_min_seconds(run_lsuv, make_model),
            measure_min_seconds(run_swim),
        )


def benchmark_families():
    """Print the cost of each initializer in AdamW steps, for each of `FAMILIES`."""
    print_header("Model", "AdamW step, ms", *METHODS, "auto, loader")
    for name, (make_model, sample_shape) in FAMILIES.items():
        X, y = make_synthetic_data(FAMILY_SAMPLE_COUNT, sample_shape, class_count=10)
        step_seconds = measure_step_seconds(make_model, X, y)
        timings = measure_initializer_seconds(make_model, X, y)
        print_row(
            name, 1000 * step_seconds, *(round(seconds / step_seconds) for seconds in timings)
        )


class BatchStream:
    """A sized iterable of `row_count` rows that allocates each batch on demand.

    It holds one batch, so the peak memory is that of its consumer.
    """

    def __init__(self, row_count):
        self.batch_count = row_count // STREAM_BATCH_SIZE

    def __len__(self):
        return self.batch_count

    def __iter__(self):
        X, y = make_synthetic_data(STREAM_BATCH_SIZE, (50,), class_count=10)
        return ((X.clone(), y) for _ in range(self.batch_count))


def benchmark_loaders():
    """Print the seconds and peak memory of "auto" on streams, each in a new process. Linux only."""
    print_header("Rows", "seconds", "peak MB")
    for row_count in STREAM_ROW_COUNTS:
        script = STREAM_SCRIPT.format(row_count=row_count)
        subprocess.run([sys.executable, "-c", script], check=True)


def benchmark_compare():
    """Print the seconds of `compare`, and of as many steps in a plain training loop."""
    print_header("Rows", "compare, s", "the same steps in a plain loop, s")
    make_model = partial(models.make_mlp, 50, 256, 256, 10)
    for row_count in COMPARE_ROW_COUNTS:
        X, y = make_synthetic_data(row_count, (50,), class_count=10)
        test_data = (X[:100], y[:100])
        start_time = time.perf_counter()
        headstart.compare(
            make_model, (X, y), test_data, ["default"], steps=COMPARE_STEPS, repeats=COMPARE_REPEATS
        )
        compare_seconds = time.perf_counter() - start_time
        step_seconds = measure_step_seconds(make_model, X, y, COMPARE_STEPS)
        print_row(row_count, compare_seconds, COMPARE_REPEATS * COMPARE_STEPS * step_seconds)


def benchmark_imports():
    """Print the seconds of a process that imports NumPy, and of one that imports headstart."""
    print_header("Import", "seconds")
    for module_name in ("numpy", "headstart"):
        run_import = partial(subprocess.run, [sys.executable, "-c", f"import {module_name}"])
        print_row(module_name, measure_min_seconds(run_import))


BENCHMARKS = {
    "shapes": benchmark_shapes,
    "families": benchmark_families,
    "loaders": benchmark_loaders,
    "compare": benchmark_compare,
    "imports": benchmark_imports,
}


def main():
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    # A warm-up call keeps lazy imports out of the timings.
    headstart.initialize(models.make_mlp(5, 8, 2), *make_synthetic_data(100, (5,), class_count=2))
    selected_names = sys.argv[1:] or BENCHMARKS
    for name, run_benchmark in BENCHMARKS.items():
        if name in selected_names:
            run_benchmark()
            print(flush=True)


if __name__ == "__main__":
    main()
