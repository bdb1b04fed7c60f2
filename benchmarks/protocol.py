"""The time-to-target protocol: training budgets, learning-rate tuning, the target and the timing.

A `Benchmark` is one case. A `Variant` is one combination of initialization and optimizer on it.
"""

import json
import math
from collections import defaultdict
from functools import cache, cached_property, partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import train_test_split

from headstart.comparison.result import TARGET_ERROR_FACTOR, compute_time_to_target
from headstart.comparison.training import RunConfig, Trainer

CACHE_DIRECTORY = Path(__file__).parent / ".cache"
ERROR_CACHE_DIRECTORY = CACHE_DIRECTORY / "time_to_target"

TUNING_SEED = 100
EVALUATION_SEEDS = (0, 1, 2)
BUDGET_DIVISORS = (16, 8, 4, 2, 1)
# One row in this many goes to the validation set, up to MAX_VALIDATION_ROWS.
VALIDATION_DIVISOR = 5
MAX_VALIDATION_ROWS = 2500
# A learning rate is `base_lr * 2**lr_exponent`. A full grid search tries these exponents.
LR_EXPONENT_GRID = range(-3, 6)
# A run counts as having learned if its error is at most this fraction of the constant baseline's.
LEARNED_ERROR_FRACTION = 0.8
WARMUP_STEPS = 2
# Keeps speedups finite when a variant reaches the target at step 0.
MIN_COST = 1e-9


