"""Test loss with and without `initialize`, at the learning rate that is best without it.

    python -m benchmarks.robustness [development] [held-out] [SETUP ...]

The baseline's runs depend only on the seeds, so they are cached in benchmarks/.cache.
"""

import argparse
import json
import math
import warnings
from functools import cache, partial
from statistics import geometric_mean

import numpy as np
import torch
from torch import optim

import headstart
from benchmarks.protocol import CACHE_DIRECTORY, TUNING_SEED, load_error_cache
from benchmarks.reporting import print_header, print_row
from benchmarks.robustness_setups import DEVELOPMENT_SETUPS, HELD_OUT_SETUPS, SETUPS

CACHE_PATH = CACHE_DIRECTORY / "robustness.json"
GROUPS = {"development": DEVELOPMENT_SETUPS, "held-out": HELD_OUT_SETUPS}
# Each optimizer, with the learning rate at which the search begins.
OPTIMIZERS = {
    "sgd": (partial(optim.SGD, momentum=0.9), 0.1),
    "nesterov": (partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=5e-4), 0.1),
    "plain sgd": (optim.SGD, 0.1),
    "adam": (optim.Adam, 0.01),
    "adamw": (optim.AdamW, 0.01),
    "rmsprop": (optim.RMSprop, 0.01),
}
STEP_COUNT = 300
BATCH_SIZE = 64
WARMUP_FRACTION = 0.1
MAX_EVALUATION_ROWS = 2000
VALIDATION_DIVISOR = 5
# From the best rate of a coarse grid, the search moves by this factor until no neighbor is better.
COARSE_LR_DIVISORS = (256, 16, 1)
LR_FACTOR = 2
# A rate counts with its mean over these seeds, so that it does not diverge on most of the others.
TUNING_SEEDS = (TUNING_SEED, TUNING_SEED + 1)
# A setup is worse if its mean loss is this much higher, by this many standard errors.
MAX_LOSS_RATIO = 1.05
NOISE_STANDARD_ERRORS = 2


@cache
def load_splits(name):
    """Return `(X, y)` tensors for "train", "validation" and "test" of the setup `name`."""
    arrays = map(torch.tensor, SETUPS[name].load_data())
    X, X_test, y, y_test = (x.float() if x.is_floating_point() else x.long() for x in arrays)
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(X), generator=generator)
    test_rows = torch.randperm(len(X_test), generator=generator)[:MAX_EVALUATION_ROWS]
    count = min(len(X) // VALIDATION_DIVISOR, MAX_EVALUATION_ROWS)
    return {
        "train": (X[order[count:]], y[order[count:]]),
        "validation": (X[order[:count]], y[order[:count]]),
        "test": (X_test[test_rows], y_test[test_rows]),
    }


def compute_loss(setup, model, X, y):
    return setup.loss(model, (X, y)) if setup.is_step else setup.loss(model(X), y)


def run_training(name, lr, seed, split, initializes):
    """Train one model of the setup `name`, and return its loss on `split`, or infinity.

    Args:
        lr: The peak learning rate.
        seed: Determines the model, the initialization and the batches.
        initializes: Call `headstart.initialize` first.
    """
    setup = SETUPS[name]
    X, y = load_splits(name)["train"]
    torch.manual_seed(seed)
    model = setup.make_model()
    if initializes:
        argument_name = "compute_loss" if setup.is_step else "loss"
        options = {argument_name: setup.loss} if setup.passes_loss else {}
        with warnings.catch_warnings(action="ignore"):
            headstart.initialize(model, X, y, seed=seed, **options)
    optimizer = OPTIMIZERS[setup.optimizer][0](model.parameters(), lr)
    warmup_steps = WARMUP_FRACTION * STEP_COUNT if setup.has_warmup else 1
    for step, rows in enumerate(torch.randint(len(X), (STEP_COUNT, BATCH_SIZE))):
        decay = (STEP_COUNT - step) / (STEP_COUNT - warmup_steps)
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / warmup_steps, decay)
        optimizer.zero_grad()
        loss = compute_loss(setup, model, X[rows], y[rows])
        if not loss.isfinite():
            return math.inf
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        loss = compute_loss(setup, model.eval(), *load_splits(name)[split]).item()
    return loss if math.isfinite(loss) else math.inf


def run_baseline(name, lr, seed, split):
    """Return the cached result of `run_training` without `initialize`."""
    losses = load_error_cache(CACHE_PATH)
    key = f"{name} {lr:.4g} {seed} {split}"
    if key not in losses:
        losses[key] = run_training(name, lr, seed, split, initializes=False)
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        CACHE_PATH.write_text(json.dumps(losses))
    return losses[key]


def tune_baseline_lr(name):
    """Return the learning rate with the lowest validation loss for the setup's own weights."""

    def compute_validation_loss(lr):
        return sum(run_baseline(name, lr, seed, "validation") for seed in TUNING_SEEDS)

    rates = [OPTIMIZERS[SETUPS[name].optimizer][1] / divisor for divisor in COARSE_LR_DIVISORS]
    lr = min(rates, key=lambda rate: run_baseline(name, rate, TUNING_SEED, "validation"))
    while True:
        # Among rates that all diverge, the first is the smallest.
        best_lr = min((lr / LR_FACTOR, lr, lr * LR_FACTOR), key=compute_validation_loss)
        if best_lr == lr:
            return lr
        lr = best_lr


def compare_setup(name, seed_count):
    """Print one row for the setup `name`, and return its loss ratio and whether it is worse."""
    lr = tune_baseline_lr(name)
    seeds = range(seed_count)
    baseline = np.array([run_baseline(name, lr, seed, "test") for seed in seeds])
    losses = np.array([run_training(name, lr, seed, "test", initializes=True) for seed in seeds])
    with np.errstate(invalid="ignore"):
        standard_error = math.sqrt((baseline.var(ddof=1) + losses.var(ddof=1)) / seed_count)
        ratio = losses.mean() / baseline.mean()
    if np.isinf(losses).any() or np.isinf(baseline).any():
        is_worse = np.isinf(losses).sum() > np.isinf(baseline).sum()
    else:
        is_noise = losses.mean() - baseline.mean() < NOISE_STANDARD_ERRORS * standard_error
        is_worse = ratio > MAX_LOSS_RATIO and not is_noise
    noise = standard_error / baseline.mean()
    result = f"{ratio:.2f} ± {noise:.2f}"
    print_row(name, lr, baseline.mean(), losses.mean(), f"**{result}**" if is_worse else result)
    return ratio, is_worse


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("setups", nargs="*", help="groups or setups; by default, all")
    parser.add_argument("--seeds", type=int, default=5, help="runs for each side")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    for group, setups in GROUPS.items():
        names = [
            name for name in setups if not arguments.setups or {name, group} & {*arguments.setups}
        ]
        if not names:
            continue
        print_header(f"Setup ({group})", "Rate", "Loss without", "Loss with", "Ratio")
        ratios, worse_flags = zip(*(compare_setup(n, arguments.seeds) for n in names), strict=True)
        finite_ratios = [ratio for ratio in ratios if 0 < ratio < math.inf] or [math.nan]
        print(
            f"\n{sum(ratio < 1 for ratio in ratios)} of {len(names)} better, {sum(worse_flags)} "
            f"worse; geometric mean of the finite ratios {geometric_mean(finite_ratios):.2f}\n"
        )


if __name__ == "__main__":
    main()
