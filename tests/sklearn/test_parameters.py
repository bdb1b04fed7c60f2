"""scikit-learn's parameters and attributes: applied or rejected, never ignored."""

import pickle

import numpy as np
import pytest
from sklearn import neural_network
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning

from headstart.sklearn import MLPClassifier, MLPRegressor

X, y = load_iris(return_X_y=True)
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
SGD, ADAM, LBFGS = ({"solver": name} for name in ("sgd", "adam", "lbfgs"))
NO_IMPROVEMENT = {"tol": 10.0, "max_iter": 20, "early_stopping": False}
PARAMETER_CHANGES = [
    ({}, "hidden_layer_sizes", 7),
    ({}, "activation", "logistic"),
    ({}, "solver", "adam"),
    ({}, "init", "ideal"),
    ({}, "alpha", 1.0),
    (LBFGS, "alpha", 1.0),
    ({}, "dropout", 0.5),
    ({}, "batch_size", 16),
    ({}, "class_weight", {0: 5}),
    (SGD, "learning_rate", "invscaling"),
    (SGD | NO_IMPROVEMENT, "learning_rate", "adaptive"),
    (SGD | {"learning_rate": "invscaling"}, "power_t", 0.1),
    (ADAM, "learning_rate_init", 0.1),
    ({}, "max_iter", 2),
    (LBFGS, "max_fun", 1),
    ({"batch_size": 16}, "shuffle", False),
    ({}, "random_state", 1),
    ({"max_iter": 20, "early_stopping": False}, "tol", 10.0),
    (LBFGS, "tol", 10.0),
    (ADAM | NO_IMPROVEMENT, "n_iter_no_change", 2),
    (ADAM | NO_IMPROVEMENT, "n_iter_no_change", np.inf),
    ({}, "momentum", 0.1),
    (SGD, "momentum", 0.1),
    (SGD, "nesterovs_momentum", False),
    (ADAM, "beta_1", 0.1),
    (ADAM, "beta_2", 0.1),
    (ADAM, "epsilon", 0.1),
    (ADAM, "early_stopping", False),
    ({}, "early_stopping", False),
    ({}, "validation_fraction", 0.4),
]


@pytest.mark.parametrize(("base_parameters", "name", "value"), PARAMETER_CHANGES)
def test_parameter_changes_predictions(base_parameters, name, value):
    estimator = MLPClassifier(**{"max_iter": 4, "init": "he", "random_state": 0, **base_parameters})
    before = estimator.fit(X, y).predict_proba(X)
    assert not np.array_equal(
        estimator.set_params(**{name: value}).fit(X, y).predict_proba(X), before
    )


def test_every_sklearn_parameter_exists_and_is_tested():
    tested_names = {name for _, name, _ in PARAMETER_CHANGES} | {"verbose", "warm_start"}
    assert set(neural_network.MLPClassifier().get_params()) <= tested_names
    assert set(neural_network.MLPRegressor().get_params()) <= set(MLPRegressor().get_params())


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_sklearn_default_parameters_are_accepted(solver):
    parameters = neural_network.MLPClassifier(solver=solver, random_state=0).get_params()
    assert MLPClassifier(**parameters).fit(X, y).score(X, y) > 0.9


def test_learning_rate_init_selects_adam():
    estimator = MLPClassifier(learning_rate_init=0.001, random_state=0).fit(X, y)
    assert estimator.model_.settings.optimizer == "adam"
    assert estimator.score(X, y) > 0.9


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (ADAM | {"momentum": 0.5}, "momentum=0.5 has no effect with the adam solver"),
        (SGD | {"beta_1": 0.5}, "beta_1=0.5 has no effect"),
        (LBFGS | {"batch_size": 5}, "batch_size=5 has no effect"),
        (LBFGS | {"early_stopping": True}, "early_stopping=True has no effect"),
        ({"max_fun": 5}, "max_fun=5 has no effect"),
        ({"power_t": 0.1}, "power_t=0.1 has no effect"),
        ({"early_stopping": False, "validation_fraction": 0.3}, "without early stopping"),
        ({"loss": "huber"}, "loss must be one of"),
        ({"n_estimators": 0}, "n_estimators must be"),
        ({"solver": "newton"}, "solver must be one of"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"alpha": -1}, "alpha must be"),
        ({"beta_1": 1}, "beta_1 must be"),
        ({"learning_rate": 0.1}, "learning_rate must be one of"),
        ({"learning_rate_init": 0}, "learning_rate_init must be"),
        ({"hidden_layer_sizes": (5, 0)}, "hidden_layer_sizes must be"),
        ({"early_stopping": "yes"}, "early_stopping must be"),
        ({"init": "zeros"}, "Unknown method"),
    ],
)
def test_invalid_parameter_error_names_parameter(parameters, message):
    with pytest.raises(ValueError, match=message):
        MLPRegressor(**parameters).fit(X, y)


