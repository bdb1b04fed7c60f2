"""`headstart info`."""

import json
from argparse import Namespace
from typing import Any

from headstart.cli import report
from headstart.cli.metadata import CliMetadata, get_target_name
from headstart.tables import TableModel


def run_command(arguments: Namespace) -> None:
    """Print a description of a model file.

    Args:
        arguments: The parsed flags of `info`.
    """
    model = TableModel.load(arguments.model)
    if arguments.json:
        print(json.dumps(_describe_model(model), indent=2))
    else:
        report.print_model_summary(model, list_all_columns=True)
        report.print_important_columns(model)
        report.print_score(model)


def _describe_model(model: TableModel) -> dict[str, Any]:
    """Build the output of `--json`. Programs depend on its keys, so each is written explicitly."""
    score_description = None
    if (score := model.score) is not None:
        score_description = {
            "metric": score.metric,
            "value": score.value,
            "baseline": score.baseline,
            "rows": score.row_count,
            "held_out": score.is_validation,
        }
    backtest_description = None
    if (backtest := model.backtest) is not None:
        backtest_description = {
            "column": backtest.column_name,
            "first_date": backtest.first_date,
            "value": backtest.score.value,
            "baseline": backtest.score.baseline,
            "rows": backtest.score.row_count,
        }
    return {
        "rows": model.row_count,
        "target": get_target_name(model),
        "task": model.task,
        "classes": CliMetadata.from_model(model).class_labels,
        "columns": [
            {"name": column.name, "kind": column.kind, "detail": column.detail}
            for column in report.summarize_columns(model)
        ],
        "layers": model.layers,
        "parameters": model.network.parameter_count,
        "n_estimators": model.member_count,
        "importances": dict(report.list_important_columns(model)) or None,
        "score": score_description,
        "backtest": backtest_description,
    }
