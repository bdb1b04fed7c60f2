"""Training throughput relative to a matrix product, and prediction time against scikit-learn.

python -m benchmarks.network_speed
"""

import timeit
import warnings
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
from sklearn import neural_network

from headstart import Network
from headstart.sklearn import MLPClassifier

MATMUL_SIZE = 2048
LAYER_SIZES = [64, 512, 512, 10]
TRAINING_ROW_COUNT = 8192
TRAINING_STEPS = 84
BATCH_SIZES = (256, 512, 1024)

PREDICTION_ROW_COUNT = 100_000
PREDICTION_COLUMN_COUNT = 20
PREDICTION_FIT_ROW_COUNT = 2000
SINGLE_ROW_CALL_COUNT = 200


def measure_min_seconds(function, number=1, repeat=5):
    """Return the seconds per call of `function` in the fastest of `repeat` loops of `number`."""
    return min(timeit.repeat(function, number=number, repeat=repeat)) / number


def count_flops_per_sample(layer_sizes):
    """Count the floating-point operations of the forward and backward matrix products.

    Each layer has three products of 2 operations per weight, but the first needs no input gradient.
    """
    weight_counts = [
        in_features * out_features for in_features, out_features in pairwise(layer_sizes)
    ]
    return 4 * weight_counts[0] + 6 * sum(weight_counts[1:])


def benchmark_training_steps(rng):
    """Print each optimizer's step time, and its FLOP/s as a fraction of a large matrix product's.

    The optimizer's own operations are timed, but not counted.
    """
    matrix = rng.standard_normal((MATMUL_SIZE, MATMUL_SIZE), dtype=np.float32)
    peak_flops = 2 * MATMUL_SIZE**3 / measure_min_seconds(lambda: matrix @ matrix)
    print(f"float32 matrix product: {peak_flops / 1e9:.0f} GFLOP/s")
    X = rng.standard_normal((TRAINING_ROW_COUNT, LAYER_SIZES[0]), dtype=np.float32)
    y = rng.integers(LAYER_SIZES[-1], size=TRAINING_ROW_COUNT)
    for optimizer in ("preconditioned", "adam"):
        for batch_size in BATCH_SIZES:
            network = Network(LAYER_SIZES, "relu", "softmax", seed=0, init="uniform")
            fit_network = partial(
                network.fit, X, y, optimizer=optimizer, steps=TRAINING_STEPS, batch_size=batch_size
            )
            step_seconds = measure_min_seconds(fit_network, repeat=2) / TRAINING_STEPS
            achieved_flops = batch_size * count_flops_per_sample(LAYER_SIZES) / step_seconds
            print(
                f"{optimizer:>14}, batch {batch_size:4}: {1e3 * step_seconds:.2f} ms per step, "
                f"{achieved_flops / peak_flops:.0%} of the matrix product's FLOP/s"
            )


def benchmark_predictions(rng):
    """Print the time of `predict` on one row and on many, for an array and for a DataFrame."""
    array = rng.standard_normal((PREDICTION_ROW_COUNT, PREDICTION_COLUMN_COUNT))
    y = array[:PREDICTION_FIT_ROW_COUNT, :3].argmax(axis=1)
    for input_type, X in (("array", array), ("DataFrame", pd.DataFrame(array).add_prefix("x"))):
        with warnings.catch_warnings(action="ignore"):
            estimators = [
                estimator_class((128, 128), max_iter=2).fit(X[:PREDICTION_FIT_ROW_COUNT], y)
                for estimator_class in (MLPClassifier, neural_network.MLPClassifier)
            ]
        for row_count, call_count in ((1, SINGLE_ROW_CALL_COUNT), (PREDICTION_ROW_COUNT, 1)):
            headstart_ms, sklearn_ms = (
                1e3 * measure_min_seconds(partial(estimator.predict, X[:row_count]), call_count)
                for estimator in estimators
            )
            print(
                f"predict {row_count:>7,} rows, {input_type:>9}: "
                f"headstart {headstart_ms:.3g} ms, scikit-learn {sklearn_ms:.3g} ms"
            )


def main():
    rng = np.random.default_rng(0)
    benchmark_training_steps(rng)
    benchmark_predictions(rng)


if __name__ == "__main__":
    main()