def test_parameter_error_can_be_sent_from_worker_process():
    with pytest.raises(ValueError) as caught:
        MLPRegressor(n_iter_no_change=0).fit(X, y)
    message = "n_iter_no_change must be an integer of at least 1, not 0."
    assert str(pickle.loads(pickle.dumps(caught.value))) == message


def test_alpha_matches_sklearn():
    # With no hidden layer the optimum is unique, so both must find the same one.
    options = {"solver": "lbfgs", "alpha": 5.0, "tol": 1e-9, "max_iter": 500}
    estimator = MLPClassifier((), **options).fit(X, y)
    features = estimator.model_.preprocessor.transform(X)[:].astype(float)
    reference = neural_network.MLPClassifier((), **options).fit(features, y)
    assert estimator.loss_ == pytest.approx(reference.loss_, rel=1e-6)
    np.testing.assert_allclose(
        estimator.predict_proba(X), reference.predict_proba(features), atol=1e-3
    )


@pytest.mark.parametrize("batch_size", ["auto", 7])
@pytest.mark.parametrize("epochs", [1, 3, 30, 110, 200])
def test_max_iter_counts_epochs(epochs, batch_size):
    estimator = MLPClassifier(8, max_iter=epochs, batch_size=batch_size, random_state=0).fit(X, y)
    assert 1 <= estimator.n_iter_ == len(estimator.loss_curve_) <= epochs
    assert estimator.t_ <= epochs * len(X)


def test_reaching_max_iter_emits_convergence_warning():
    with pytest.warns(ConvergenceWarning, match="after 3 epochs"):
        estimator = MLPClassifier(solver="adam", max_iter=3, early_stopping=False).fit(X, y)
    assert (estimator.n_iter_, estimator.t_) == (3, 3 * len(X))


def test_fitted_attributes_match_sklearn():
    options = {"hidden_layer_sizes": (5, 4), "early_stopping": True, "max_iter": 3}
    estimator, reference = (
        estimator_class(**options).fit(X, y)
        for estimator_class in (MLPClassifier, neural_network.MLPClassifier)
    )
    for name in vars(reference):
        assert hasattr(estimator, name) or name == "loss" or name.startswith("_"), name
    for name in ("n_layers_", "n_outputs_", "out_activation_", "n_features_in_", "n_iter_"):
        assert getattr(estimator, name) == getattr(reference, name)
    assert len(estimator.validation_scores_) == 3
    reference.coefs_, reference.intercepts_ = estimator.coefs_, estimator.intercepts_
    reference.activation = estimator.model_.network.activation
    features = estimator.model_.preprocessor.transform(X)[:]
    np.testing.assert_allclose(
        reference.predict_proba(features), estimator.predict_proba(X), atol=1e-6
    )


def test_assigned_weights_are_used():
    estimator = MLPClassifier(5, max_iter=1).fit(X, y)
    estimator.coefs_[1] = np.zeros((5, 3))
    estimator.intercepts_ = [np.zeros(5), np.log([0.2, 0.3, 0.5])]
    np.testing.assert_allclose(estimator.predict_proba(X[:1]), [[0.2, 0.3, 0.5]])
    with pytest.raises(ValueError, match="must have shapes"):
        estimator.coefs_[1] = np.zeros(3)


def test_progress_bar_is_shown_only_if_verbose(capsys):
    MLPClassifier(max_iter=2).fit(X, y)
    assert capsys.readouterr() == ("", "")
    MLPClassifier(verbose=True).fit(X, y)
    assert "100%" in capsys.readouterr().err
