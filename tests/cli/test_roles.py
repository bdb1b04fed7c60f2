"""Columns that are not features: row indices, weights, groups and identifiers; and the task."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from headstart.sklearn import MLPRegressor
from headstart.tables import TableModel

rng = np.random.default_rng(0)
x = rng.normal(size=300).round(3)
counts = rng.poisson(np.exp(0.8 * x - 1))


def describe_model(run_cli):
    return json.loads(run_cli("info -m m --json").stdout)


def list_details(run_cli):
    return {column["name"]: column["detail"] for column in describe_model(run_cli)["columns"]}


@pytest.mark.parametrize("method", ["to_csv", "to_excel", "to_parquet", "to_feather"])
def test_saved_index_is_neither_feature_nor_target(run_cli, write_file, method):
    table = pd.DataFrame({"x": x, "y": x + rng.normal(size=300)}).sort_values(
        "y", ignore_index=True
    )
    if method in ("to_parquet", "to_feather"):
        table.index = pd.Index(table.index**2, name="customer")
    getattr(table, method)(buffer := io.BytesIO())
    run_cli(f"train -i {write_file(buffer.getvalue())} -n 2 -o m")
    assert describe_model(run_cli)["target"] == "y"
    assert sorted(list_details(run_cli).values()) == ["", "a saved row index"]


@pytest.mark.parametrize(
    ("name", "values", "flags", "task", "note"),
    [
        ("visit_count", counts, "", "regression", "read as counts"),
        ("NumChildren", np.arange(300) % 4, "", "regression", "read as counts"),
        ("visits", counts, "--loss poisson", "regression", None),
        ("visits", counts, "--task classification", "classification", None),
        ("class", counts, "", "classification", None),
        ("grower", np.arange(300) % 3, "", "classification", "read as classes"),
    ],
)
def test_integer_target_task(run_cli, write_file, name, values, flags, task, note):
    result = run_cli(
        f"train -i {write_file(pd.DataFrame({'x': x, name: values}))} -n 2 -o m {flags}"
    )
    assert describe_model(run_cli)["task"] == task
    assert note in result.stderr if note else "note:" not in result.stderr


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"visits": counts}, "", "distributed like counts; pass --task"),
        ({"visits": rng.poisson(7, 300)}, "", "distributed like counts; pass --task"),
        ({"y": np.array(["AA", "Aa", "aa"])[np.digitize(x, [-1, 1])]}, "", "--label-case keep"),
        ({"y": x, "w": -1}, "--weight w", "line 2, column 'w': --weight requires a non-negative"),
        ({"y": x, "w": None}, "--weight w", "line 2, column 'w': --weight requires a non-negative"),
        ({"y": x}, "--target y --group y", "is also in --group"),
        ({"y": x}, "--loss gamma --task classification", "--loss selects a regression loss"),
    ],
)
def test_ambiguous_or_invalid_column_is_rejected(run_cli, write_file, columns, flags, message):
    table = write_file(pd.DataFrame({"x": x, **columns}))
    assert message in run_cli(f"train -i {table} {flags}").get_error()


def test_weights_decide_between_contradictory_rows(run_cli, write_file):
    signs = np.arange(300) % 2 * 2 - 1
    table = pd.DataFrame({"x": x, "y": signs * x, "w": np.where(signs > 0, 1000, 1)})
    result = run_cli(f"train -i {write_file(table)} --weight w --n-estimators 2 -o m")
    assert "Most important columns:\n  x  100%" in result.stdout
    assert describe_model(run_cli)["n_estimators"] == 2
    assert list_details(run_cli)["w"] == "used by --weight"
    predicted = run_cli("predict -m m -i", write_file("x\n1\n-1\n")).parse_csv()["prediction"]
    np.testing.assert_allclose(predicted.astype(float), [1, -1], atol=0.15)


def test_groups_prevent_an_optimistic_score(run_cli, write_file):
    patients = np.arange(300) % 30
    features = pd.DataFrame(rng.normal(size=(30, 8))[patients], columns=list("abcdefgh"))
    write_file(features.assign(y=rng.normal(size=30)[patients], patient=patients))
    scores = []
    for flag in ("--ignore", "--group"):
        run_cli(f"train -i table.csv {flag} patient --n-estimators 1 -o m")
        scores.append(TableModel.load("m").score.value)
    assert scores[0] > 0.9 > 0.5 > scores[1]


def test_id_columns_are_copied_as_text(run_cli, write_file, orders, model_path):
    codes = ["007", "=1+1", 'a "b", c', None, "-5"]
    table = orders[:5].assign(code=codes, big=[2**60 + 1] * 5)
    for content in (table, table.to_parquet()):
        command = f"predict -m {model_path} -i {write_file(content)} --id code --id big --id 1"
        result = run_cli(command)
        assert result.exit_status == 0, result.stderr
        output = pd.read_csv(io.StringIO(result.stdout), dtype=str, na_filter=False)
        assert list(output) == ["code", "big", "order date", "prediction"]
        assert output["code"].tolist() == ["007", "'=1+1", 'a "b", c', "", "-5"]
        assert set(output["big"]) == {str(2**60 + 1)}
        assert output["order date"].tolist() == table["order date"].astype(str).tolist()


@pytest.mark.parametrize(("flag", "label"), [("0.02", "Returned"), ("kept=0.02", "Kept")])
def test_threshold_selects_the_label(run_cli, write_file, orders, model_path, flag, label):
    command = f"predict -p -m {model_path} -i {write_file(orders)} --threshold {flag}"
    output = run_cli(command).parse_csv()
    assert ((output[f"probability_{label}"] >= 0.02) == (output["prediction"] == label)).all()
    assert (output[f"probability_{label}"].between(0.02, 0.5)).any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--interval 0.9", "requires a regression model"),
        ("--interval 90", "above 0 and below 1"),
        ("--threshold Lost=0.5", "one of the labels 'Kept', 'Returned'"),
        ("--id nothing", "--id 'nothing' is not a column"),
    ],
)
def test_invalid_predict_flag_is_rejected(run_cli, write_file, orders, model_path, flags, message):
    assert (
        message in run_cli(f"predict -m {model_path} -i {write_file(orders)} {flags}").get_error()
    )


def test_interval_matches_python_and_drift_is_reported_once(run_cli, write_file, small_chunks):
    table = pd.DataFrame({"x": x, "y": x + rng.normal(size=300)})
    run_cli(f"train -i {write_file(table)} -n 20 -o m")
    result = run_cli("predict -m m -i table.csv --interval 0.8")
    expected = MLPRegressor.load("m").predict_interval(table, 0.8)
    np.testing.assert_allclose(result.parse_csv()[["lower", "upper"]], expected, atol=1e-4)
    assert not result.stderr
    for command in ("predict", "evaluate"):
        result = run_cli(f"{command} -m m -i", write_file(table[:40].assign(x=x[:40] * 1000)))
        assert result.stderr.startswith("headstart: warning: column 'x': 100% of the values")
        assert len(result.stderr.splitlines()) == 1
