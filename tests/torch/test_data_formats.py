"""Accepted data formats, and the errors for invalid data and options."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

import headstart
from tests.models import LambdaModule, make_mlp
from tests.support import assert_state_equal, clone_state, compute_accuracy, make_blobs

X, y = make_blobs()


class RowStream(IterableDataset):
    """A `DataLoader` over this dataset has a `__len__` method that raises `TypeError`."""

    def __iter__(self):
        return zip(X, y, strict=True)


DATA_FORMATS = {
    "float64 arrays": lambda: (X.double().numpy(), y.numpy().astype(np.int32)),
    "reversed views": lambda: (X.numpy()[::-1], y.numpy()[::-1]),
    "pandas": lambda: (pd.DataFrame(X.numpy()), pd.Series(y.numpy())),
    "nullable pandas": lambda: (
        pd.DataFrame(X.numpy()).astype("Float64"),
        pd.Series(y.numpy(), dtype="Int64"),
    ),
    "lists": lambda: (X.tolist(), y.tolist()),
    "integer features": lambda: (X.round().long().numpy(), y),
    "label column": lambda: (X, y[:, None]),
    "float labels": lambda: (X, y.float()),
    "one-hot labels": lambda: (X, nn.functional.one_hot(y).float()),
    "loader": lambda: (DataLoader(TensorDataset(X, y), 16, shuffle=True),),
    "loader without length": lambda: (DataLoader(RowStream(), 16),),
    "dataset": lambda: (TensorDataset(X, y),),
    "list of batches": lambda: (list(zip(X.split(7), y.split(7), strict=True)),),
    "generator": lambda: (zip(X.numpy().reshape(-1, 10, 6), y.split(10), strict=True),),
    "loader iterator": lambda: (iter(DataLoader(TensorDataset(X, y), 16)),),
    "dict batches": lambda: (
        [{"x": a, "labels": b} for a, b in zip(X.split(50), y.split(50), strict=True)],
    ),
    "dict with labels": lambda: ({"input": X, "labels": y},),
}


@pytest.mark.parametrize("format_name", DATA_FORMATS)
def test_data_format_is_accepted(format_name):
    model = make_mlp(6, 16, 3)
    assert headstart.initialize(model, *DATA_FORMATS[format_name]()).task == "classification"
    assert compute_accuracy(model(X), y) > 0.95


@pytest.mark.parametrize(
    "data",
    [
        ((X[:, :2], X[:, 2:]), y),
        ({"right": X[:, 2:], "left": X[:, :2]}, y),
        (DataLoader(TensorDataset(X[:, :2], X[:, 2:], y), 32),),
        (DataLoader([((row[:2], row[2:]), label) for row, label in zip(X, y, strict=True)], 32),),
    ],
)
def test_multiple_inputs(data):
    model = LambdaModule(
        lambda m, left, right: m.backbone(torch.cat([left, right], 1)), backbone=make_mlp(6, 16, 3)
    )
    headstart.initialize(model, *data)
    assert compute_accuracy(model(X[:, :2], X[:, 2:]), y) > 0.95


def test_graph_input_that_cannot_be_split_by_row():
    model = LambdaModule(
        lambda m, x, adjacency: m.backbone(adjacency @ x), backbone=make_mlp(6, 16, 3)
    )
    headstart.initialize(model, (X, torch.eye(300)), y)
    assert compute_accuracy(model(X, torch.eye(300)), y) > 0.95


@pytest.mark.parametrize("wrap", [lambda loader: loader, list])
def test_class_sorted_loader_is_sampled_uniformly(wrap):
    inputs, labels = make_blobs(6000)
    order = labels.argsort()
    model = make_mlp(6, 16, 3)
    loader = DataLoader(TensorDataset(inputs[order], labels[order]), 50)
    headstart.initialize(model, wrap(loader), max_rows=300)
    assert compute_accuracy(model(inputs), labels) > 0.95


def test_infinite_iterator_is_read_up_to_max_rows():
    counter = itertools.count()
    headstart.initialize(make_mlp(6, 16, 3), ((X, y) for _ in counter), max_rows=3000)
    assert next(counter) == 10


def test_loader_that_reuses_buffers():
    def generate_batches():
        inputs, labels = torch.empty(30, 6), torch.empty(30, dtype=torch.long)
        for row_indices in y.argsort().split(30):
            yield inputs.copy_(X[row_indices]), labels.copy_(y[row_indices])

    model = make_mlp(6, 16, 3)
    headstart.initialize(model, generate_batches())
    assert compute_accuracy(model(X), y) > 0.95


def test_loader_respects_sampler_and_loads_a_bounded_row_count():
    loaded_indices = set()

    class RecordingDataset(Dataset):
        def __getitem__(self, index):
            loaded_indices.add(index)
            return X[index // 2 % 300], y[index // 2 % 300]

    loader = DataLoader(RecordingDataset(), 64, sampler=SubsetRandomSampler(range(0, 200_000, 2)))
    headstart.initialize(make_mlp(6, 16, 3), loader)
    assert 0 < len(loaded_indices) < 10_000
    assert not any(index % 2 for index in loaded_indices)


def replace_last_row(tensor, value):
    tensor = tensor.clone()
    tensor[-1] = value
    return tensor


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((replace_last_row(X.repeat(100, 1), torch.nan), y.repeat(100)), "X contains NaN"),
        ((replace_last_row(X, -torch.inf), y), "X contains infinity"),
        ((X, replace_last_row(y.float(), torch.nan)), "y contains NaN"),
        ((DataLoader(TensorDataset(replace_last_row(X, torch.nan), y), 10),), "NaN"),
        (([(X, y), (replace_last_row(X, torch.inf), y)],), "infinity"),
        ((X, y[:-1]), "300 rows but y has 299"),
        ((X[:0], y[:0]), "no rows"),
        (([],), "no rows"),
        ((X, 0 * y), "only one class"),
        ((X.repeat(100, 1), replace_last_row(y.repeat(100), 3)), "label 3, outside"),
        ((X, y - 1), "label -1, outside"),
        ((X, y + 0.5), "non-integer values"),
        ((X, np.array(["a", "b", "c"])[y]), "Encode"),
        ((pd.DataFrame({"a": ["x"] * 300}), y), "Encode"),
        ((X, torch.randn(300, 2)), "shape"),
        ((X,), "y is missing"),
        (([X],), "without targets"),
        ((X.double() * 1e60, y), "range"),
    ],
)
def test_invalid_data_raises_and_leaves_model_unchanged(data, message):
    model = make_mlp(6, 16, 3)
    initial_state = clone_state(model)
    with pytest.raises(ValueError, match=message):
        headstart.initialize(model, *data)
    assert_state_equal(model, initial_state)


@pytest.mark.parametrize("slices", [(slice(-1), slice(None)), (slice(None), slice(-1))])
def test_inputs_of_unequal_length_raise(slices):
    model = LambdaModule(
        lambda m, left, right: m.backbone(torch.cat([left, right], 1)), backbone=make_mlp(12, 3)
    )
    with pytest.raises(ValueError, match="same length"):
        headstart.initialize(model, (X[slices[0]], X[slices[1]]), y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "Unknown method"),
        ({"task": "ranking"}, "task must be"),
        ({"task": "regression"}, "one column for each output"),
        ({"keep": "missing"}, "not a module"),
        ({"overwrite": nn.Linear(1, 1)}, "not a module"),
        ({"head": "0"}, "out_features=3"),
        ({"head": "1"}, "no linear"),
        ({"max_rows": 0}, "max_rows"),
        ({"seed": -1}, "seed"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        headstart.initialize(make_mlp(6, 16, 3), X, y, **options)
