"""`headstart train`."""

import sys
from argparse import Namespace
from dataclasses import replace

import numpy as np

from headstart.cli import report
from headstart.cli.console import escape_for_terminal, print_notes
from headstart.cli.metadata import CliMetadata
from headstart.cli.parsing.training import ColumnOptions, TrainingTable, read_training_table
from headstart.cli.paths import attribute_errors_to, check_output_path, check_plot_path
from headstart.cli.read_options import build_read_options
from headstart.io.files import open_table
from headstart.tables import Settings, TableModel, diagnostics

# Well above the error of central differences, and well below that of an incorrect gradient.
_GRADIENT_TOLERANCE = 1e-5
# Further digits of a float32 prediction are rounding error.
_SIGNIFICANT_DIGITS = 6


def run_command(arguments: Namespace) -> None:
    """Train a model on a table, print its summary and score, and save it.

    Args:
        arguments: The parsed flags of `train`.
    """
    protected_paths = {"the input": arguments.in_path}
    if arguments.out_path is not None:
        check_output_path("-o", arguments.out_path, protected_paths)
    if arguments.plot is not None:
        check_plot_path(arguments.plot, {**protected_paths, "the model": arguments.out_path})
    settings = _build_settings(arguments)

    table = _read_table(arguments)
    model = TableModel(replace(settings, task=table.task))
    training_data = model.prepare_data(table.X, table.y, table.weights, groups=table.groups)
    model.metadata = _build_metadata(model, table, arguments).to_record()
    print_notes(diagnostics.list_column_notes(model))
    del table  # lowers the peak memory of training
    if not arguments.quiet:
        report.print_model_summary(model)
    if arguments.check_gradient:
        _report_gradient_check(model.check_gradient(training_data))
    sys.stdout.flush()

    model.train(training_data)
    if not arguments.quiet:
        report.print_loss_history(model)
        report.print_important_columns(model)
    report.print_score(model)
    sys.stdout.flush()
    print_notes(diagnostics.list_score_warnings(model), "warning")
    if arguments.out_path is None:
        print("Nothing was saved; pass -o FILE to save the model.")
    else:
        with attribute_errors_to(arguments.out_path):
            model.save(arguments.out_path)
        print(escape_for_terminal(f"Saved the model to {arguments.out_path}"))
    if arguments.plot is not None:
        with attribute_errors_to(arguments.plot):
            model.history.plot(arguments.plot)
        print(escape_for_terminal(f"Saved the loss curve to {arguments.plot}"))


def _build_settings(arguments: Namespace) -> Settings:
    if arguments.loss and arguments.task == "classification":
        raise ValueError("--loss selects a regression loss; remove it or --task classification")
    return Settings(
        task=arguments.task,
        loss=arguments.loss,
        n_estimators=arguments.n_estimators,
        layers=arguments.layers,
        steps=arguments.num_iters,
        learning_rate=arguments.alpha,
        optimizer=arguments.optimizer or ("auto" if arguments.alpha is None else "gd"),
        init=arguments.init,
        activation=arguments.activation,
        l2=arguments.l2,
        seed=arguments.seed,
        progress=not arguments.quiet and sys.stderr.isatty(),
    )


def _read_table(arguments: Namespace) -> TrainingTable:
    column_options = ColumnOptions(
        target=arguments.target,
        text=arguments.text,
        ignore=arguments.ignore,
        weight=arguments.weight,
        group=arguments.group,
        task="regression" if arguments.loss else arguments.task,
        has_fixed_layers=arguments.layers is not None,
        label_case=arguments.label_case,
    )
    is_target_named = arguments.target and not arguments.target.isdecimal()
    expected_names = [arguments.target] if is_target_named else []
    read_options = build_read_options(arguments)
    with open_table(arguments.in_path, read_options, expected_names, rereadable=True) as table:
        training_table = read_training_table(table, column_options)
    print_notes(table.notes)
    return training_table


def _build_metadata(model: TableModel, table: TrainingTable, arguments: Namespace) -> CliMetadata:
    classes = model.classes
    return CliMetadata(
        column_names=table.column_names,
        has_header=table.has_header,
        ignored_columns=table.ignored_columns,
        excluded_columns=table.excluded_columns,
        column_formats={str(table.y.name): table.target.column_format},
        missing_tokens=arguments.missing,
        keep_na=arguments.keep_na,
        class_labels=None if classes is None else table.target.format_classes(classes),
        prediction_decimals=_count_decimals(table.y.to_numpy()) if classes is None else None,
    )


def _count_decimals(targets: np.ndarray) -> int:
    """Count the decimals that keep `_SIGNIFICANT_DIGITS` digits of the targets' scale.

    Args:
        targets: Non-constant targets, shape `(row_count,)`. Their scale is the smaller of their
            median nonzero magnitude and their range.

    Returns:
        The argument for `np.round`, which is negative for large targets.
    """
    scale = min(np.median(np.abs(targets[targets != 0])), np.ptp(targets))
    return _SIGNIFICANT_DIGITS - 1 - int(np.floor(np.log10(scale)))


def _report_gradient_check(relative_error: float) -> None:
    """Print the result, or raise `ValueError` if `relative_error` is too large or NaN."""
    result = (
        f"backpropagation differs from the numerical gradient by {relative_error:.1e} (relative)"
    )
    if not relative_error < _GRADIENT_TOLERANCE:
        raise ValueError(f"the gradient check failed: {result}; nothing was trained")
    print(f"Gradient check passed: {result}.")
