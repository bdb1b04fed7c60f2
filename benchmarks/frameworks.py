"""The cost of `initialize` through each framework callback, and on several processes.

python -m benchmarks.frameworks callbacks
python -m benchmarks.frameworks ranks       # reads Linux's byte counter of the loopback interface
"""

import argparse
import logging
import re
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import mean, median, stdev
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from sklearn.datasets import make_classification
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import headstart
from benchmarks import data, models
from benchmarks.frameworks_ranks import run_on_ranks
from benchmarks.reporting import print_header, print_row

BATCH_SIZE = 128
SEEDS = range(7)
TEST_ROW_COUNT = 2000
MAX_INFORMATIVE_FEATURES = 20
# The world size, and the number of rows on all ranks together.
TRAFFIC_CASES = ((2, 10**4), (2, 10**5), (2, 10**6), (4, 10**5), (8, 10**5), (16, 10**5))


def make_synthetic_split(row_count, column_count, class_count):
    """Return `(X_train, X_test, y_train, y_test)`, with `row_count` training rows."""
    # With few rows per class, the classes must be well separated to be learnable.
    options = {"n_clusters_per_class": 1, "class_sep": 3} if class_count > 2 else {}
    X, y = make_classification(
        row_count + TEST_ROW_COUNT,
        column_count,
        n_informative=min(column_count, MAX_INFORMATIVE_FEATURES),
        n_redundant=0,
        n_classes=class_count,
        random_state=0,
        **options,
    )
    X = X.astype("float32")
    return X[:row_count], X[row_count:], y[:row_count], y[row_count:]


def make_mlp_case(row_count, column_count, class_count):
    """Return the data loading function and the model factory for a synthetic table."""
    load_data = partial(make_synthetic_split, row_count, column_count, class_count)
    make_model = partial(models.make_mlp, column_count, 256, 256, class_count)
    return load_data, make_model


CASES = {
    "100 × 5, 2 classes": make_mlp_case(100, 5, 2),
    "1,000,000 × 5, 2 classes": make_mlp_case(1_000_000, 5, 2),
    "5,000 × 5,000, 2 classes": make_mlp_case(5000, 5000, 2),
    "20,000 × 50, 1,000 classes": make_mlp_case(20_000, 50, 1000),
    "Fashion-MNIST, CNN": (data.load_images, models.make_cnn),
}


class InitializationFinished(Exception):
    """Aborts a run before its first training step. `seconds` is the initialization time."""

    def __init__(self, seconds):
        super().__init__(seconds)
        self.seconds = seconds


def make_timing_callback(callback_class, seed):
    """Return a `callback_class` instance that raises `InitializationFinished` once it has run."""

    class TimingCallback(callback_class):
        def _initialize_model(self, *args, **kwargs):
            start_time = time.perf_counter()
            super()._initialize_model(*args, **kwargs)
            raise InitializationFinished(time.perf_counter() - start_time)

    return TimingCallback(seed=seed)


def make_loader(X, y, collate_fn=None):
    return DataLoader(TensorDataset(X, y), BATCH_SIZE, shuffle=True, collate_fn=collate_fn)


def initialize_from_arrays(model, X, y, seed):
    raise InitializationFinished(headstart.initialize(model, X, y, seed=seed).seconds)


def initialize_from_loader(model, X, y, seed, collate_fn=None):
    loader = make_loader(X, y, collate_fn)
    raise InitializationFinished(headstart.initialize(model, loader, seed=seed).seconds)


def initialize_with_custom_collate(model, X, y, seed):
    """Use a custom `collate_fn`, as the `Trainer` always does, so that rows load one by one."""
    initialize_from_loader(model, X, y, seed, collate_fn=partial(default_collate))


def initialize_in_lightning(model, X, y, seed):
    import lightning

    from headstart.integrations.lightning import HeadstartCallback

    class ModelWrapper(lightning.LightningModule):
        def training_step(self, batch, _):
            return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = ModelWrapper()
    module.network = model
    callback = make_timing_callback(HeadstartCallback, seed)
    trainer = lightning.Trainer(max_epochs=1, barebones=True, callbacks=callback)
    trainer.fit(module, make_loader(X, y))


def initialize_in_transformers(model, X, y, seed):
    from transformers import Trainer, TrainingArguments

    from headstart.integrations.transformers import HeadstartCallback

    class ClassifierTrainer(Trainer):
        def compute_loss(self, model, inputs, **_):
            return nn.functional.cross_entropy(model(inputs["x"]), inputs["labels"])

    def collate_rows(rows):
        return dict(zip(("x", "labels"), default_collate(rows), strict=True))

    with TemporaryDirectory() as output_directory:
        training_arguments = TrainingArguments(
            output_directory, per_device_train_batch_size=BATCH_SIZE, disable_tqdm=True
        )
        ClassifierTrainer(
            model,
            training_arguments,
            data_collator=collate_rows,
            train_dataset=TensorDataset(X, y),
            callbacks=[make_timing_callback(HeadstartCallback, seed)],
        ).train()


