"""Optimizers against PyTorch's, initialization, divergence and argument errors."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris

from headstart import Network
from headstart.methods import METHODS, Uniform
from headstart.network.engine import MLPEngine
from headstart.network.optimizers import OPTIMIZER_CLASSES, OptimizerConfig, OptimizerState

XOR = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])
X, y = load_iris(return_X_y=True)
X = (X - X.mean(axis=0)) / X.std(axis=0)


@pytest.mark.parametrize(
    ("config", "create_reference"),
    [
        (OptimizerConfig("gd", 150), lambda p: torch.optim.SGD(p, 0.05)),
        (OptimizerConfig("sgd", 150), lambda p: torch.optim.SGD(p, 0.05, 0.9, nesterov=True)),
        (
            OptimizerConfig("sgd", 150, momentum=0.5, nesterov=False),
            lambda p: torch.optim.SGD(p, 0.05, 0.5),
        ),
        (OptimizerConfig("adam", 150), lambda p: torch.optim.Adam(p, 0.05)),
        (
            OptimizerConfig("adam", 150, momentum=0.5, beta_2=0.9, epsilon=0.01),
            lambda p: torch.optim.Adam(p, 0.05, (0.5, 0.9), 0.01),
        ),
    ],
)
def test_optimizer_matches_pytorch(config, create_reference):
    net = Network([4, 6, 3], "tanh", "softmax", seed=0)
    model = net.to_torch()
    torch_optimizer = create_reference(model.parameters())
    engine = MLPEngine(net.architecture, net.theta, requires_grad=True)
    state = OptimizerState(np.zeros_like(net.theta))
    optimizer = OPTIMIZER_CLASSES[config.optimizer](net.architecture, config, state)
    for _ in range(30):
        engine.forward(X)
        engine.backward(y, 1 / len(X))
        optimizer.step(net.theta, engine, 0.05, 0.0)
        torch_optimizer.zero_grad()
        torch.nn.functional.nll_loss(model(torch.tensor(X)).log(), torch.tensor(y)).backward()
        torch_optimizer.step()
    np.testing.assert_allclose(net.forward(X), model(torch.tensor(X)).detach(), atol=1e-8)


def test_gradient_descent_matches_textbook_loop():
    net = Network([4, 5, 3], l2=1.0, seed=0, init="uniform")
    theta = net.theta.copy()
    for _ in range(20):
        theta -= 0.5 * net.cost(theta, X, y)[1]
    net.fit(X, y, optimizer="gd", steps=20, learning_rate=0.5)
    np.testing.assert_allclose(net.theta, theta, atol=1e-12)
    assert net.history.steps == list(range(1, 21))


@pytest.mark.parametrize("optimizer", ["auto", "gd", "sgd", "adam", "lbfgs"])
def test_every_optimizer_learns_iris(optimizer):
    net = Network([4, 8, 3], l2=0.1, seed=0, init="uniform")
    net.fit(X, y, optimizer=optimizer, steps=None)
    assert np.mean(net.predict(X) == y) > 0.95
    assert net.history.cost[-1] < net.history.cost[0] / 2


def test_default_optimizer_reaches_lbfgs_minimum():
    nets = [Network([4, 3], output="softmax", l2=1.0, seed=0) for _ in range(2)]
    nets[0].fit(X, y)
    nets[1].fit(X, y, optimizer="lbfgs")
    cost, min_cost = (net.cost(net.theta, X, y)[0] for net in nets)
    assert cost == pytest.approx(min_cost, rel=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_default_fit_learns_xor(seed):
    assert Network([2, 4, 1], seed=seed).fit(*XOR).predict(XOR[0]).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"he", "xavier", "uniform", "lsuv"}))
def test_data_dependent_initializer_beats_chance(method):
    net = Network([4, 12, 3], "relu", "softmax", seed=0).initialize(X, y, method)
    assert np.mean(net.predict(X) == y) > 0.6


def test_uniform_initializer_respects_radius():
    theta = Network([30, 30, 1], seed=0, init=Uniform(0.12)).theta
    assert 0.11 < abs(theta).max() <= 0.12


def test_fit_does_not_reinitialize_assigned_weights():
    net = Network([4, 3], seed=0)
    net.weights[0][:] = 0.25
    net.fit(X, y, optimizer="gd", steps=1, learning_rate=1e-9)
    np.testing.assert_allclose(net.theta, 0.25, atol=1e-8)


def test_seed_determines_weights():
    first, repeated, reseeded = (
        Network([4, 5, 3], seed=s).fit(X, y, steps=9).theta for s in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, reseeded)


def test_fit_handles_unscaled_features():
    X_unscaled = load_iris().data * [1e3, 1e2, 1e-2, 1e-3]
    assert np.mean(Network([4, 8, 3], seed=0).fit(X_unscaled, y).predict(X_unscaled) == y) > 0.95


def test_predict_returns_targets_in_original_form():
    names = np.array(["setosa", "versicolor", "virginica"])[y]
    assert np.mean(Network([4, 6, 3], seed=0).fit(X, names).predict(X) == names) > 0.95
    assert np.mean(Network([4, 6, 3], seed=0).fit(X, y + 1).predict(X) == y + 1) > 0.95
    signs = 1 * (X > 0)
    assert np.mean(Network([4, 8, 4], seed=0).fit(X, signs).predict(X) == signs) > 0.95
    values = X @ [1, -2, 0, 0.5]
    net = Network([4, 1], output="linear", seed=0).fit(X, values)
    np.testing.assert_allclose(net.predict(X), values, atol=0.02)


def test_divergent_learning_rate_raises_and_preserves_weights():
    net = Network([4, 8, 1], "relu", "linear", seed=0)
    before = net.theta.copy()
    with pytest.raises(ValueError, match="learning rate 50 is too high"):
        net.fit(X, y, optimizer="gd", learning_rate=50)
    assert np.array_equal(net.theta, before)
    assert not net.history.cost


@pytest.mark.parametrize("optimizer", ["gd", "sgd"])
def test_divergent_default_learning_rate_backs_off(monkeypatch, optimizer):
    monkeypatch.setattr(OPTIMIZER_CLASSES[optimizer], "default_learning_rate", 30.0)
    values = X @ [1, -2, 0, 0.5]
    net = Network([4, 1], output="linear", seed=0, init="uniform")
    net.fit(X, values, optimizer=optimizer, steps=500)
    assert np.mean((net.predict(X) - values) ** 2) < 0.05


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Network([4]), "two or more positive integers"),
        (lambda: Network([4, 0, 1]), "two or more positive integers"),
        (lambda: Network([4, 1], "gelu"), "activation must be one of"),
        (lambda: Network([4, 1], output="softmax"), "always 1"),
        (lambda: Network([4, 1], l2=-1), "l2 must be"),
        (lambda: Network([4, 10**6, 1]), "too large"),
        (lambda: Network([3, 3]).fit(X, y), "has 3 inputs"),
        (lambda: Network([4, 2]).fit(X, y), "3 distinct labels"),
        (lambda: Network([4, 3]).fit(X, y[1:]), "one target for each"),
        (lambda: Network([4, 3]).fit(X * [1, np.nan, 1, 1], y), "row 0, column 1"),
        (lambda: Network([4, 3]).fit(X.astype(str), y), "real numbers"),
        (lambda: Network([4, 4]).fit(X, X), 'output="linear"'),
        (lambda: Network([4, 3]).fit(X, y, steps=0), "steps must be"),
        (lambda: Network([4, 3]).fit(X, y, optimizer="gd", batch_size=5), "all rows at once"),
        (lambda: Network([4, 3]).cost(np.zeros(3), X, y), "theta must have shape"),
    ],
)
def test_invalid_argument_error_names_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_history_plot_shows_cost(tmp_path):
    net = Network([2, 4, 1], seed=0).fit(*XOR, steps=20)
    figure = net.history.plot(tmp_path / "cost.png")
    assert list(figure.axes[0].lines[0].get_ydata()) == net.history.cost
    assert (tmp_path / "cost.png").read_bytes().startswith(b"\x89PNG")


def test_training_imports_no_heavy_library():
    code = (
        "import sys, headstart; headstart.Network([1, 2, 1]).fit([[0], [1]], [0, 1]);"
        "print({'torch', 'sklearn', 'matplotlib', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
