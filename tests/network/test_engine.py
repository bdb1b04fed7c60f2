"""The cost and its gradient, against PyTorch's autograd and slow obvious code."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch.nn import functional as F

from headstart import Network
from headstart.network import ACTIVATIONS
from headstart.network.engine import MLPEngine
from headstart.network.noise import Dropout

OUTPUTS = ["sigmoid", "softmax", "linear"]


def make_dataset(layers, output, row_count=17, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, layers[0]))
    Y = rng.normal(size=(row_count, layers[-1]))
    if output == "softmax":
        return X, np.eye(layers[-1])[Y.argmax(axis=1)]
    return X, Y if output == "linear" else 1.0 * (Y > 0)


def compute_autograd_cost(net, X, Y):
    model = net.to_torch()
    linears = [module for module in model if isinstance(module, torch.nn.Linear)]
    z = (model if net.output == "linear" else model[:-1])(torch.tensor(X))
    Y = torch.tensor(Y)
    cost = {
        "sigmoid": lambda: F.binary_cross_entropy_with_logits(z, Y, reduction="sum"),
        "softmax": lambda: F.cross_entropy(z, Y, reduction="sum"),
        "linear": lambda: F.mse_loss(z, Y, reduction="sum") / 2,
    }[net.output]()
    cost = (cost + net.l2 / 2 * sum(layer.weight.square().sum() for layer in linears)) / len(X)
    cost.backward()
    gradients = [torch.column_stack([m.bias.grad, m.weight.grad]).ravel() for m in linears]
    return cost.item(), torch.cat(gradients).numpy()


def test_exponential_output_matches_autograd():
    net = Network([3, 4, 2], "tanh", "exp", seed=0)
    X, Y = make_dataset(net.layers, "linear")
    Y = np.round(Y**2)
    model = net.to_torch()
    means = model(torch.tensor(X))
    np.testing.assert_allclose(means.detach(), net.forward(X))
    F.poisson_nll_loss(means.log(), torch.tensor(Y), reduction="sum").backward()
    gradients = [torch.column_stack([m.bias.grad, m.weight.grad]).ravel() for m in model[::2]]
    expected = torch.cat(gradients).numpy() / len(X)
    np.testing.assert_allclose(net.cost(net.theta, X, Y)[1], expected, rtol=0, atol=1e-10)


def assert_matches_autograd(net, X, Y):
    cost, gradient = net.cost(net.theta, X, Y)
    expected_cost, expected_gradient = compute_autograd_cost(net, X, Y)
    assert cost == pytest.approx(expected_cost, abs=1e-10)
    assert gradient.dtype == np.float64
    np.testing.assert_allclose(gradient, expected_gradient, rtol=0, atol=1e-10)


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradient_matches_autograd_and_central_differences(activation, output):
    net = Network([5, 7, 4, 3], activation, output, l2=0.7, seed=0)
    X, Y = make_dataset(net.layers, output)
    assert_matches_autograd(net, X, Y)
    assert net.check_gradient(X, Y) < 1e-7


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=5),
    st.sampled_from(list(ACTIVATIONS)),
    st.sampled_from(OUTPUTS),
    st.sampled_from([1, 2, 30]),
)
def test_random_architecture_matches_autograd(layers, activation, output, row_count):
    layers[-1] += output == "softmax"
    net = Network(layers, activation, output, l2=0.1, seed=1)
    assert_matches_autograd(net, *make_dataset(layers, output, row_count))


def test_chunked_gradient_matches_autograd():
    net = Network([3, 2000, 2], "tanh", "softmax", seed=0)
    assert_matches_autograd(net, *make_dataset(net.layers, "softmax", row_count=600))


def test_cost_matches_textbook_formula():
    net = Network([3, 4, 2], l2=1.5, seed=0)
    X, Y = make_dataset(net.layers, "sigmoid")
    total = 0
    for a, y in zip(X, Y, strict=True):
        for matrix in net.weights:
            a = 1 / (1 + np.exp(-matrix @ np.r_[1, a]))
        total -= (y * np.log(a) + (1 - y) * np.log(1 - a)).sum()
    total += 1.5 / 2 * sum((matrix[:, 1:] ** 2).sum() for matrix in net.weights)
    assert net.cost(net.theta, X, Y)[0] == pytest.approx(total / len(X), rel=1e-12)


@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
def test_cost_is_exact_with_saturated_outputs(output):
    net = Network([4, 3], output=output, seed=0)
    net.theta = 1e4 * net.theta
    X, Y = make_dataset(net.layers, output)
    cost, gradient = net.cost(net.theta, X, Y)
    expected_cost, expected_gradient = compute_autograd_cost(net, X, Y)
    assert cost == pytest.approx(expected_cost, rel=1e-12)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=0, atol=1e-10)


def test_labels_and_one_hot_targets_have_equal_cost():
    net = Network([4, 5, 3], seed=0)
    X, Y = make_dataset(net.layers, "softmax")
    assert net.cost(net.theta, X, Y)[0] == net.cost(net.theta, X, Y.argmax(axis=1))[0]


def test_gradient_check_detects_wrong_derivative(monkeypatch):
    def apply_tanh_with_wrong_derivative(z, derivative, scratch):
        np.tanh(z, out=z)
        derivative[:] = 1 - z

    monkeypatch.setitem(ACTIVATIONS, "tanh", apply_tanh_with_wrong_derivative)
    net = Network([4, 5, 3], "tanh", seed=0)
    assert net.check_gradient(*make_dataset(net.layers, "sigmoid")) > 1e-2


def test_gradient_includes_dropout_mask():
    net = Network([4, 6, 5, 2], "tanh", "linear", seed=0)
    X, Y = make_dataset(net.layers, "linear")

    def compute_cost(theta):
        engine = MLPEngine(net.architecture, theta, requires_grad=True)
        engine.forward(X, Dropout(0.4, 6 * len(X), np.random.default_rng(0)))
        return engine.backward(Y, 1.0), engine.gradient

    offset = 1e-6 * np.random.default_rng(1).normal(size=net.parameter_count)
    change = (compute_cost(net.theta + offset)[0] - compute_cost(net.theta - offset)[0]) / 2
    assert change == pytest.approx(compute_cost(net.theta)[1] @ offset, rel=1e-6)
    assert compute_cost(net.theta)[0] != pytest.approx(len(X) * net.cost(net.theta, X, Y)[0])


def test_scipy_minimizes_cost_to_ridge_solution():
    net = Network([4, 1], output="linear", l2=3.0, seed=0)
    X, Y = make_dataset(net.layers, "linear", row_count=50)
    minimizer = minimize(net.cost, net.theta, args=(X, Y), jac=True, tol=1e-12).x
    A = np.column_stack([np.ones(len(X)), X])
    ridge = np.linalg.solve(A.T @ A + np.diag([0, 3, 3, 3, 3]), A.T @ Y[:, 0])
    np.testing.assert_allclose(minimizer, ridge, atol=1e-7)
