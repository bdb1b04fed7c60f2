"""One model for each kind of state that a pickle must preserve.

`v1/pickles` holds the result of each `create` under release 0.1.0, with its predictions before and
after `resume`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from headstart import Network
from headstart.methods import IDEAL, Head, Uniform
from headstart.sklearn import MLPClassifier, MLPRegressor

# Deterministic without a random generator, whose stream may differ between NumPy releases.
X = np.sin(np.arange(1, 401)[:, None] * np.sqrt([2, 3, 5]))
X_SPARSE = sparse.csr_array(X * (X > 0))
VALUES = X[:, 0] * X[:, 1] + X[:, 2]
LABELS = np.array(["low", "middle", "high"])[np.digitize(VALUES, [-0.4, 0.4])]


@dataclass(frozen=True)
class Case:
    create: Callable
    resume: Callable
    inputs: object = None

    def predict(self, model):
        inputs = X[:5] if self.inputs is None else self.inputs
        if isinstance(model, Network):
            return model.forward(inputs).tolist()
        if not hasattr(model, "n_features_in_"):
            return []
        return getattr(model, "predict_proba", model.predict)(inputs).tolist()


def fit_batches(estimator, start, stop, batch_size=100, inputs=X):
    is_classifier = isinstance(estimator, MLPClassifier)
    targets = LABELS if is_classifier else VALUES
    options = {"classes": np.unique(LABELS)} if is_classifier else {}
    for offset in range(start, stop, batch_size):
        batch = slice(offset, offset + batch_size)
        estimator.partial_fit(inputs[batch], targets[batch], **options)
    return estimator


def make_incremental_case(estimator_class, **parameters):
    return Case(
        lambda: fit_batches(estimator_class(6, init="he", random_state=0, **parameters), 0, 300),
        lambda estimator: fit_batches(estimator, 200, 400),
    )


def create_with_assigned_weights():
    estimator = fit_batches(MLPRegressor(6, random_state=0), 0, 200)
    estimator.coefs_[0] *= 0.5
    return estimator


def create_network_with_assigned_weights():
    network = Network([3, 4, 3], seed=0)
    network.weights[0][:] = 0.5
    return network


def fit_network(network):
    return network.fit(X, LABELS, optimizer="adam", steps=5)


CASES = {
    "unfitted": Case(
        lambda: MLPRegressor(6, init=Uniform(0.3), max_iter=2, random_state=0),
        lambda estimator: estimator.fit(X, VALUES),
    ),
    "method_object": Case(
        lambda: MLPClassifier(
            6, init=IDEAL("median"), max_iter=2, warm_start=True, random_state=0
        ).fit(X, LABELS),
        lambda estimator: estimator.fit(X, LABELS),
    ),
    "multilabel": Case(
        lambda: MLPClassifier(6, init=Head(), max_iter=2, warm_start=True, random_state=0).fit(
            X, 1 * (X > 0)
        ),
        lambda estimator: estimator.fit(X, 1 * (X > 0)),
    ),
    "sparse": Case(
        lambda: MLPRegressor(6, max_iter=2, random_state=0).fit(X_SPARSE, VALUES),
        lambda estimator: fit_batches(estimator, 0, 200, inputs=X_SPARSE),
        X_SPARSE[:5],
    ),
    "incremental_preconditioned": make_incremental_case(MLPRegressor),
    "incremental_adam": make_incremental_case(MLPClassifier, solver="adam", early_stopping=True),
    "incremental_sgd": make_incremental_case(
        MLPRegressor, solver="sgd", learning_rate="adaptive", tol=10.0, n_iter_no_change=1
    ),
    "incremental_assigned_weights": Case(
        create_with_assigned_weights, lambda estimator: fit_batches(estimator, 200, 400)
    ),
    "incremental_buffered_rows": Case(
        lambda: fit_batches(MLPRegressor(6, init="he", random_state=0), 0, 20, batch_size=10),
        lambda estimator: fit_batches(estimator, 20, 120),
    ),
    "network_unfitted": Case(lambda: Network([3, 4, 3], seed=0, init="he"), fit_network),
    "network_assigned_weights": Case(create_network_with_assigned_weights, fit_network),
    "network_fitted": Case(
        lambda: fit_network(Network([3, 4, 3], "tanh", "softmax", 0.1, seed=0)), fit_network
    ),
}
