"""Model files and pickles that release 0.1.0 wrote. Never regenerate the files in `v1`."""

import json
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

from headstart import Network
from headstart.network.model_file import read_model
from headstart.sklearn import MLPClassifier, MLPRegressor
from headstart.tables import TableModel
from tests.compat.pickle_cases import CASES

DIRECTORY = Path(__file__).parent / "v1"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())
EXPECTED_FROM_PICKLES = json.loads((DIRECTORY / "pickles" / "expected.json").read_text())
ESTIMATOR_CLASSES = {
    "classifier": MLPClassifier,
    "regressor": MLPRegressor,
    "incremental": MLPRegressor,
}
XOR_INPUTS = [[0, 0], [0, 1], [1, 0], [1, 1]]


@pytest.mark.parametrize("suffix", ["model", "joblib"])
@pytest.mark.parametrize("name", ESTIMATOR_CLASSES)
def test_estimator_predictions_are_unchanged(name, suffix):
    load = joblib.load if suffix == "joblib" else ESTIMATOR_CLASSES[name].load
    estimator = load(DIRECTORY / f"{name}.{suffix}")
    predict = getattr(estimator, "predict_proba", estimator.predict)
    assert_allclose(predict(pd.read_csv(DIRECTORY / "rows.csv")), EXPECTED[name], atol=1e-4)


@pytest.mark.parametrize("name", ESTIMATOR_CLASSES)
def test_pickle_and_model_file_have_equal_attributes(name):
    from_pickle = joblib.load(DIRECTORY / f"{name}.joblib")
    from_file = ESTIMATOR_CLASSES[name].load(DIRECTORY / f"{name}.model")
    assert from_pickle.get_params() == from_file.get_params()
    assert list(from_pickle.feature_names_in_) == ["size", "age", "color", "day", "note"]
    for attribute in ("settings", "columns", "history", "log", "score", "row_count", "target_name"):
        assert getattr(from_pickle.model_, attribute) == getattr(from_file.model_, attribute)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*ESTIMATOR_CLASSES, "cli"])
def test_resaved_file_has_the_same_model(name, tmp_path):
    model = TableModel.load(DIRECTORY / f"{name}.model")
    model.save(tmp_path / "model")
    resaved = TableModel.load(tmp_path / "model")
    for attribute in ("settings", "columns", "history", "log", "score", "metadata"):
        assert getattr(resaved, attribute) == getattr(model, attribute)
    assert resaved.preprocessor.schema == model.preprocessor.schema
    rows = pd.read_csv(DIRECTORY / "rows.csv")
    np.testing.assert_array_equal(resaved.predict(rows), model.predict(rows))


def test_resaved_network_has_the_same_weights(tmp_path):
    Network.load(DIRECTORY / "network.model").save(tmp_path / "model")
    with read_model(DIRECTORY / "network.model") as old, read_model(tmp_path / "model") as new:
        np.testing.assert_equal(new[1], old[1])


def test_command_line_formats_apply_in_python():
    rows = pd.read_csv(DIRECTORY / "rows_semicolon.csv", sep=";", dtype=str)
    assert_allclose(
        MLPRegressor.load(DIRECTORY / "cli.model").predict(rows), EXPECTED["cli"], atol=1e-3
    )


def test_command_line_model_keeps_column_formats():
    arguments = ["predict", "-m", "cli.model", "-i", "rows_semicolon.csv"]
    command = [sys.executable, "-m", "headstart", *arguments]
    _, *lines = subprocess.check_output(command, cwd=DIRECTORY, text=True).split()
    assert_allclose([float(line) for line in lines], EXPECTED["cli"], atol=1e-4)


def test_network_predictions_are_unchanged():
    outputs = Network.load(DIRECTORY / "network.model").forward(XOR_INPUTS)
    assert_allclose(outputs, EXPECTED["network"], atol=1e-6)
    assert Network.load(DIRECTORY / "xor.model").predict(XOR_INPUTS).tolist() == [0, 1, 1, 0]


def test_expanded_numeric_features_are_unchanged():
    expected = json.loads((DIRECTORY / "orders.json").read_text())
    model = TableModel.load(DIRECTORY / "orders.model")
    assert model.preprocessor.has_piecewise_features
    assert model.preprocessor.scaler.heavy_tail_indices.size
    assert_allclose(model.predict(pd.DataFrame(expected["X"])), expected["y"], rtol=1e-5)


def recalibrate(probabilities, reference, is_softmax):
    """Fit `probabilities` to `reference` by one logit scale and a bias per class.

    Release 0.1.0 calibrated without biases, so resumed training agrees with it up to those.
    """
    logits, reference_logits = (np.log if is_softmax else special.logit)([probabilities, reference])
    if is_softmax:
        logits -= logits[:, :1]
        reference_logits -= reference_logits[:, :1]
    logits -= logits.mean(axis=0)
    scale = np.vdot(logits, reference_logits) / np.vdot(logits, logits)
    logits = scale * logits + reference_logits.mean(axis=0)
    return special.softmax(logits, axis=1) if is_softmax else special.expit(logits)


@pytest.mark.parametrize("name", CASES)
def test_pickle_predicts_and_resumes_training(name):
    case = CASES[name]
    expected = EXPECTED_FROM_PICKLES[name]
    model = joblib.load(DIRECTORY / "pickles" / f"{name}.joblib")
    assert repr(model) == repr(case.create())
    assert_allclose(case.predict(model), expected["loaded"], atol=1e-6)
    case.resume(model)
    resumed = case.predict(model)
    if isinstance(model, MLPClassifier):
        resumed = recalibrate(resumed, expected["resumed"], model.out_activation_ == "softmax")
    assert_allclose(resumed, expected["resumed"], atol=1e-4)


def test_pickle_loads_before_headstart_is_imported():
    code = "import joblib; print(joblib.load('incremental.joblib').n_features_in_)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=DIRECTORY, text=True) == "5\n"
