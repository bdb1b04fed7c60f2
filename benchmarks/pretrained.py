"""A new head on a pretrained checkpoint: with a frozen backbone, and with full fine-tuning.

    python -m benchmarks.pretrained frozen [CASE ...]
    python -m benchmarks.pretrained fine-tuned [CASE ...]

Features and errors depend only on the seeds, so they are cached in benchmarks/.cache and can be
computed on a loaded machine with --errors-only. After changing a method, pass --fresh.
"""

import argparse
import time
from functools import cached_property, partial
from statistics import median

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import headstart
from benchmarks.cases import Case
from benchmarks.pretrained_cases import CASES, get_head
from benchmarks.protocol import (
    CACHE_DIRECTORY,
    VALIDATION_DIVISOR,
    Benchmark,
    Variant,
    make_budgets,
    measure_costs,
)
from benchmarks.reporting import print_header, print_row
from headstart.comparison.training import Trainer

BATCH_SIZE = 32
TIMED_STEP_COUNT = 12
FROZEN_BUDGETS = [0, 8, 16, 32, 64, 128, 256, 512, 1024]
LOGISTIC_C_GRID = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 10)
LOGISTIC_MAX_ITER = 3000
# The head is trained to within one percentage point of logistic regression's error rate.
ERROR_TOLERANCE = 0.01
# The loss is divided by this before it is added to the validation error, so it only breaks ties.
TIE_BREAK_LOSS_DIVISOR = 100


def select_rows(inputs, row_indices):
    """Index the first dimension of every tensor in the dict `inputs`."""
    return {key: tensor[row_indices] for key, tensor in inputs.items()}


def load_splits(case_name):
    """Return the training, validation and test splits of a case, each as `(X, y)`."""
    X, X_test, y, y_test = CASES[case_name].load_data()
    train_count = len(y) - len(y) // VALIDATION_DIVISOR
    train = (select_rows(X, slice(train_count)), y[:train_count])
    validation = (select_rows(X, slice(train_count, None)), y[train_count:])
    return train, validation, (X_test, y_test)


class TieBreakingTrainer(Trainer):
    """Breaks ties in error by the loss: with a rare class, many learning rates tie."""

    def train_model(self, *arguments):
        return [
            evaluation._replace(error=evaluation.error + evaluation.loss / TIE_BREAK_LOSS_DIVISOR)
            for evaluation in super().train_model(*arguments)
        ]


class PresplitBenchmark(Benchmark):
    """A `Benchmark` with explicit splits and budgets.

    Args:
        name: Identifies the benchmark in the error cache.
        make_model: Returns a new model.
        splits: The training, validation and test splits, each as `(X, y)`.
        budgets: The training budgets in steps, in increasing order from 0.
    """

    def __init__(self, name, make_model, splits, budgets):
        (X_train, y_train), _, (X_test, y_test) = splits

        def load_data():
            return X_train, X_test, y_train.numpy(), y_test

        super().__init__(name, Case("pretrained", load_data, make_model, max_steps=budgets[-1]))
        self.budgets = budgets
        self.splits = splits

    @cached_property
    def trainers(self):
        train, validation, test = self.splits
        return {
            "validation": TieBreakingTrainer(self.case.make_model, train, validation),
            "test": Trainer(self.case.make_model, train, test),
        }


class HeadOnlyVariant(Variant):
    """Trains a linear head on precomputed features."""

    batch_size = BATCH_SIZE


class FineTuningVariant(Variant):
    """Trains every parameter of a pretrained model."""

    base_lr = 1e-4
    batch_size = BATCH_SIZE

    def tune_lr_exponent(self, steps):
        """Also try a quarter of the tuned rate: noise at high rates can stall the local search."""
        if not steps:
            return 0
        exponent = super().tune_lr_exponent(steps)
        return min((exponent, exponent - 2), key=partial(self.compute_validation_error, steps))


def make_frozen_model(case_name):
    """Return the case's model in evaluation mode, with only its head trainable."""
    model = CASES[case_name].make_model().requires_grad_(False).eval()
    get_head(model).requires_grad_(True)
    return model


def extract_features(case_name, splits):
    """Return `splits` with each `X` replaced by the head's input, `(row_count, in_features)`.

    A frozen backbone gives the same features in every epoch, so they are cached on disk.
    """
    cache_path = CACHE_DIRECTORY / f"features {case_name}.pt"
    if not cache_path.exists():
        model = make_frozen_model(case_name)
        batches_by_split = []
        get_head(model).register_forward_pre_hook(
            lambda _, args: batches_by_split[-1].append(args[0])
        )
        for X, y in splits:
            batches_by_split.append([])
            with torch.no_grad():
                for row_indices in torch.arange(len(y)).split(BATCH_SIZE):
                    model(**select_rows(X, row_indices))
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        torch.save([torch.cat(batches) for batches in batches_by_split], cache_path)
    return [(features, y) for features, (_, y) in zip(torch.load(cache_path), splits, strict=True)]