def make_budgets(max_steps):
    """Return the training budgets in steps, in increasing order from 0 to `max_steps`."""
    return [0, *(max_steps // divisor for divisor in BUDGET_DIVISORS)]


@cache
def load_error_cache(path):
    """Return the errors stored at `path`. All callers with one `path` share one dict."""
    return json.loads(path.read_text()) if path.exists() else {}


class Benchmark:
    """One case, with its budgets, its data splits and its target error.

    Args:
        name: Identifies the case in the error cache.
        case: A `cases.Case`.
    """

    def __init__(self, name, case):
        self.name = name
        self.case = case
        self.budgets = make_budgets(case.max_steps)

    @cached_property
    def trainers(self):
        """A `Trainer` for each of "validation" and "test". Neither trains on validation rows."""
        X_train, X_test, y_train, y_test = self.case.load_data()
        validation_count = min(len(y_train) // VALIDATION_DIVISOR, MAX_VALIDATION_ROWS)
        X_train, X_val, y_train, y_val = train_test_split(
            X_train, y_train, test_size=validation_count, random_state=0
        )
        return {
            "validation": Trainer(self.case.make_model, (X_train, y_train), (X_val, y_val)),
            "test": Trainer(self.case.make_model, (X_train, y_train), (X_test, y_test)),
        }

    @cached_property
    def learned_error_threshold(self):
        """The error above which a run is too close to the constant baseline to tune on."""
        _, _, y_train, _ = self.case.load_data()
        if y_train.dtype.kind == "f":
            constant_baseline_error = y_train.var()
        else:
            constant_baseline_error = 1 - np.bincount(y_train).max() / len(y_train)
        return LEARNED_ERROR_FRACTION * constant_baseline_error

    @cached_property
    def baseline(self):
        """The random initialization, the model's own or He's, with the lower final test error."""
        candidates = [Variant(self, "default"), Variant(self, "he")]
        return min(candidates, key=lambda variant: variant.compute_test_error(self.case.max_steps))

    @cached_property
    def target_error(self):
        """`TARGET_ERROR_FACTOR` times the baseline's lowest test error over all budgets."""
        return TARGET_ERROR_FACTOR * min(map(self.baseline.compute_test_error, self.budgets))


class Variant:
    """One initialization and optimizer on one benchmark. Its errors are cached on disk.

    Args:
        benchmark: The `Benchmark` to run on.
        name: `METHOD[+OPTIMIZER][@]`. The method "random" is the baseline's, the default optimizer
            is AdamW, and a trailing "@" uses `base_lr` without tuning.
    """

    base_lr = 3e-3
    batch_size = 128

    def __init__(self, benchmark, name):
        self.benchmark = benchmark
        self.name = name
        self.tunes_lr = not name.endswith("@")
        method, _, optimizer = name.rstrip("@").partition("+")
        self.method = benchmark.baseline.method if method == "random" else method
        self.optimizer = optimizer or "adamw"
        self.cache_path = ERROR_CACHE_DIRECTORY / f"{benchmark.name} {self.method} {optimizer}.json"
        self.cached_errors = load_error_cache(self.cache_path)

    def make_config(self, steps, lr_exponent):
        """Return the training configuration for `steps` steps at `base_lr * 2**lr_exponent`."""
        lr = self.base_lr * 2**lr_exponent
        return RunConfig(self.method, self.optimizer, lr, steps, self.batch_size)

    def compute_run_error(self, split, steps, lr_exponent, seed):
        """Return the final error of one training run, or infinity if its loss is not finite.

        Args:
            split: "validation" or "test".
            steps: The training budget.
            lr_exponent: The learning rate is `base_lr * 2**lr_exponent`.
            seed: Seeds the model, the initialization and the batch order.
        """
        key = f"{split} {steps} {lr_exponent} {seed}"
        if key not in self.cached_errors:
            config = self.make_config(steps, lr_exponent)
            (evaluation,) = self.benchmark.trainers[split].train_model(config, seed, [steps])
            is_finite = math.isfinite(evaluation.loss)
            self.cached_errors[key] = evaluation.error if is_finite else math.inf
            ERROR_CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
            self.cache_path.write_text(json.dumps(self.cached_errors))
        return self.cached_errors[key]

    def compute_validation_error(self, steps, lr_exponent):
        """Return the validation error of the tuning seed's run."""
        return self.compute_run_error("validation", steps, lr_exponent, TUNING_SEED)

    def tune_lr_exponent(self, steps):
        """Return a learning-rate exponent whose two neighbors are no better at budget `steps`.

        The local search begins at the result for the next smaller budget. If that budget is 0, or
        its run did not learn, it begins at the best exponent of `LR_EXPONENT_GRID`.
        """
        if not steps or not self.tunes_lr:
            return 0
        budgets = self.benchmark.budgets
        previous_steps = budgets[budgets.index(steps) - 1]
        compute_error = partial(self.compute_validation_error, steps)

        exponent = self.tune_lr_exponent(previous_steps)
        if (
            not previous_steps
            or self.compute_validation_error(previous_steps, exponent)
            > self.benchmark.learned_error_threshold
        ):
            exponent = min(LR_EXPONENT_GRID, key=compute_error)
        while True:
            best_exponent = min((exponent, exponent - 1, exponent + 1), key=compute_error)
            if best_exponent == exponent:
                return exponent
            exponent = best_exponent

    def compute_test_error(self, steps):
        """Return the mean test error over `EVALUATION_SEEDS` at budget `steps` and a tuned rate."""
        lr_exponent = self.tune_lr_exponent(steps)
        return mean(
            self.compute_run_error("test", steps, lr_exponent, seed) for seed in EVALUATION_SEEDS
        )

    def find_bracketing_budgets(self):
        """Return the first budget that reaches the target error, preceded by the one before it.

        The result is `[0]` if the target is reached at step 0, and empty if it is never reached.
        """
        budgets = self.benchmark.budgets
        for index, steps in enumerate(budgets):
            if self.compute_test_error(steps) <= self.benchmark.target_error:
                return budgets[max(index - 1, 0) : index + 1]
        return []

    def measure_seconds(self, steps):
        """Return the wall time of the initialization and `steps` steps, after a warm-up run."""
        trainer = self.benchmark.trainers["validation"]
        trainer.train_model(self.make_config(WARMUP_STEPS, 0), 0, ())
        config = self.make_config(steps, self.tune_lr_exponent(steps))
        (evaluation,) = trainer.train_model(config, 0, [steps])
        return evaluation.seconds


class Cost(NamedTuple):
    """Seconds or steps to the target error, or those of the largest budget if it is not reached."""

    value: float
    reached_target: bool

    @property
    def value_or_infinity(self):
        return self.value if self.reached_target else math.inf


def measure_costs(benchmark, variants, timing_rounds):
    """Return each variant's `Cost` of reaching `benchmark.target_error`.

    The timings of the variants are interleaved, so that varying machine load affects all alike.

    Args:
        benchmark: The `Benchmark` that `variants` belong to.
        variants: A sequence of `Variant`.
        timing_rounds: The number of timings to take the median of. With 0, costs are in steps.
    """
    budgets_by_variant = {
        variant: variant.find_bracketing_budgets() or [benchmark.case.max_steps]
        for variant in variants
    }
    timings = defaultdict(list)
    for _ in range(timing_rounds):
        for variant, budgets in budgets_by_variant.items():
            timings[variant].append([variant.measure_seconds(steps) for steps in budgets])

    costs = []
    for variant, budgets in budgets_by_variant.items():
        budget_costs = np.median(timings[variant], axis=0) if timing_rounds else budgets
        errors = [variant.compute_test_error(steps) for steps in budgets]
        cost_to_target = compute_time_to_target(budget_costs, errors, benchmark.target_error)
        clamped_cost = max(min(cost_to_target, budget_costs[-1]), MIN_COST)
        costs.append(Cost(clamped_cost, reached_target=math.isfinite(cost_to_target)))
    return costs
