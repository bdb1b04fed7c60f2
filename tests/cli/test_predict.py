from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from headstart.cli import inputs
from headstart.tables import Settings, TableModel


@pytest.fixture
def run_predict(run_cli, write_file, model_path):
    return lambda table, flags="": run_cli(
        f"predict -p -m {model_path} -i {write_file(table)} {flags}"
    )


@pytest.fixture
def expected(run_predict, orders):
    return run_predict(orders).parse_csv()


def assert_predictions_equal(result, expected):
    pd.testing.assert_frame_equal(result.parse_csv(), expected.reset_index(drop=True), atol=1e-5)


def test_output_has_one_row_per_input_row_in_order(expected, orders):
    assert list(expected) == ["prediction", "probability_Kept", "probability_Returned"]
    assert (expected["prediction"] == orders["status"]).mean() > 0.9
    np.testing.assert_allclose(expected.iloc[:, 1:].sum(axis=1), 1, atol=1e-6)
    assert ((expected["probability_Kept"] > 0.5) == (expected["prediction"] == "Kept")).all()


@pytest.mark.parametrize(
    "transform",
    [
        lambda frame: frame.iloc[:, ::-1],
        lambda frame: frame.drop(columns="status"),
        lambda frame: frame.assign(status="?", extra="x"),
        lambda frame: frame.rename(columns=lambda name: name.upper().replace(" ", "_") + " "),
        lambda frame: frame.to_csv(index=False, header=False),
        lambda frame: frame.drop(columns="status").to_csv(index=False, header=False),
        lambda frame: frame.to_csv(index=False, sep=";", decimal=",", date_format="%m/%d/%Y"),
        lambda frame: frame.assign(amount=frame["amount"].map("${:,}".format)),
        lambda frame: frame.to_parquet(),
    ],
)
def test_predictions_are_independent_of_table_layout(run_predict, orders, expected, transform):
    assert_predictions_equal(run_predict(transform(orders)), expected)


def test_workbook_with_cover_sheet_and_empty_row(run_cli, orders, model_path, expected):
    with pd.ExcelWriter("book.xlsx") as workbook:
        pd.DataFrame({"Exported": ["by"], "today": ["us"]}).to_excel(workbook, sheet_name="Cover")
        orders.reindex([0, -1, 1]).to_excel(workbook, sheet_name="Orders", index=False)
    assert_predictions_equal(run_cli(f"predict -p -m {model_path} -i book.xlsx"), expected[:2])


def test_predictions_are_independent_of_other_rows(
    run_predict, orders, expected, request, monkeypatch
):
    for row_index in (0, 4):
        single_row = orders[row_index : row_index + 1]
        assert_predictions_equal(run_predict(single_row), expected[row_index : row_index + 1])
        assert_predictions_equal(
            run_predict(single_row.to_csv(index=False, header=False)),
            expected[row_index : row_index + 1],
        )
    request.getfixturevalue("small_chunks")
    monkeypatch.setattr(inputs, "_MAX_OUTPUTS_PER_BATCH", 6)
    assert_predictions_equal(run_predict(orders[:30]), expected[:30])


def test_unseen_categories_and_missing_values_are_accepted(run_predict):
    content = "order date,city,note,amount,weight\n,Lima,,3000,\n,,,,\nNA,NA,NA,-3000,NA\n"
    result = run_predict(content).parse_csv()
    assert result["prediction"][[0, 2]].tolist() == ["Kept", "Returned"]
    assert np.isfinite(result["probability_Kept"]).all()


def test_placeholder_token_is_stored_in_the_model(run_cli, write_file):
    x = ["pending"] * 60 + list(range(40))
    run_cli(
        "train --n-estimators 1 -o m -i",
        write_file(pd.DataFrame({"x": x, "y": [0.5] * 60 + list(range(40))})),
    )
    predicted = run_cli(
        "predict -m m -i", write_file("x\n" + "Pending\n" * 30 + "\n39\n")
    ).parse_csv()
    assert len(predicted) == 32  # in a single-column table, an empty line is a missing value
    assert predicted["prediction"][:31].nunique() == 1
    assert (
        "'soon' is not a number"
        in run_cli("predict -m m -i", write_file("x\n1\nsoon\n")).get_error()
    )


def test_numeric_category_matches_with_trailing_decimal_zero(run_cli, write_file):
    run_cli("train --text x -o m -i", write_file("x,y\n" + "10,a\n20,b\n30,c\n" * 5))
    assert (
        run_cli("predict -m m -i", write_file("x\n30.0\n10.0\n20.0\n")).stdout
        == "prediction\nc\na\nb\n"
    )


