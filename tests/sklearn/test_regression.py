"""The regressor's losses and prediction intervals."""

import numpy as np
import pytest

from headstart.sklearn import MLPRegressor

TRAIN = slice(4000)
TEST = slice(4000, None)
rng = np.random.default_rng(0)
X = rng.uniform(-2, 2, size=(12_000, 4))
MEANS = np.exp(X[:, 0] + 0.5 * X[:, 1])
COUNTS = rng.poisson(MEANS * rng.gamma(1, size=len(X)))
AMOUNTS = 1e6 * MEANS * rng.gamma(2, 0.5, size=len(X))
# The noise depends on a column that the mean does not depend on.
NOISE_STDS = np.where(X[:, 2] > 0, 1.0, 0.2)
VALUES = 2 * X[:, 0] + NOISE_STDS * rng.normal(size=len(X))


def create_regressor(**parameters):
    return MLPRegressor(**{"n_estimators": 1, "max_iter": 10, "random_state": 0} | parameters)


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        ("poisson", COUNTS, MEANS),
        ("gamma", AMOUNTS, 1e6 * MEANS),
        ("absolute_error", 5 + X[:, 0] + np.exp(2 * rng.normal(size=len(X))), 6 + X[:, 0]),
    ],
    ids=["poisson", "gamma", "absolute_error"],
)
@pytest.mark.filterwarnings("ignore")
def test_loss_estimates_its_statistic(loss, y, expected, tmp_path):
    create_regressor(loss=loss, n_estimators=2).fit(X[TRAIN], y[TRAIN]).save(tmp_path / "model")
    estimator = MLPRegressor.load(tmp_path / "model")
    assert estimator.loss == estimator.model_.network.loss == loss
    ratios = estimator.predict(X[TEST]) / expected[TEST]
    assert ratios.min() > 0
    assert np.median(abs(ratios - 1)) < 0.15
    with pytest.raises(ValueError, match="original loss"):
        estimator.set_params(loss="squared_error").partial_fit(X, y)


@pytest.mark.parametrize(("loss", "value"), [("poisson", -1), ("gamma", 0)])
def test_target_outside_domain_of_loss_is_rejected(loss, value):
    with pytest.raises(ValueError, match=f"{loss}.* contains {value}"):
        create_regressor(loss=loss).fit(X[:3], [1, 2, value])


@pytest.mark.parametrize("y", [COUNTS, AMOUNTS], ids=["counts", "amounts"])
@pytest.mark.filterwarnings("ignore")
def test_default_loss_predicts_no_negative_count_or_amount(y):
    estimator = create_regressor().fit(X[:500], y[:500])
    assert estimator.predict(1.5 * X).min() >= 0
    assert estimator.predict_interval(X).min() == 0
    for _ in range(10):
        estimator.partial_fit(X[:500], -y[:500])
    assert estimator.predict(X).min() < 0


@pytest.mark.parametrize("n_estimators", [1, 4])
def test_intervals_have_coverage_and_follow_noise(n_estimators):
    estimator = create_regressor(n_estimators=n_estimators, validation_fraction=0.25)
    estimator.fit(X[TRAIN], VALUES[TRAIN])
    for coverage in (0.5, 0.9):
        lower, upper = estimator.predict_interval(X[TEST], coverage).T
        is_covered = (lower <= VALUES[TEST]) & (VALUES[TEST] <= upper)
        assert is_covered.mean() == pytest.approx(coverage, abs=0.035)
    np.testing.assert_allclose((lower + upper) / 2, estimator.predict(X[TEST]), atol=1e-5)
    narrow, wide = (np.median((upper - lower)[NOISE_STDS[TEST] == std]) for std in (0.2, 1.0))
    assert wide == pytest.approx(2 * 1.645, rel=0.2)
    assert narrow < wide / 3


def test_intervals_of_several_targets():
    y = np.column_stack([VALUES, 1e3 * (X[:, 1] + rng.normal(size=len(X)))])
    intervals = create_regressor().fit(X[TRAIN], y[TRAIN]).predict_interval(X[TEST])
    is_covered = (intervals[..., 0] <= y[TEST]) & (y[TEST] <= intervals[..., 1])
    np.testing.assert_allclose(is_covered.mean(axis=0), 0.9, atol=0.05)


def test_unavailable_interval_is_an_error():
    estimator = create_regressor().fit(X[:100], VALUES[:100])
    with pytest.raises(ValueError, match="coverage must be"):
        estimator.predict_interval(X, 90)
    with pytest.raises(ValueError, match="at least 99 validation rows"):
        estimator.predict_interval(X, 0.99)
    with pytest.raises(ValueError, match="no intervals"):
        estimator.partial_fit(X[:100], VALUES[:100]).predict_interval(X)
