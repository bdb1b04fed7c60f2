"""Search for the learning rate of one method and optimizer, on validation rows."""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from headstart.comparison.training import RunConfig, Trainer

VALIDATION_FRACTION = 0.2

# Candidate `i` is the optimizer's default rate times 10 ** (i / _CANDIDATES_PER_DECADE).
_CANDIDATES_PER_DECADE = 4
# The first pass tries every second candidate within one decade of the default.
_COARSE_STRIDE = 2
# SGD on unscaled data needs rates many decades from the default.
_MAX_CANDIDATE_INDEX = 10 * _CANDIDATES_PER_DECADE
# A rate at the edge of stability often survives one seed.
_SEED_COUNT = 2
_SIGNIFICANT_DIGITS = 2
_DIVERGED_SCORE = (math.inf, math.inf)


def tune_learning_rate(trainer: Trainer, config: RunConfig, seed: int) -> float:
    """Return the rate with the lowest final validation error; the loss breaks ties.

    The search extends a coarse grid until its best rate is not at an edge, then tries the two
    rates next to that one.

    Args:
        trainer: Evaluates on validation rows, and does not train on them.
        config: The run to tune. Its `lr` is the center of the grid.
        seed: The seed of the first of the runs that each rate is tried with.
    """

    def get_rate(index: int) -> float:
        rate = config.lr * 10 ** (index / _CANDIDATES_PER_DECADE)
        return float(f"{rate:.{_SIGNIFICANT_DIGITS}g}")

    @cache
    def compute_score(index: int) -> tuple[float, float]:
        results = []
        for run_seed in range(seed, seed + _SEED_COUNT):
            run_config = replace(config, lr=get_rate(index))
            (evaluation,) = trainer.train_model(run_config, run_seed, [config.steps])
            if not math.isfinite(evaluation.loss):
                return _DIVERGED_SCORE
            results.append((evaluation.error, evaluation.loss))
        error, loss = np.mean(results, axis=0)
        return error, loss

    if config.steps == 0:
        return config.lr
    indices = list(range(-_CANDIDATES_PER_DECADE, _CANDIDATES_PER_DECADE + 1, _COARSE_STRIDE))
    while True:
        # Among equal scores `min` returns the lowest rate, so the grid descends if all diverge.
        best = min(sorted(indices), key=compute_score)
        extensions = {best - _COARSE_STRIDE, best + _COARSE_STRIDE} - set(indices)
        if not extensions or abs(best) >= _MAX_CANDIDATE_INDEX:
            return get_rate(min((best, best - 1, best + 1), key=compute_score))
        indices += extensions