def test_table_without_rows_outputs_only_the_header(run_predict, orders):
    assert run_predict(orders[:0]).stdout == "prediction,probability_Kept,probability_Returned\n"


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda frame: frame.drop(columns="city"), "lacks the column 'city'"),
        (
            lambda frame: frame.assign(twin=1).rename(columns={"twin": "amount"}),
            "two columns named",
        ),
        (lambda frame: frame.iloc[:, :3].to_csv(index=False, header=False), "expected 5 or 6"),
        (
            lambda frame: frame.assign(amount="lots"),
            "line 2, column 'amount': 'lots' is not a number",
        ),
        (lambda frame: frame.assign(amount="5 kg"), "'5 kg' is not a number"),
        (lambda frame: frame.assign(**{"order date": "01/02/2024"}), "--date-order"),
    ],
)
def test_incompatible_table_is_rejected(run_predict, orders, transform, message):
    result = run_predict(transform(orders))
    assert message in result.get_error()
    assert not result.stdout


@pytest.mark.parametrize(
    ("column", "early_cell", "late_cell", "flag"),
    [
        ("order date", "01/02/2024", "01/13/2024", "--date-order"),
        ("amount", "1.5", "2,5", "--decimal"),
    ],
)
def test_format_change_within_a_column_is_rejected(
    run_predict, orders, small_chunks, column, early_cell, late_cell, flag
):
    first_cell = "13/01/2024" if column == "order date" else early_cell
    output_path = Path("out.csv")
    output_path.write_text("old")
    table = orders[:28].assign(**{column: [first_cell] + [early_cell] * 13 + [late_cell] * 14})
    message = run_predict(table, "-o out.csv").get_error()
    assert flag in message
    assert f"{late_cell!r} has a different format" in message
    assert output_path.read_text() == "old"


def test_training_format_resolves_ambiguous_cells(run_cli, write_file):
    days = pd.date_range("2024-01-01", periods=200)
    table = pd.DataFrame({"day": days, "x": np.arange(200) % 7 * 0.617, "y": np.arange(200) + 0.5})
    text = table.to_csv(index=False, sep=";", decimal=",", date_format="%d/%m/%Y")
    run_cli(f"train -i {write_file(text)} -n 30 -o m")
    german_csv = "day;x\n01/06/2024;1,234\n"
    iso_csv = "day,x\n2024-06-01,1.234\n"
    results = [
        run_cli(f"predict -m m -i {write_file(content)}").parse_csv()
        for content in (german_csv, iso_csv)
    ]
    pd.testing.assert_frame_equal(*results)


@pytest.mark.parametrize(
    ("labels", "expected_labels"),
    [
        (["007", "7", "010"], None),
        (["1.0", "-5", "+2"], None),
        (["TRUE", "FALSE"], None),
        (["None", "-", "+", "<=50K"], None),
        (["NA", "EU"], None),
        (["12345678901234567890", "12345678901234567891"], None),
        (['a "b", c', "Zürich", "x;=1"], None),
        (["=1+1", "@a", "-b", "+1+1", "-5%"], ["'=1+1", "'@a", "'-b", "'+1+1", "-5%"]),
    ],
)
def test_labels_keep_their_training_text(run_cli, write_file, labels, expected_labels):
    x = np.arange(12 * len(labels)) % len(labels)
    run_cli(
        "train --n-estimators 1 -o m -i",
        write_file(pd.DataFrame({"x": x, "y": np.array(labels)[x]})),
    )
    predicted = run_cli("predict -m m -i table.csv").parse_csv()["prediction"]
    assert predicted.tolist() == np.array(expected_labels or labels)[x].tolist()
    assert '"accuracy": 1.0' in run_cli("evaluate -m m -i table.csv --json").stdout


def test_model_saved_from_python_predicts(run_cli, write_file, orders):
    X = orders.drop(columns="amount").replace("Oslo", "Oslo Inc.")
    model = TableModel(Settings(steps=10, seed=0)).fit(X, orders["amount"])
    model.save("m")
    predicted = run_cli(f"predict -m m -i {write_file(X)}").parse_csv()["prediction"].astype(float)
    np.testing.assert_allclose(predicted, model.predict(X), atol=0.1)
    assert "requires a classifier" in run_cli("predict -p -m m -i table.csv").get_error()


def test_output_file_matches_stdout_and_cannot_overwrite_inputs(run_predict, orders, model_path):
    assert not run_predict(orders, "-o out.csv").stdout
    assert Path("out.csv").read_text() == run_predict(orders).stdout
    assert "would overwrite the input" in run_predict(orders, "-o table.csv").get_error()
    assert "would overwrite the model" in run_predict(orders, f"-o {model_path}").get_error()
