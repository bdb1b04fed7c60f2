"""The encoding of text and of large categories."""

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from headstart.tables import Settings, TableModel


def create_model():
    return TableModel(Settings(seed=0, n_estimators=1, max_epochs=12))


def draw_categories(rng, category_count, row_count):
    """Return labels, and the random effect of each."""
    codes = rng.integers(category_count, size=row_count)
    return [f"shop{code}" for code in codes], rng.normal(size=category_count)[codes]


def draw_reviews(rng, row_count):
    """Return texts over a large vocabulary, and whether the sum of their words' effects is > 0."""
    words = rng.integers(2500, size=(row_count, 25))
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    return texts, rng.normal(size=2500)[words].sum(axis=1) > 0


def test_large_categories_match_ridge_regression(tmp_path):
    rng = np.random.default_rng(0)
    shops, shop_effects = draw_categories(rng, 1500, 9000)
    items, item_effects = draw_categories(rng, 700, 9000)
    X = pd.DataFrame({"shop": shops, "item": items, "x": rng.normal(size=9000)})
    y = shop_effects + item_effects + 0.3 * rng.normal(size=9000)
    linear = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge(0.1))
    linear.fit(X[:7500].drop(columns="x"), y[:7500])
    expected = linear.predict(X[7500:].drop(columns="x")) + 3 * X["x"][7500:]
    y += 3 * X["x"]
    model = create_model().fit(X[:7500], y[:7500])
    predictions = model.predict(X[7500:])
    assert r2_score(y[7500:], predictions) > r2_score(y[7500:], expected) - 0.01
    assert model.layers[0] < 20

    model.save(tmp_path / "model")
    loaded = TableModel.load(tmp_path / "model")
    assert loaded.columns == model.columns
    np.testing.assert_array_equal(loaded.predict(X[7500:]), predictions)
    unseen = pd.DataFrame({"shop": ["new"], "item": [None], "x": [1.0]})
    assert loaded.predict(unseen)[0] == pytest.approx(3, abs=0.7)


def test_text_matches_linear_model_on_tf_idf(tmp_path):
    texts, y = draw_reviews(np.random.default_rng(0), 3000)
    X = pd.DataFrame({"review": texts})
    linear = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts[:2000], y[:2000])
    expected = roc_auc_score(y[2000:], linear.decision_function(texts[2000:]))
    create_model().fit(X[:2000], y[:2000]).save(tmp_path / "model")
    model = TableModel.load(tmp_path / "model")
    assert roc_auc_score(y[2000:], model.predict_proba(X[2000:])[:, 1]) > expected - 0.03
    assert np.isfinite(model.predict_proba(pd.DataFrame({"review": [None, "unseen words"]}))).all()


def test_scores_do_not_leak_a_row_s_own_target():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"review": draw_reviews(rng, 1000)[0], "shop": draw_categories(rng, 300, 1000)[0]}
    )
    data = create_model().prepare_data(X, rng.normal(size=1000))
    features, Y, _ = data.all_rows.get_batch()
    assert abs(np.corrcoef(Y.T, features.T)[0, 1:]).max() < 0.15


def test_scores_do_not_leak_the_target_of_a_row_s_group():
    shops, effects = draw_categories(np.random.default_rng(0), 200, 1000)
    X = pd.DataFrame({"shop": shops})
    grouped = create_model()
    grouped.train(grouped.prepare_data(X, effects, groups=shops))
    assert grouped.score.value < 0.2
    assert create_model().fit(X, effects).score.value > 0.8
