"""Data of the robustness benchmark. Each loader returns `(X_train, X_test, y_train, y_test)`."""

import numpy as np
from sklearn.model_selection import train_test_split

from benchmarks import data
from benchmarks.table_data import load_table


def _split(X, y):
    return train_test_split(X.astype(np.float32), y, test_size=0.3, random_state=0)


def transform_data(load_data, features=None, targets=None, training_targets=None):
    """Return a loader that applies functions to the arrays of `load_data`.

    Args:
        features: Applied to the training and the test features.
        targets: Applied to the training and the test targets.
        training_targets: Applied to the training targets only, to corrupt them.
    """

    def load_transformed():
        X_train, X_test, y_train, y_test = load_data()
        if features:
            X_train, X_test = features(X_train), features(X_test)
        if targets:
            y_train, y_test = targets(y_train), targets(y_test)
        return X_train, X_test, training_targets(y_train) if training_targets else y_train, y_test

    return load_transformed


def load_raw_table(name):
    """Load the numeric table `name` in its own units."""
    X_train, X_test, y_train, y_test = load_table(name)
    if y_train.dtype.kind == "f":
        y_train, y_test = y_train[:, None], y_test[:, None]
    return X_train.to_numpy(np.float32), X_test.to_numpy(np.float32), y_train, y_test


def load_small_images():
    """Load Fashion-MNIST at half its resolution, with shape `(count, 1, 14, 14)`."""
    return transform_data(data.load_images, lambda X: X.reshape(-1, 1, 14, 2, 14, 2).mean((3, 5)))()


def load_denoising_pairs():
    """Load noisy images of shape `(count, 1, 14, 14)`, with the clean images as targets."""
    X_train, X_test, _, _ = load_small_images()
    return add_noise(X_train), add_noise(X_test), X_train, X_test


def add_noise(X):
    """Add Gaussian noise of standard deviation 0.5 to the array `X`."""
    return X + np.random.default_rng(0).normal(0, 0.5, X.shape).astype(np.float32)


def add_outliers(values, fraction=0.01, magnitude=300):
    """Add `magnitude` to a random `fraction` of the elements of the array `values`."""
    is_outlier = np.random.default_rng(0).random(values.shape) < fraction
    return (values + magnitude * is_outlier).astype(np.float32)


def sample_counts(y):
    """Draw Poisson counts whose log rate is linear in the standardized targets `y`."""
    return np.random.default_rng(0).poisson(np.exp(1.5 + 0.8 * y)).astype(np.float32)


def make_basis_expansion():
    """Expand one normal variable in 25 Gaussian bumps, of which the outer ones are nearly zero."""
    position = np.random.default_rng(0).normal(size=(3000, 1))
    X = np.exp(-((position - np.linspace(-6, 6, 25)) ** 2) / 0.18).astype(np.float32)
    y = np.sin(2 * position) + np.random.default_rng(1).normal(0, 0.1, position.shape)
    return X[:500], X[500:], y[:500], y[500:]


def make_image_coordinates():
    """Sample a synthetic image as a function of its two coordinates."""
    X = np.random.default_rng(0).uniform(-1, 1, (4000, 2))
    y = np.sin(12 * X.prod(1)) + np.cos(20 * np.linalg.norm(X, axis=1))
    return _split(X, y[:, None])


def make_unit_square():
    """Sample the unit square, with the solution `sin(πx) sin(πy)` of a Poisson equation."""
    X = np.random.default_rng(0).random((2000, 2))
    return _split(X, np.sin(np.pi * X).prod(1, keepdims=True))


def make_ratings():
    """Generate (user, item) pairs and ratings from a model of rank 4 with user and item biases."""
    rng = np.random.default_rng(0)
    users, items = rng.normal(size=(2, 100, 5))
    pairs = rng.integers(100, size=(12_000, 2))
    left, right = users[pairs[:, 0]], items[pairs[:, 1]]
    ratings = 3 + (left[:, 0] + right[:, 0]) / 2 + (left[:, 1:] * right[:, 1:]).sum(1) / 3
    ratings += rng.normal(0, 0.3, len(pairs))
    return train_test_split(pairs, ratings[:, None], random_state=0)


def make_forecasts():
    """Generate windows of shape `(count, 16, 1)` of a noisy seasonal series, and the next step."""
    time = np.arange(5016)
    series = np.sin(time / 2) * (1 + np.sin(time / 9)) + np.random.default_rng(0).normal(
        0, 0.2, 5016
    )
    windows = np.lib.stride_tricks.sliding_window_view(series, 17)
    return _split(windows[:, :16, None], windows[:, 16:])


def load_letter_pairs():
    """Load pairs of letters as 32 columns, with the target 1 if they are the same letter."""

    def make_pairs(X, y):
        rng = np.random.default_rng(0)
        order = np.argsort(y, kind="stable")
        partners = np.where(rng.random(len(y)) < 0.5, np.roll(order, 1), rng.permutation(order))
        return np.hstack([X[order], X[partners]]), (y[order] == y[partners]).astype(np.float32)

    X_train, X_test, y_train, y_test = data.load_encoded_table("letter")
    (X_train, y_train), (X_test, y_test) = make_pairs(X_train, y_train), make_pairs(X_test, y_test)
    return X_train, X_test, y_train, y_test
