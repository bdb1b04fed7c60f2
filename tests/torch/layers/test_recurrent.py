"""Models with recurrent layers and cells, packed sequences and padding."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import headstart
from headstart.methods import METHODS
from headstart.torch.layers import find_layers
from headstart.torch.layers.recurrent import PaddedSequences
from tests.models import LambdaModule, RecurrentClassifier
from tests.support import (
    assert_state_equal,
    clone_state,
    compute_accuracy,
    get_layer_statuses,
    make_sequences,
)

RNN_CONFIGS = [
    (nn.RNN, {"nonlinearity": "relu"}),
    (nn.RNN, {"num_layers": 2, "bias": False}),
    (nn.GRU, {"bidirectional": True}),
    (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 12}),
]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("rnn_class", "options"), RNN_CONFIGS)
@pytest.mark.parametrize("method", METHODS)
def test_stacked_and_bidirectional_layers(rnn_class, options, method):
    X, y = make_sequences()
    rnn = rnn_class(6, 24, batch_first=True, **options)
    model = LambdaModule(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=rnn, head=nn.LazyLinear(3))
    initial_state = clone_state(rnn)
    headstart.initialize(model, X, y, method=method, strict=True)
    assert model(X).isfinite().all()
    for name, value in clone_state(rnn).items():
        assert torch.equal(value, initial_state[name]) == (method == "head")
    if method in ("auto", "ideal"):
        assert compute_accuracy(model(X), y) > (0.9 if method == "auto" else 0.6)


def test_layerwise_execution_matches_module():
    rnn = nn.GRU(3, 4, 2, batch_first=True, bidirectional=True)
    x = torch.randn(3, 5, 3)
    lengths = torch.tensor([5, 2, 4])
    (layer,), steps = find_layers(rnn), x
    with torch.no_grad():
        for suffixes in layer._suffixes_by_level:
            steps = torch.cat(
                [
                    layer.compute_states(PaddedSequences(steps, lengths), suffix)
                    for suffix in suffixes
                ],
                -1,
            )
        expected = rnn(pack_padded_sequence(x, lengths, True, False))[0]
    torch.testing.assert_close(
        pack_padded_sequence(steps, lengths, True, False).data, expected.data
    )


@pytest.mark.parametrize("row_count", [200, 20])
@pytest.mark.parametrize("has_step_targets", [False, True])
def test_time_major_inputs(has_step_targets, row_count):
    X, y = make_sequences(row_count, step_count=20)
    X, y = X.transpose(0, 1), y.expand(20, -1) if has_step_targets else y
    step_index = slice(None) if has_step_targets else -1
    model = LambdaModule(
        lambda m, x: m.head(m.rnn(x)[0][step_index]), rnn=nn.GRU(6, 16), head=nn.Linear(16, 3)
    )
    headstart.initialize(model, X, y)
    assert compute_accuracy(model(X), y) > 0.9


@pytest.mark.parametrize("rnn_class", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("has_step_targets", [False, True])
def test_cells_are_fitted_on_all_steps(rnn_class, has_step_targets):
    def forward(m, x):
        state, outputs = None, []
        for step in x.unbind(1):
            state = m.cell(step, state)
            hidden = state[0] if rnn_class is nn.LSTMCell else state
            outputs.append(m.head(hidden) if has_step_targets else hidden)
        return torch.stack(outputs, 1) if has_step_targets else m.head(hidden)

    (X, y), model = (
        make_sequences(),
        LambdaModule(forward, cell=rnn_class(6, 16), head=nn.Linear(16, 3)),
    )
    X[:, 0] = 0
    y = y[:, None].expand(-1, 7) if has_step_targets else y
    assert set(get_layer_statuses(headstart.initialize(model, X, y)).values()) == {"fitted"}
    assert compute_accuracy(model(X), y) > 0.8


def make_packing_model(enforce_sorted=False):
    def forward(m, x, lengths):
        return m.head(m.rnn(pack_padded_sequence(m.stem(x), lengths, True, enforce_sorted))[1][0])

    return LambdaModule(forward, stem=nn.Linear(6, 8), rnn=nn.GRU(8, 16), head=nn.Linear(16, 3))


@pytest.mark.parametrize("method", ["auto", "lsuv", "ideal"])
def test_padding_is_excluded_from_statistics(method):
    (X, y), lengths = make_sequences(), torch.randint(2, 8, (200,))
    first = make_packing_model()
    second = copy.deepcopy(first)
    for model, padding_value in ((first, 0.0), (second, 1e3)):
        padded = X.masked_fill((torch.arange(7) >= lengths[:, None])[..., None], padding_value)
        report = headstart.initialize(model, (padded, lengths), y, method=method, seed=0)
        assert set(get_layer_statuses(report).values()) == {"fitted"}
    assert_state_equal(second, clone_state(first))


def test_batches_stay_sorted_by_length():
    (X, y), model = make_sequences(), make_packing_model(enforce_sorted=True)
    lengths = torch.randint(3, 8, (50,)).sort(descending=True)[0]
    batches = zip(X.split(50), y.split(50), strict=True)
    headstart.initialize(model, [(inputs, lengths, labels) for inputs, labels in batches])
    assert compute_accuracy(model(X[:50], lengths), y[:50]) > 0.9


def test_packed_sequence_input():
    (X, y), model = make_sequences(), RecurrentClassifier(nn.LSTM, 6, 16, 3)
    packed = pack_padded_sequence(X, torch.randint(3, 8, (200,)), True, False)
    headstart.initialize(model, packed, y)
    assert compute_accuracy(model(packed), y) > 0.9


@pytest.mark.parametrize("batching", ["unbatched", "padded", "padded list"])
def test_variable_length_sequences(batching):
    (X, y), model = make_sequences(), RecurrentClassifier(nn.GRU, 6, 16, 3)
    examples = [(x[: 5 + index % 3], label) for index, (x, label) in enumerate(TensorDataset(X, y))]

    def collate_padded(items):
        return pad_sequence([x for x, _ in items], True), torch.stack([label for _, label in items])

    loader = (
        DataLoader(examples, 1)
        if batching == "unbatched"
        else DataLoader(examples, 2, collate_fn=collate_padded)
    )
    headstart.initialize(model, list(loader) if batching == "padded list" else loader)
    assert compute_accuracy(model(X), y) > 0.85
