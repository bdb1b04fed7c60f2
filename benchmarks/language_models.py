"""Time to a tuned baseline's test loss, for language models that are trained from scratch."""

import argparse
import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise, product
from statistics import geometric_mean, median
from typing import NamedTuple

import torch

from benchmarks.language_architectures import (
    BASELINES,
    DEVELOPMENT_ARCHITECTURES,
    HELD_OUT_ARCHITECTURES,
    Size,
)
from benchmarks.language_data import CORPORA
from benchmarks.language_training import Case, create_model, evaluate_model, train_model
from benchmarks.protocol import CACHE_DIRECTORY
from benchmarks.reporting import print_header, print_row

RUN_CACHE_DIRECTORY = CACHE_DIRECTORY / "language_models"
SEED = 0
# A learning rate is `BASE_LR * 2**exponent`.
BASE_LR = 4e-3
# `auto` trains for the full budget divided by a power of 2.
FIRST_BUDGET_DIVISOR = 4
MAX_BUDGET_DIVISOR = 32
TIMED_STEP_COUNT = 10
TIMING_REPEATS = 3


class Run(NamedTuple):
    """The result of one training run."""

    validation_loss: float
    test_loss: float
    test_error: float
    lr_exponent: int


class Outcome(NamedTuple):
    """The two sides of one case, each with its best learning rate.

    Attributes:
        steps_to_target: The budget at which `auto` reaches the baseline's test loss.
    """

    baseline_name: str
    baseline: Run
    auto: Run
    steps_to_target: float


def get_run(case, initializer, step_count, lr_exponent, device):
    """Train a model, unless the result is cached. It is initialized on the CPU."""
    parts = *case[:3], *case.size, initializer, step_count, lr_exponent
    path = RUN_CACHE_DIRECTORY / f"{'_'.join(map(str, parts))}.json"
    if not path.exists():
        model = create_model(case, initializer, SEED)[0].to(device)
        train_model(model, case, step_count, BASE_LR * 2**lr_exponent, SEED)
        corpus = case.load_corpus()
        scores = evaluate_model(model, corpus.validation)[0], *evaluate_model(model, corpus.test)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([math.inf if math.isnan(x) else x for x in scores]))
    return Run(*json.loads(path.read_text()), lr_exponent)


def tune_run(case, initializer, step_count, lr_exponent, device):
    """Return a run whose validation loss is below those at half and twice its learning rate."""
    get_run_at = partial(get_run, case, initializer, step_count, device=device)
    best = get_run_at(lr_exponent)
    for direction in (1, -1):
        while (run := get_run_at(best.lr_exponent + direction)) < best:
            best = run
    return best


def interpolate_steps(losses, target):
    """Return the budget at which the loss reaches `target`, linearly in the log of the budget.

    Args:
        losses: `(step_count, test_loss)` pairs in decreasing order of `step_count`. If all reach
            the target, the smallest budget is returned; if none does, infinity.
        target: The loss to reach.
    """
    for (long_steps, long_loss), (short_steps, short_loss) in pairwise(losses):
        if long_loss <= target < short_loss:
            fraction = (short_loss - target) / (short_loss - long_loss)
            return short_steps * (long_steps / short_steps) ** fraction
    return losses[-1][0] if losses[-1][1] <= target else math.inf


def compare_sides(case, step_count, device):
    """Tune every baseline at `step_count`, and `auto` at the two budgets around the target."""
    baselines = {name: tune_run(case, name, step_count, 0, device) for name in BASELINES}
    baseline_name = min(baselines, key=baselines.get)
    baseline = baselines[baseline_name]
    runs = {}
    divisor = FIRST_BUDGET_DIVISOR
    lr_exponent = 0
    while 1 <= divisor <= MAX_BUDGET_DIVISOR and step_count // divisor not in runs:
        budget = step_count // divisor
        run = runs[budget] = tune_run(case, "auto", budget, lr_exponent, device)
        lr_exponent = run.lr_exponent
        divisor = divisor * 2 if run.test_loss <= baseline.test_loss else divisor // 2
    losses = sorted(((budget, run.test_loss) for budget, run in runs.items()), reverse=True)
    # Not tuning the rate again for the full budget can only count against `auto`.
    full_run = get_run(case, "auto", step_count, runs[max(runs)].lr_exponent, device)
    return Outcome(baseline_name, baseline, full_run, interpolate_steps(losses, baseline.test_loss))


def measure_call_cost(case):
    """Return the time of `initialize` in training steps, on the CPU, as a median of ratios."""
    ratios = []
    for _ in range(TIMING_REPEATS):
        model, call_seconds = create_model(case, "auto", SEED)
        train_model(model, case, 1, BASE_LR, SEED)
        step_seconds = train_model(model, case, TIMED_STEP_COUNT, BASE_LR, SEED) / TIMED_STEP_COUNT
        ratios.append(call_seconds / step_seconds)
    return median(ratios)


def configure_worker():
    """Give each worker one thread, and every side the same treatment of denormal numbers."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    architectures = DEVELOPMENT_ARCHITECTURES + HELD_OUT_ARCHITECTURES
    parser.add_argument("cases", nargs="*", help="ARCHITECTURE:CORPUS; by default all")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw")
    parser.add_argument("--steps", type=int, default=500, help="the full budget")
    for name, default in Size._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    parser.add_argument("--device", default="cpu", help="for the runs that are not timed")
    parser.add_argument("--jobs", type=int, default=2, help="cases that are trained in parallel")
    parser.add_argument("--untimed", action="store_true", help="leave out the cost of the call")
    arguments = parser.parse_args()
    size = Size(*(getattr(arguments, name) for name in Size._fields))
    pairs = [name.split(":") for name in arguments.cases] or product(architectures, CORPORA)
    return arguments, [Case(*pair, arguments.optimizer, size) for pair in pairs]


def main():
    arguments, cases = parse_arguments()
    for case in cases:
        case.load_corpus()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, context, configure_worker) as pool:
        compare_case = partial(compare_sides, step_count=arguments.steps, device=arguments.device)
        outcomes = list(pool.map(compare_case, cases))

    torch.set_flush_denormal(True)
    print_header(
        "Model", "Corpus", "Best baseline", "Loss: baseline", "`auto`", "Error: baseline", "`auto`",
        "Steps to target", "Call, in steps", "Sooner",
    )  # fmt: skip
    speedups = {}
    for case, outcome in zip(cases, outcomes, strict=True):
        call_steps = 0.0 if arguments.untimed else measure_call_cost(case)
        # A side that never reaches the target counts with the whole budget.
        steps = min(outcome.steps_to_target, arguments.steps)
        speedups[case] = arguments.steps / (steps + call_steps)
        runs = outcome.baseline, outcome.auto
        print_row(
            case.architecture + " †" * (case.architecture in HELD_OUT_ARCHITECTURES),
            case.corpus,
            outcome.baseline_name,
            *(run.test_loss for run in runs),
            *(run.test_error for run in runs),
            f"{outcome.steps_to_target:.0f}",
            f"{call_steps:.0f}",
            f"{speedups[case]:.1f}×",
        )
    held_out = [x for case, x in speedups.items() if case.architecture in HELD_OUT_ARCHITECTURES]
    print(f"\nGeometric mean: {geometric_mean(speedups.values()):.2f}×")
    if held_out:
        print(f"On the held-out architectures (†): {geometric_mean(held_out):.2f}×")


if __name__ == "__main__":
    main()
