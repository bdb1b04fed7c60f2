"""Today's stored forms are complete, versioned, and independent of private names."""

import copy
import dataclasses
import io
import pickle

import joblib
import numpy as np
import pytest
from sklearn.base import clone

from headstart import Network
from headstart.methods import He
from headstart.network.optimizers import OptimizerConfig, OptimizerState
from headstart.sklearn import MLPClassifier, MLPRegressor
from headstart.tables import Settings, TableModel, checkpoint, ensemble_format
from headstart.tables import format as table_format
from headstart.tables.fit_loop import TrainingLog
from headstart.tables.parsing.formats import FORMAT_KEYS, ColumnFormat
from headstart.tables.preprocessing.drift import TrainingProfile
from headstart.tables.preprocessing.piecewise_linear import PiecewiseLinearEncoder
from headstart.tables.preprocessing.rules import RuleEncoder
from headstart.tables.preprocessing.scaling import RobustScaler
from headstart.tables.validation import Score, ValidationResult
from tests.compat.pickle_cases import CASES, LABELS, VALUES, X

KEY_MAPS = {
    Settings: table_format.SETTINGS_KEYS,
    Score: table_format.SCORE_KEYS,
    TrainingLog: table_format.LOG_KEYS,
    TrainingProfile: table_format.PROFILE_KEYS,
    ColumnFormat: FORMAT_KEYS,
    RobustScaler: table_format.SCALER_KEYS,
    PiecewiseLinearEncoder: table_format.PIECEWISE_KEYS,
    RuleEncoder: ensemble_format.RULE_KEYS,
    OptimizerConfig: checkpoint.CONFIG_KEYS,
    OptimizerState: checkpoint.OPTIMIZER_KEYS,
    ValidationResult: checkpoint.RESULT_KEYS,
    **table_format.COLUMN_KEYS,
}


class CustomInitializer(He):
    name = "custom"


class RecordingUnpickler(pickle.Unpickler):
    def __init__(self, content):
        super().__init__(io.BytesIO(content))
        self.class_paths = set()

    def find_class(self, module, name):
        self.class_paths.add((module, name))
        return super().find_class(module, name)


@pytest.mark.parametrize("stored_class", KEY_MAPS, ids=lambda stored_class: stored_class.__name__)
def test_key_map_covers_every_field(stored_class):
    keys = KEY_MAPS[stored_class]
    assert set(keys) == {field.name for field in dataclasses.fields(stored_class)}
    assert len(set(keys.values())) == len(keys)


@pytest.mark.parametrize("name", CASES)
def test_pickle_names_only_public_class(name):
    model = CASES[name].create()
    unpickler = RecordingUnpickler(pickle.dumps(model))
    unpickler.load()
    class_names = {name for module, name in unpickler.class_paths if module.startswith("headstart")}
    assert class_names == {type(model).__name__}


@pytest.mark.parametrize("name", CASES)
def test_copies_resume_exactly_and_independently(name, tmp_path):
    case = CASES[name]
    model = case.create()
    joblib.dump(model, tmp_path / "model")
    copies = [
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
        joblib.load(tmp_path / "model", mmap_mode="r"),
    ]
    before = case.predict(model)
    case.resume(model)
    for restored in copies:
        assert (repr(restored), case.predict(restored)) == (repr(model), before)
        case.resume(restored)
        assert case.predict(restored) == case.predict(model) != before


def test_clone_is_unfitted_and_keeps_initializer_options():
    estimator = CASES["method_object"].create()
    cloned = clone(pickle.loads(pickle.dumps(estimator)))
    assert cloned.get_params() == estimator.get_params()
    assert not hasattr(cloned, "model_")


@pytest.mark.parametrize("model", [Network([2, 1]), MLPRegressor()], ids=repr)
def test_pickle_keeps_user_attributes(model):
    model.owner = "billing"
    assert pickle.loads(pickle.dumps(model)).owner == "billing"


@pytest.mark.parametrize("model", [Network([2, 1]), TableModel(), MLPRegressor()])
def test_newer_pickle_is_rejected(model):
    with pytest.raises(ValueError, match="Upgrade headstart"):
        copy.deepcopy(model).__setstate__(model.__getstate__() | {"format_version": 99})


def test_pickle_keeps_labels_that_json_cannot_store():
    labels = LABELS.astype(bytes)
    for model in (Network([3, 3], seed=0), MLPClassifier(4, max_iter=1)):
        expected = model.fit(X, labels).predict(X)
        predicted = pickle.loads(pickle.dumps(model)).predict(X)
        np.testing.assert_array_equal(predicted, expected, strict=True)


def test_model_with_custom_initializer_round_trips(tmp_path):
    estimator = MLPRegressor(4, init=CustomInitializer(), max_iter=1).fit(X, VALUES)
    assert type(copy.deepcopy(estimator).init) is CustomInitializer
    estimator.save(tmp_path / "model")
    assert np.array_equal(MLPRegressor.load(tmp_path / "model").predict(X), estimator.predict(X))


def test_loaded_model_resumes_reproducibly(tmp_path):
    MLPRegressor(4, max_iter=1, random_state=0).fit(X, VALUES).save(tmp_path / "model")
    first, second = (MLPRegressor.load(tmp_path / "model").partial_fit(X, VALUES) for _ in range(2))
    assert np.array_equal(first.predict(X), second.predict(X))


def test_coefs_pickle_as_plain_list():
    coefs = MLPRegressor(4, max_iter=1).fit(X, VALUES).coefs_
    restored = pickle.loads(pickle.dumps(coefs))
    assert type(restored) is list
    np.testing.assert_equal(restored, list(coefs))
