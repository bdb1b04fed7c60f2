"""Data set loaders for PyTorch models. Each returns `(X_train, X_test, y_train, y_test)`."""

import gzip
import os
import re
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from benchmarks.table_data import REGRESSION_LOADERS, load_table

# The default is where Debian's dataset-fashion-mnist installs its files.
FASHION_MNIST_DIRECTORY = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
MNIST1D_SAMPLE_COUNT = 12_500

VOCABULARY_SIZE = 4000
PADDING_TOKEN_ID = 0
UNKNOWN_TOKEN_ID = 1
SPECIAL_TOKEN_COUNT = 2

# An IDX file begins with 4 bytes, of which the last is the number of dimensions. One big-endian
# int32 per dimension follows, and then the values.
IDX_MAGIC_BYTES = 4


def _standardize_features(X_train, X_test, y_train, y_test, axis=None):
    """Return the split with float32 features, standardized with the statistics of `X_train`.

    Args:
        axis: The axis to reduce: 0 for per-column statistics, None for one global mean and std.
    """
    mean = X_train.mean(axis)
    std = X_train.std(axis)
    scale = np.where(std > 0, std, 1)
    X_train = ((X_train - mean) / scale).astype(np.float32)
    X_test = ((X_test - mean) / scale).astype(np.float32)
    return X_train, X_test, y_train, y_test


@cache
def load_encoded_table(name, seed=0):
    """Load a table with one-hot categories and standardized columns.

    The arguments are those of `load_table`. Regression targets have shape `(row_count, 1)`.
    """
    X_train, X_test, y_train, y_test = load_table(name, seed)
    X = pd.get_dummies(pd.concat([X_train, X_test])).to_numpy(float)
    if name in REGRESSION_LOADERS:
        y_train = y_train[:, None].astype(np.float32)
        y_test = y_test[:, None].astype(np.float32)
    train_count = len(y_train)
    return _standardize_features(X[:train_count], X[train_count:], y_train, y_test, axis=0)


def _read_idx(directory, pattern):
    """Return the uint8 array in the one IDX file of `directory` that matches the glob `pattern`."""
    (path,) = Path(directory).glob(pattern)
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    dimension_count = content[IDX_MAGIC_BYTES - 1]
    shape = np.frombuffer(content, ">i4", count=dimension_count, offset=IDX_MAGIC_BYTES)
    return np.frombuffer(content, np.uint8, offset=IDX_MAGIC_BYTES + shape.nbytes).reshape(shape)


@cache
def load_images(directory=FASHION_MNIST_DIRECTORY, train_count=20_000, test_count=4000):
    """Load the first images of an MNIST-like data set, with shape `(count, 1, height, width)`.

    Args:
        directory: Contains the four IDX files, gzipped or not.
        train_count: The number of training images.
        test_count: The number of test images.
    """
    images = []
    labels = []
    # The second prefix matches "t10k" and "test".
    for prefix, count in (("*train-", train_count), ("*t[1e][0s][kt]-", test_count)):
        images.append(_read_idx(directory, f"{prefix}images*")[:count, None].astype(np.float32))
        labels.append(_read_idx(directory, f"{prefix}labels*")[:count].astype(np.int64))
    return _standardize_features(*images, *labels)


def load_image_sequences():
    """Load Fashion-MNIST as sequences of pixel rows, with shape `(count, 28, 28)`."""
    X_train, X_test, y_train, y_test = load_images()
    return X_train[:, 0], X_test[:, 0], y_train, y_test


def load_digit_images():
    """Load scikit-learn's handwritten digits, with shape `(count, 1, 8, 8)`."""
    X_train, X_test, y_train, y_test = load_table("digits")
    images = (frame.to_numpy().reshape(-1, 1, 8, 8) for frame in (X_train, X_test))
    return _standardize_features(*images, y_train, y_test)


@cache
def load_mnist1d():
    """Generate MNIST-1D, with shape `(count, 40, 1)`."""
    from mnist1d.data import get_dataset_args, make_dataset

    config = get_dataset_args()
    config.num_samples = MNIST1D_SAMPLE_COUNT
    dataset = make_dataset(config)
    return _standardize_features(
        dataset["x"][..., None], dataset["x_test"][..., None], dataset["y"], dataset["y_test"]
    )


@cache
def make_distribution_sequences(sample_count=6000):
    """Generate `sample_count` sequences of 20 time steps and 10 features, in three classes.

    The class is the distribution of the values: standard normal, uniform on ±1 or standard Laplace.
    """
    rng = np.random.default_rng(0)
    count_per_class = sample_count // 3
    shape = (count_per_class, 20, 10)
    X = np.concatenate([rng.normal(size=shape), rng.uniform(-1, 1, shape), rng.laplace(size=shape)])
    y = np.repeat(np.arange(3), count_per_class)
    return _standardize_features(*train_test_split(X, y, random_state=0, stratify=y))


@cache
def load_sms_texts():
    """Load the SMS Spam Collection as lists of strings, from `$HEADSTART_DATA/sms_spam.csv`."""
    frame = pd.read_csv(Path(os.environ["HEADSTART_DATA"]) / "sms_spam.csv")
    y = (frame["label"] == "spam").to_numpy(np.int64)
    return train_test_split(frame["text"].tolist(), y, random_state=0, stratify=y)


def _split_words(text):
    return re.findall(r"\w+", text.lower())


@cache
def load_sms_token_ids(sequence_length=32):
    """Load the SMS messages as word IDs, padded or truncated to `(count, sequence_length)`."""
    train_texts, test_texts, y_train, y_test = load_sms_texts()
    word_counts = Counter(word for text in train_texts for word in _split_words(text))
    vocabulary = [
        word for word, _ in word_counts.most_common(VOCABULARY_SIZE - SPECIAL_TOKEN_COUNT)
    ]
    word_to_id = {word: index for index, word in enumerate(vocabulary, start=SPECIAL_TOKEN_COUNT)}

    def encode_text(text):
        token_ids = [word_to_id.get(word, UNKNOWN_TOKEN_ID) for word in _split_words(text)]
        return (token_ids + [PADDING_TOKEN_ID] * sequence_length)[:sequence_length]

    X_train = np.array([encode_text(text) for text in train_texts])
    X_test = np.array([encode_text(text) for text in test_texts])
    return X_train, X_test, y_train, y_test
