"""The defining property of each `auto` rule for RNN, GRU and LSTM layers."""

import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

from tests.models import LambdaModule, RecurrentClassifier
from tests.torch.rules.measurements import (
    assert_centered,
    assert_orthogonal,
    assert_partially_whitened,
    compute_pooled_std,
    initialize_model,
    make_correlated_data,
)

HIDDEN_SIZE = 64


def initialize_rnn(rnn_class, step_count, **options):
    """Return an initialized batch-first recurrent layer and the inputs that it was fitted on."""
    X, y = make_correlated_data(100, step_count, 12)
    model = LambdaModule(
        lambda m, x: m.head(m.rnn(x)[0].mean(1)),
        rnn=rnn_class(12, HIDDEN_SIZE, batch_first=True, **options),
        head=nn.LazyLinear(3),
    )
    initialize_model(model, X, y)
    return model.rnn, X


def compute_input_preactivations(rnn, inputs, suffix="_l0"):
    """Return the gates' pre-activations for a zero hidden state."""
    bias = getattr(rnn, f"bias_ih{suffix}") + getattr(rnn, f"bias_hh{suffix}")
    return functional.linear(inputs, getattr(rnn, f"weight_ih{suffix}"), bias)


def assert_chrono_biases(biases, step_count):
    """Assert that `biases` are uniform on [0, log(step_count)] (Tallec and Ollivier, 2018)."""
    assert -1e-3 < biases.min() < biases.max() < math.log(step_count) + 1e-3
    assert stats.kstest(biases, stats.uniform(0, math.log(step_count)).cdf).pvalue > 1e-3


@pytest.mark.parametrize(("rnn_class", "expected_gain"), [(nn.LSTM, 1.0), (nn.GRU, 1.5)])
def test_recurrent_weight_of_each_gate_is_orthogonal(rnn_class, expected_gain):
    rnn, _ = initialize_rnn(rnn_class, 10, num_layers=2, bidirectional=True)
    for suffix in ("l0", "l0_reverse", "l1", "l1_reverse"):
        gate_weights = getattr(rnn, f"weight_hh_{suffix}").split(HIDDEN_SIZE)
        for weight in gate_weights:
            assert_orthogonal(weight, expected_gain)
        assert not torch.allclose(gate_weights[0], gate_weights[1])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_lstm_projection_is_orthogonal():
    rnn, _ = initialize_rnn(nn.LSTM, 10, proj_size=16)
    assert_orthogonal(rnn.weight_hr_l0)


@pytest.mark.parametrize("step_count", [5, 40])
def test_lstm_forget_biases_span_the_sequence_length(step_count):
    rnn, X = initialize_rnn(nn.LSTM, step_count)
    mean_preactivations = compute_input_preactivations(rnn, X).mean((0, 1))
    input_gate, forget_gate, cell_gate, output_gate = mean_preactivations.chunk(4)
    assert_chrono_biases(forget_gate, step_count)
    torch.testing.assert_close(input_gate, -forget_gate / 2, atol=1e-3, rtol=0)
    assert torch.cat([cell_gate, output_gate]).abs().max() < 1e-3


@pytest.mark.parametrize("step_count", [5, 40])
def test_gru_update_biases_span_the_sequence_length(step_count):
    rnn, X = initialize_rnn(nn.GRU, step_count)
    reset_gate, update_gate, new_gate = compute_input_preactivations(rnn, X).mean((0, 1)).chunk(3)
    assert_chrono_biases(update_gate, step_count)
    assert torch.cat([reset_gate, new_gate]).abs().max() < 1e-3


def test_cell_uses_its_call_count_as_the_sequence_length():
    def forward(module, x):
        state = None
        for step in x.unbind(1):
            state = module.cell(step, state)
        return module.head(state)

    X, y = make_correlated_data(100, 30, 12)
    cell = nn.GRUCell(12, HIDDEN_SIZE)
    initialize_model(LambdaModule(forward, cell=cell, head=nn.Linear(HIDDEN_SIZE, 3)), X, y)
    update_gate = compute_input_preactivations(cell, X, suffix="").mean((0, 1)).chunk(3)[1]
    assert_chrono_biases(update_gate, 30)


@pytest.mark.parametrize(
    ("rnn_class", "step_count", "expected_std"),
    [(nn.LSTM, 9, 0.6), (nn.GRU, 9, 1.0), (nn.RNN, 9, 0.75 / 3), (nn.RNN, 36, 0.75 / 6)],
)
def test_input_weights_are_partially_whitened(rnn_class, step_count, expected_std):
    rnn, X = initialize_rnn(rnn_class, step_count)
    preactivations = compute_input_preactivations(rnn, X)
    assert compute_pooled_std(preactivations) == pytest.approx(expected_std, rel=0.01)
    assert_partially_whitened(X / X.std((0, 1)), preactivations)


def test_second_layer_is_fitted_to_the_outputs_of_the_first():
    rnn, X = initialize_rnn(nn.GRU, 10, num_layers=2, bidirectional=True)
    first_layer = nn.GRU(12, HIDDEN_SIZE, batch_first=True, bidirectional=True)
    first_layer.load_state_dict({k: v for k, v in rnn.state_dict().items() if "_l0" in k})
    preactivations = compute_input_preactivations(rnn, first_layer(X)[0], "_l1")
    assert compute_pooled_std(preactivations) == pytest.approx(1.0, rel=0.01)
    assert_centered(preactivations[..., :HIDDEN_SIZE])


def test_plain_rnn_recurrence_is_a_small_rotation():
    rnn, X = initialize_rnn(nn.RNN, 30)
    assert_orthogonal(rnn.weight_hh_l0)
    rotation_angles = torch.linalg.eigvals(rnn.weight_hh_l0).angle().abs()
    assert 0.3 < rotation_angles.max() < 1.1
    assert_centered(compute_input_preactivations(rnn, X))
    assert (rnn(X)[0].abs() > 0.9).float().mean() < 0.01


@pytest.mark.parametrize("rnn_class", [nn.RNN, nn.GRU, nn.LSTM])
def test_final_state_depends_on_the_first_of_forty_steps(rnn_class):
    X, y = make_correlated_data(100, 40, 12)
    model = RecurrentClassifier(rnn_class, 12, HIDDEN_SIZE, 3)
    initialize_model(model, X, y)
    final_state = model.rnn(X.requires_grad_())[0][:, -1]
    (gradient,) = torch.autograd.grad(final_state, X, torch.randn_like(final_state))
    assert gradient[:, 0].norm() > 0.02 * gradient[:, -1].norm()
