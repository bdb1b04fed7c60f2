"""The split search against scikit-learn's tree, and the rule features against their definition."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from headstart.core.losses import BinaryCrossEntropy, CrossEntropy, SquaredError
from headstart.tables.preprocessing.boosting import find_tree_splits
from headstart.tables.preprocessing.rules import RuleEncoder, RuleOptions

HARD_RULES = RuleOptions(tree_count=5, threshold_count=8, conjunction_count=8, softness=0)


def fit_rules(X, targets_t, loss, options=HARD_RULES):
    weights = np.ones(len(X), np.float32)
    rng = np.random.default_rng(0)
    return RuleEncoder.fit(X, targets_t.astype(np.float32), weights, loss, options, rng)


@settings(max_examples=20)
@given(seed=st.integers(0, 2**32))
def test_root_split_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(12, size=(600, 5)).astype(np.float32)
    y = 3 * (X[:, rng.integers(5)] > rng.integers(11)) + 0.3 * rng.normal(size=600)
    tree = DecisionTreeRegressor(max_depth=1).fit(X, y).tree_
    splits = find_tree_splits(X, y[None], np.ones(600), SquaredError(), 1, rng)
    (condition,) = splits[0].path
    assert (condition.feature_index, condition.threshold) == (tree.feature[0], tree.threshold[0])


@pytest.mark.parametrize("loss", [SquaredError(), BinaryCrossEntropy(), CrossEntropy()], ids=repr)
@pytest.mark.parametrize("feature_count", [4, 200])
def test_conjunction_is_recovered(loss, feature_count):
    X = np.random.default_rng(0).integers(10, size=(2000, feature_count)).astype(np.float32)
    y = (X[:, 1] > 6) & (X[:, -1] < 4)
    rules = fit_rules(X, np.array([y, ~y] if loss.is_multiclass else [y]), loss)
    assert min(abs(values - (y - y.mean())).max() for values in rules.transform(X.T)) < 1e-5


def test_features_match_their_definition():
    X = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    rules = fit_rules(X, (X[:, 0] * X[:, 1])[None], SquaredError(), RuleOptions(5, 4, 4, 0.3))
    conditions = np.stack([rules.source_indices, rules.thresholds, rules.slopes]).T
    expected = np.array(
        [
            [
                min(
                    np.clip((row[int(index)] - threshold) * slope, -0.5, 0.5)
                    for index, threshold, slope in rule
                )
                for rule in conditions
            ]
            for row in X
        ]
    )
    expected = np.hstack([X, expected - expected.mean(axis=0)])
    np.testing.assert_allclose(rules.append_features(X), expected, atol=1e-5)


def test_constant_features_or_target_give_no_rules():
    X = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)
    assert fit_rules(0 * X, X.T[:1], SquaredError()) is None
    assert fit_rules(X, np.ones((1, 50)), SquaredError()) is None
