import json

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from headstart.cli import metrics


def test_classification_metrics_match_scikit_learn(
    run_cli, write_file, orders, model_path, small_chunks
):
    table = orders[:60].assign(status=np.where(orders["amount"][:60] > 900, "Kept", "Returned"))
    predicted = run_cli(f"predict -p -m {model_path} -i {write_file(table)}").parse_csv()
    y_true = table["status"]
    y_pred = predicted["prediction"]
    write_file(table.assign(status=y_true.str.upper()))
    result = json.loads(run_cli(f"evaluate -m {model_path} -i table.csv --json").stdout)
    assert result["accuracy"] < 1
    assert result["confusion_matrix"] == sklearn_metrics.confusion_matrix(y_true, y_pred).tolist()
    for key, expected in {
        "accuracy": sklearn_metrics.accuracy_score(y_true, y_pred),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(y_true, y_pred),
        "macro_f1": sklearn_metrics.f1_score(y_true, y_pred, average="macro"),
        "log_loss": sklearn_metrics.log_loss(y_true, predicted.iloc[:, 1:]),
        "roc_auc": sklearn_metrics.roc_auc_score(y_true, predicted["probability_Returned"]),
    }.items():
        assert result[key] == pytest.approx(expected, abs=1e-3), key
    class_metrics = result["classes"]["Kept"]
    assert class_metrics["precision"] == sklearn_metrics.precision_score(
        y_true, y_pred, pos_label="Kept"
    )
    assert class_metrics["recall"] == sklearn_metrics.recall_score(y_true, y_pred, pos_label="Kept")

    lines = [
        line.split()
        for line in run_cli(f"evaluate -m {model_path} -i table.csv").stdout.splitlines()
    ]
    assert ["Accuracy", f"{result['accuracy']:.4f}"] in lines
    assert lines[-1] == ["Returned", *map(str, result["confusion_matrix"][1])]


def test_regression_metrics_match_scikit_learn(run_cli, write_file, orders):
    run_cli(f"train -i {write_file(orders)} --target weight -n 20 -o m")
    has_target = orders["weight"].notna()
    predicted = (
        run_cli("predict -m m -i table.csv").parse_csv()["prediction"].astype(float)[has_target]
    )
    output = run_cli("evaluate -m m -i table.csv --json")
    result = json.loads(output.stdout)
    y_true = orders["weight"][has_target]
    assert result["rows"] == has_target.sum()
    assert f"dropped {(~has_target).sum()} rows" in output.stderr
    for key, metric_function in {
        "r2": sklearn_metrics.r2_score,
        "rmse": sklearn_metrics.root_mean_squared_error,
        "mae": sklearn_metrics.mean_absolute_error,
        "median_absolute_error": sklearn_metrics.median_absolute_error,
    }.items():
        assert result[key] == pytest.approx(metric_function(y_true, predicted), abs=1e-3), key
    assert "undefined" in run_cli(f"evaluate -m m -i {write_file(orders[:1])}").stdout


def test_roc_auc_counts_ties_as_half():
    rng = np.random.default_rng(0)
    y_true = rng.random(50) < 0.3
    scores = rng.integers(0, 4, 50)
    assert metrics.compute_roc_auc(y_true, scores) == pytest.approx(
        sklearn_metrics.roc_auc_score(y_true, scores)
    )


def test_unseen_label_counts_as_misclassified(run_cli, write_file, orders, model_path):
    table = orders[:2].assign(amount=3000, status=["Kept", "Lost"])
    output = run_cli(f"evaluate -m {model_path} -i {write_file(table)} --json")
    assert json.loads(output.stdout)["confusion_matrix"] == [[1, 0, 0], [0, 0, 0], [1, 0, 0]]
    assert "'Lost'" in output.stderr


def test_numeric_labels_match_by_value(run_cli, write_file):
    run_cli("train -o m -i", write_file("0 0 0\n0 1 1\n1 0 1\n1 1 0\n"))
    table = write_file("0 0 0.0\n0 1 1e0\n1 0 1.000\n")
    assert json.loads(run_cli(f"evaluate -m m -i {table} --json").stdout)["accuracy"] == 1


def test_many_classes_print_top_misclassifications(run_cli, write_file):
    run_cli(
        "train -n 2 -o m -i",
        write_file("x,y\n" + "".join(f"{i % 7},c{i % 40}\n" for i in range(200))),
    )
    lines = run_cli("evaluate -m m -i table.csv").stdout.splitlines()
    assert lines[-21].split() == ["true", "predicted", "rows"]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda frame: frame.drop(columns="status"), "lacks the column 'status'"),
        (lambda frame: frame.assign(status=""), "no row with a value"),
        (lambda frame: frame.assign(status=1), "unseen in training"),
    ],
)
def test_table_without_usable_target_is_rejected(
    run_cli, write_file, orders, model_path, transform, message
):
    assert (
        message
        in run_cli(f"evaluate -m {model_path} -i {write_file(transform(orders))}").get_error()
    )


def test_info_describes_the_model(run_cli, model_path):
    description = json.loads(run_cli(f"info -m {model_path} --json").stdout)
    assert (description["rows"], description["target"]) == (120, "status")
    assert description["classes"] == ["Kept", "Returned"]
    kinds = [column["kind"] for column in description["columns"]]
    assert kinds == ["date", "category", "category", "number", "number"]
    assert (
        f"Validation accuracy: {description['score']['value']:.4f}"
        in run_cli(f"info -m {model_path}").stdout
    )


@pytest.mark.parametrize("name", ["absent", "table.csv", "."])
def test_info_rejects_a_path_that_is_not_a_model(run_cli, write_file, name):
    write_file("x,y\n1,2\n")
    assert name in run_cli(f"info -m {name}").get_error()