def initialize_in_skorch(model, X, y, seed):
    from skorch import NeuralNet

    from headstart.integrations.skorch import HeadstartCallback

    NeuralNet(
        model,
        nn.CrossEntropyLoss,
        callbacks=[make_timing_callback(HeadstartCallback, seed)],
        train_split=None,
        batch_size=BATCH_SIZE,
        iterator_train__shuffle=True,
    ).fit(X.numpy(), y.numpy())


# Each takes `(model, X, y, seed)`, initializes `model` and raises `InitializationFinished`.
ENTRY_POINTS = {
    "arrays": initialize_from_arrays,
    "loader": initialize_from_loader,
    "Lightning": initialize_in_lightning,
    "skorch": initialize_in_skorch,
    "loader, custom collate_fn": initialize_with_custom_collate,
    "Trainer": initialize_in_transformers,
}


def compute_error_rate(model, X, y):
    with torch.no_grad():
        return (model.eval()(X).argmax(1) != y).float().mean().item()


def benchmark_callbacks(case_prefixes):
    """Print the median initialization time and the mean test error for each entry point.

    Args:
        case_prefixes: Selects the cases whose names begin with one of these; all if empty.
    """
    print_header("Data", *ENTRY_POINTS)
    for case_name, (load_data, make_model) in CASES.items():
        if case_prefixes and not case_name.startswith(tuple(case_prefixes)):
            continue
        X_train, X_test, y_train, y_test = map(torch.tensor, load_data())
        test_data = (X_test[:TEST_ROW_COUNT], y_test[:TEST_ROW_COUNT])
        timings = defaultdict(list)
        errors = defaultdict(list)
        for seed in SEEDS:
            for name, initialize_model in ENTRY_POINTS.items():
                model = make_model()
                try:
                    initialize_model(model, X_train, y_train, seed)
                except InitializationFinished as finished:
                    timings[name].append(finished.seconds)
                errors[name].append(compute_error_rate(model, *test_data))
        cells = (
            f"{1000 * median(timings[name]):.0f} ms, {mean(errors[name]):.1%}"
            for name in ENTRY_POINTS
        )
        print_row(case_name, *cells)


def read_loopback_bytes():
    """Wait for all ranks, then return the bytes received on the loopback interface since boot."""
    dist.barrier()
    return int(re.search(r"\blo:\s*(\d+)", Path("/proc/net/dev").read_text())[1])


def measure_traffic_bytes(rank, total_row_count):
    """Return the loopback bytes of one collective `initialize` on evenly sharded rows."""
    model = models.make_mlp(64, 256, 256, 10)
    X = torch.randn(total_row_count // dist.get_world_size(), 64)
    bytes_before = read_loopback_bytes()
    headstart.initialize(model, X, X[:, :10].argmax(1), group=dist.group.WORLD)
    return read_loopback_bytes() - bytes_before


def measure_class_sharded_errors(rank):
    """Return the test error at step 0 for each seed, with disjoint classes on the ranks."""
    X_train, X_test, y_train, y_test = map(torch.tensor, data.load_images())
    shard_mask = y_train % dist.get_world_size() == rank
    errors = []
    for seed in SEEDS:
        model = models.make_cnn()
        headstart.initialize(
            model, X_train[shard_mask], y_train[shard_mask], seed=seed, group=dist.group.WORLD
        )
        errors.append(compute_error_rate(model, X_test, y_test))
    return errors


def benchmark_ranks():
    """Print the error at step 0 on one and on two ranks, and the traffic of `TRAFFIC_CASES`."""
    for world_size in (1, 2):
        errors = run_on_ranks(world_size, measure_class_sharded_errors)[0]
        print(f"{world_size} rank(s): error at step 0 {mean(errors):.2%}, std {stdev(errors):.2%}")
    for world_size, row_count in TRAFFIC_CASES:
        traffic_bytes = run_on_ranks(world_size, measure_traffic_bytes, row_count)[0]
        print(f"{world_size} ranks, {row_count:,} rows: {traffic_bytes / 1e6:.2f} MB")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=["callbacks", "ranks"])
    parser.add_argument("cases", nargs="*", help="prefixes of the case names, for callbacks")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if arguments.benchmark == "callbacks":
        benchmark_callbacks(arguments.cases)
    else:
        benchmark_ranks()


if __name__ == "__main__":
    main()
