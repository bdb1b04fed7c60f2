"""The methods of `Loss` that the dense network uses, against SciPy and the array API methods."""

import numpy as np
import pytest
from scipy import optimize
from sklearn import metrics

from headstart import Network
from headstart.core.losses import LOSSES, OUTPUT_LOSSES
from headstart.network.targets import to_output_layout

ROW_COUNT = 2000


def make_logits_and_targets(output, logit_scale=1.0):
    """Return logits (3, ROW_COUNT), and targets that are drawn from `logit_scale` times them."""
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(3, ROW_COUNT))
    if output == "exp":
        return logits / 2, rng.gamma(2, np.exp(logit_scale * logits / 2) / 2).T
    noise = {"linear": rng.normal, "sigmoid": rng.logistic, "softmax": rng.gumbel}[output]
    noisy = (logit_scale * logits + noise(size=logits.shape)).T
    targets = {"linear": noisy, "sigmoid": 1.0 * (noisy > 0), "softmax": noisy.argmax(axis=1)}
    return logits, targets[output]


def compute_mean_row_loss(loss, logits, targets):
    targets_t = to_output_layout(targets, logits)
    return loss.compute_loss_and_gradient_inplace(logits.copy(), targets_t).mean()


@pytest.mark.parametrize(("output", "factor"), [("linear", 1.5), ("sigmoid", 3), ("softmax", 1)])
def test_inplace_methods_match_array_api_methods(output, factor):
    loss = OUTPUT_LOSSES[output]
    logits, targets = make_logits_and_targets(output)
    expected_loss = factor * loss.compute_loss(logits.T, targets)
    assert compute_mean_row_loss(loss, logits, targets) == pytest.approx(expected_loss)
    np.testing.assert_allclose(loss.predict_inplace(logits.copy()).T, loss.predict(logits.T))


@pytest.mark.parametrize("name", LOSSES)
def test_baseline_row_loss_is_minimum_over_constant_logits(name):
    loss = LOSSES[name]
    logits, targets = make_logits_and_targets(loss.output_activation)
    minimum = optimize.minimize(
        lambda bias: compute_mean_row_loss(loss, 0 * logits + bias[:, None], targets), np.zeros(3)
    )
    assert loss.compute_baseline_row_loss(targets) == pytest.approx(minimum.fun, rel=1e-5)


@pytest.mark.parametrize("output", ["linear", "sigmoid", "softmax"])
def test_calibration_minimizes_loss(output):
    loss = OUTPUT_LOSSES[output]
    logits, targets = make_logits_and_targets(output, logit_scale=0.4)
    if not loss.is_regression:
        logits += [[3], [0], [-1]]
    minimum = optimize.minimize(
        lambda x: compute_mean_row_loss(loss, x[0] * logits + x[1:, None], targets), [1, 0, 0, 0]
    )
    targets_t = to_output_layout(targets, logits)
    calibration = loss.fit_calibration(logits, targets_t, np.ones(ROW_COUNT))
    assert calibration.scale == pytest.approx(minimum.x[0], rel=0.01)
    calibrated_loss = compute_mean_row_loss(loss, calibration.apply(logits), targets)
    assert calibrated_loss == pytest.approx(minimum.fun, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "reference", "factor"),
    [
        ("poisson", metrics.mean_poisson_deviance, 0.5),
        ("gamma", metrics.mean_gamma_deviance, 0.5),
        ("absolute_error", metrics.mean_absolute_error, 1),
    ],
)
def test_regression_loss_matches_scikit_learn(name, reference, factor):
    loss = LOSSES[name]
    logits, targets = make_logits_and_targets(loss.output_activation)
    expected = factor * reference(targets.ravel(), loss.predict(logits.T).ravel())
    assert loss.compute_loss(logits.T, targets) == pytest.approx(expected)
    assert compute_mean_row_loss(loss, logits, targets) == pytest.approx(3 * expected)


@pytest.mark.parametrize("name", ["poisson", "gamma", "absolute_error"])
def test_network_trains_and_keeps_its_loss(name, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 2))
    expected = np.exp(1 + X @ [0.5, -0.3])
    if name == "absolute_error":
        expected = np.log(expected) + 3
        y = expected + rng.exponential(size=ROW_COUNT) - np.log(2)  # The median is `expected`.
    else:
        y = rng.poisson(expected) if name == "poisson" else rng.gamma(2, expected / 2)
    network = Network([2, 1], output=LOSSES[name].output_activation, seed=0, loss=name)
    assert network.check_gradient(X, y) < 1e-7
    network.fit(X, y).save(tmp_path / "model")
    loaded = Network.load(tmp_path / "model")
    assert loaded.loss == name
    np.testing.assert_allclose(loaded.predict(X), expected, rtol=0.1)


def test_loss_must_match_output_and_targets():
    with pytest.raises(ValueError, match="must be one of 'poisson', 'gamma'"):
        Network([1, 1], output="exp", loss="absolute_error")
    with pytest.raises(ValueError, match="needs targets above 0"):
        Network([1, 1], output="exp", loss="gamma").fit([[0], [1]], [0, 1])
