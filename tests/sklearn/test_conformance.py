"""scikit-learn's own checks of an estimator."""

from sklearn.utils.estimator_checks import parametrize_with_checks

from headstart.sklearn import MLPClassifier, MLPRegressor

EXPECTED_FAILURES = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")],
    "batches and validation rows are drawn by row, so a weight of 2 is not exactly two rows",
)


# The limit on epochs keeps the default ensembles quick.
@parametrize_with_checks(
    [MLPClassifier(max_iter=8), MLPRegressor(max_iter=8)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_estimator_checks(estimator, check):
    check(estimator)