def compute_logistic_regression_error(train, validation, test):
    """Return the test error of logistic regression, with `C` and scaling chosen on `validation`.

    Each argument is a `(features, labels)` pair.
    """
    pipelines = (
        make_pipeline(
            StandardScaler(with_std=with_std), LogisticRegression(C=C, max_iter=LOGISTIC_MAX_ITER)
        ).fit(*train)
        for with_std in (True, False)
        for C in LOGISTIC_C_GRID
    )
    best_pipeline = max(pipelines, key=lambda pipeline: pipeline.score(*validation))
    return 1 - best_pipeline.score(*test)


def measure_step_seconds(case_name, X, y):
    """Return the median seconds of a training step of the head, the frozen backbone included."""
    model = make_frozen_model(case_name)
    optimizer = torch.optim.AdamW(get_head(model).parameters())
    timings = []
    for row_indices in torch.arange(TIMED_STEP_COUNT * BATCH_SIZE).split(BATCH_SIZE):
        start_time = time.perf_counter()
        model(**select_rows(X, row_indices), labels=y[row_indices]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        timings.append(time.perf_counter() - start_time)
    return median(timings)


def benchmark_frozen(case_name, arguments):
    """Return the cells of one row under `FROZEN_COLUMNS`. `arguments` is the command line."""
    splits = load_splits(case_name)
    feature_splits = extract_features(case_name, splits)
    (train_features, y_train), _, (test_features, y_test) = feature_splits
    make_head = partial(nn.Linear, train_features.shape[1], CASES[case_name].class_count)
    benchmark = PresplitBenchmark(f"{case_name} frozen", make_head, feature_splits, FROZEN_BUDGETS)
    logistic_error = compute_logistic_regression_error(*feature_splits)
    baseline = HeadOnlyVariant(benchmark, "default")

    if arguments.errors_only:
        # Costs are in steps, and `initialize` counts as one epoch.
        step_cost = 1.0
        initialize_cost = len(y_train) / BATCH_SIZE
        head = make_head()
        headstart.initialize(head, train_features, y_train, seed=0)
    else:
        step_cost = measure_step_seconds(case_name, *splits[0])
        model = make_frozen_model(case_name)
        initialize_cost = headstart.initialize(model, *splits[0], seed=0).seconds
        head = get_head(model)
    initialized_error = (head(test_features).argmax(1) != y_test).float().mean().item()

    cells = [case_name, f"{logistic_error:.2%}", f"{initialized_error:.2%}", initialize_cost]
    for target_error in (logistic_error + ERROR_TOLERANCE, initialized_error):
        benchmark.target_error = target_error
        (cost_in_steps,) = measure_costs(benchmark, [baseline], timing_rounds=0)
        training_cost = cost_in_steps.value_or_infinity * step_cost
        cells.append(f"{training_cost:.3g} ({training_cost / initialize_cost:.1f}×)")
    return cells


def benchmark_fine_tuning(case_name, arguments):
    """Return the cells of one row under `FINE_TUNING_COLUMNS`. `arguments` is the command line."""
    budgets = make_budgets(arguments.steps)
    benchmark = PresplitBenchmark(
        f"{case_name} fine-tuned", CASES[case_name].make_model, load_splits(case_name), budgets
    )
    benchmark.baseline = FineTuningVariant(benchmark, "default")
    auto_variant = FineTuningVariant(benchmark, "auto")
    if arguments.fresh:
        auto_variant.cached_errors.clear()
    variants = [benchmark.baseline, auto_variant]
    error_curves = [
        " ".join(f"{variant.compute_test_error(steps):.2%}" for steps in budgets)
        for variant in variants
    ]
    costs = measure_costs(benchmark, variants, timing_rounds=0 if arguments.errors_only else 1)
    default_cost, auto_cost = (float(cost.value_or_infinity) for cost in costs)
    return [case_name, *error_curves, default_cost, auto_cost, f"{default_cost / auto_cost:.1f}×"]


FROZEN_COLUMNS = (
    "Case",
    "Logistic regression error",
    "auto error",
    "auto cost",
    "Training to within 1 point of logistic regression",
    "Training to auto's error",
)
FINE_TUNING_COLUMNS = (
    "Case",
    "Default error by budget",
    "auto error by budget",
    "Default cost",
    "auto cost",
    "Speedup",
)
BENCHMARKS = {
    "frozen": (benchmark_frozen, FROZEN_COLUMNS),
    "fine-tuned": (benchmark_fine_tuning, FINE_TUNING_COLUMNS),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("backbone", choices=BENCHMARKS)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--steps", type=int, default=128, help="the largest fine-tuning budget")
    parser.add_argument("--errors-only", action="store_true", help="count steps, not seconds")
    parser.add_argument("--fresh", action="store_true", help="discard the cached errors of auto")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    run_benchmark, column_titles = BENCHMARKS[arguments.backbone]
    print_header(*column_titles)
    for case_name in arguments.cases:
        print_row(*run_benchmark(case_name, arguments))


if __name__ == "__main__":
    main()
