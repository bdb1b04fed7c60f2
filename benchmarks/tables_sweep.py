"""Seconds at extreme shapes, compared with scikit-learn's MLP on standardized inputs.

    python -m benchmarks.tables_sweep [SHAPE ...]

Both estimators have 100 hidden units and the same `max_iter`. The last two columns are for
headstart with default settings.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
from sklearn import neural_network
from sklearn.preprocessing import StandardScaler

from headstart.sklearn import MLPClassifier

# Rows, columns, classes and epochs.
SHAPES = {
    "100 rows": (100, 5, 2, 200),
    "a million rows": (1_000_000, 5, 2, 1),
    "5,000 columns": (2000, 5000, 2, 5),
    "1,000 classes": (20_000, 20, 1000, 3),
}
HIDDEN_LAYER_SIZES = (100,)
TEST_ROW_COUNT = 2000
PARTIAL_FIT_BATCH_SIZE = 200
PARTIAL_FIT_CALL_COUNT = 28


def make_gaussian_classes(row_count, column_count, class_count):
    """Return `(X_train, X_test, y_train, y_test)` with one unit Gaussian per class.

    The distance between the centers does not depend on `column_count`, and grows with
    `class_count`. The training set has `row_count` rows.
    """
    rng = np.random.default_rng(0)
    center_std = np.sqrt(6 * np.log(class_count) / column_count)
    centers = rng.normal(size=(class_count, column_count)) * center_std
    y = np.arange(row_count + TEST_ROW_COUNT) % class_count
    X = centers[y] + rng.normal(size=(len(y), column_count))
    return X[:row_count], X[row_count:], y[:row_count], y[row_count:]


def measure_seconds(function, *arguments):
    """Return the wall time of one call of `function(*arguments)`."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


class StandardizedMLPClassifier(neural_network.MLPClassifier):
    """scikit-learn's MLP behind a scaler. Unlike a `Pipeline`, it has `partial_fit`."""

    def fit(self, X, y):
        self.scaler_ = StandardScaler().fit(X)
        return super().fit(self.scaler_.transform(X), y)

    def partial_fit(self, X, y):
        return super().partial_fit(self.scaler_.transform(X), y)

    def predict(self, X):
        return super().predict(self.scaler_.transform(X))


ESTIMATOR_CLASSES = {"headstart": MLPClassifier, "scikit-learn": StandardizedMLPClassifier}


def benchmark_shape(row_count, column_count, class_count, epochs):
    """Return a DataFrame of seconds and test error rates, with one row per estimator."""
    X_train, X_test, y_train, y_test = make_gaussian_classes(row_count, column_count, class_count)
    batch = (X_train[:PARTIAL_FIT_BATCH_SIZE], y_train[:PARTIAL_FIT_BATCH_SIZE])
    results = {}
    for name, estimator_class in ESTIMATOR_CLASSES.items():
        model = estimator_class(HIDDEN_LAYER_SIZES, max_iter=epochs, random_state=0)
        results[name] = {
            "fit": measure_seconds(model.fit, X_train, y_train),
            "error": 1 - model.score(X_test, y_test),
            "predict": measure_seconds(model.predict, X_train),
            "partial_fit": np.mean(
                [measure_seconds(model.partial_fit, *batch) for _ in range(PARTIAL_FIT_CALL_COUNT)]
            ),
        }
    model = MLPClassifier(random_state=0)
    results["headstart"]["default fit"] = measure_seconds(model.fit, X_train, y_train)
    results["headstart"]["default error"] = 1 - model.score(X_test, y_test)
    return pd.DataFrame(results).T


def main():
    warnings.simplefilter("ignore")
    # A warm-up run keeps lazy imports out of the timings.
    benchmark_shape(row_count=100, column_count=5, class_count=2, epochs=1)
    results = pd.concat({name: benchmark_shape(*SHAPES[name]) for name in sys.argv[1:] or SHAPES})
    print(results.to_string(float_format="{:.3g}".format, na_rep=""))


if __name__ == "__main__":
    main()
