"""Labels of any type survive a model file, and the checksum covers the arrays' layout."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from headstart.sklearn import MLPClassifier

pytestmark = pytest.mark.filterwarnings("ignore::headstart.sklearn.DataWarning")

X = np.random.default_rng(0).normal(size=(60, 1))
CLASS_INDICES = (X[:, 0] > 0).astype(int)


@pytest.mark.parametrize(
    "classes",
    [
        np.array([b"a", b"\xff"]),
        np.array(["a", "b"], np.dtypes.StringDType()),
        pd.cut([-1, 1], [-np.inf, 0, np.inf]),
        pd.period_range("2024-01", periods=2, freq="Q"),
        pd.date_range("2024-01-01", periods=2, tz="Asia/Tokyo"),
        np.array([datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)]),
        np.array([Decimal("0.10"), Decimal("2")]),
    ],
    ids=lambda classes: type(classes[0]).__name__,
)
def test_labels_survive_save_and_load(classes, tmp_path):
    model = MLPClassifier(4, max_iter=2).fit(X, classes[CLASS_INDICES])
    model.save(tmp_path / "model")
    loaded = MLPClassifier.load(tmp_path / "model")
    assert list(loaded.classes_) == list(classes)
    assert list(loaded.predict(X)) == list(model.predict(X))


def test_class_weight_accepts_digit_strings():
    probabilities = [
        MLPClassifier(4, max_iter=2, class_weight={label_type(1): 5}, random_state=0)
        .fit(X, CLASS_INDICES.astype(label_type))
        .predict_proba(X)
        for label_type in (int, str)
    ]
    np.testing.assert_array_equal(*probabilities)


def test_checksum_covers_tensor_dtypes(tmp_path):
    path = tmp_path / "model"
    MLPClassifier(4, max_iter=1).fit(X, CLASS_INDICES).save(path)
    path.write_bytes(path.read_bytes().replace(b'"F64"', b'"I64"', 1))
    with pytest.raises(ValueError, match="checksum"):
        MLPClassifier.load(path)
