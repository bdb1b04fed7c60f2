"""Messages about a fitted model: the command line prints them, and the estimators warn."""

from headstart.tables.backtest import Backtest
from headstart.tables.model import TableModel
from headstart.tables.parsing.messages import format_count, format_list, quote_value
from headstart.tables.preprocessing import TablePreprocessor

# An R² that exceeds the baseline's by less than this is no practical improvement.
_MIN_R2_IMPROVEMENT = 0.005
# Later rows are reported as harder from this ratio of losses, and this drop in the score.
_MIN_LATER_LOSS_RATIO = 1.5
_MIN_LATER_SCORE_DROP = 0.03


def list_column_notes(model: TableModel) -> list[str]:
    """List the values and columns that a prepared `model` reinterpreted."""
    preprocessor = model.preprocessor
    return preprocessor.schema.notes if isinstance(preprocessor, TablePreprocessor) else []


def list_dropped_columns(model: TableModel) -> list[str]:
    """List the columns that a prepared `model` left out, in one message per reason."""
    if not isinstance(model.preprocessor, TablePreprocessor):
        return []
    names_by_reason: dict[str, list[str]] = {}
    for column in model.columns:
        if not column.is_used:
            names_by_reason.setdefault(column.detail, []).append(column.name)
    return [
        f"left out {'column' if len(names) == 1 else 'columns'} {format_list(names)}: {reason}"
        for reason, names in names_by_reason.items()
    ]


def describe_backtest(backtest: Backtest) -> str:
    """Describe the score of `backtest` and the rows that it was measured on."""
    score = backtest.score
    return (
        f"{score.metric_name} {score.value:z.4f} on {format_count(score.row_count, 'row')} with "
        f"{quote_value(backtest.column_name)} from {backtest.first_date}, after training on "
        "earlier rows"
    )


def list_score_warnings(model: TableModel) -> list[str]:
    """List the reasons not to trust a trained `model` or its validation score."""
    messages = _list_baseline_warnings(model)
    backtest = model.backtest
    if (
        backtest is not None
        and model.score is not None
        and backtest.loss_ratio >= _MIN_LATER_LOSS_RATIO
        and backtest.score.value <= model.score.value - _MIN_LATER_SCORE_DROP
    ):
        messages.append(
            f"the validation {model.score.metric_name}, {model.score.value:z.4f}, holds only "
            f"within the training period; a backtest gave {describe_backtest(backtest)}"
        )
    return messages


def _list_baseline_warnings(model: TableModel) -> list[str]:
    score = model.score
    if score is None:
        return []
    is_regression = score.metric == "r2"
    min_value = max(score.baseline, 0) + _MIN_R2_IMPROVEMENT if is_regression else score.baseline
    if score.value > min_value:
        return []
    split = "validation" if score.is_validation else "training"
    constant = "mean" if is_regression else "majority class"
    causes = "the columns may not predict the target"
    if model.settings.learning_rate is not None:
        causes = f"the learning rate, {model.settings.learning_rate:g}, may be too high or too low"
    elif not is_regression:
        causes += ", or a rare class may need a lower probability threshold"
    return [
        f"the {split} {score.metric_name}, {score.value:z.4f}, is no better than the constant "
        f"baseline that predicts the {constant} ({score.baseline:z.4f}); {causes}"
    ]
