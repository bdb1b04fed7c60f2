"""The public functions that initialize a PyTorch model."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, TypeVar

from torch import nn

from headstart.core.losses import Task
from headstart.methods import IDEAL, Method
from headstart.torch.distributed import create_communicator
from headstart.torch.execution import LossFn, ModelRunner
from headstart.torch.global_state import SEED_BOUND, inspection_mode, preserve_rng_state
from headstart.torch.modules import ModuleSelection, check_model_supported, unwrap_model
from headstart.torch.options import DEFAULT_MAX_ROWS, resolve_options
from headstart.torch.pipeline import run_pipeline
from headstart.torch.report import Report
from headstart.torch.transaction import ParameterTransaction

Model = TypeVar("Model", bound=nn.Module)


def initialize(
    model: nn.Module,
    X: Any,
    y: Any = None,
    *,
    loss: LossFn | None = None,
    compute_loss: LossFn | None = None,
    method: str | Method = "auto",
    task: Task | None = None,
    head: nn.Module | str | None = None,
    keep: ModuleSelection = None,
    overwrite: ModuleSelection = None,
    seed: int | None = None,
    strict: bool = False,
    group: Any = None,
    max_rows: int = DEFAULT_MAX_ROWS,
    forward: Callable[..., Any] | None = None,
) -> Report:
    """Initialize a model's weights from its data, in place.

    Only the values of parameters and buffers change. On any error, they are restored.

    Args:
        model: Any module.
        X: A tensor, array or pandas object of shape (rows, ...), or a tuple or dict of them for
            several arguments. Without `y`, an iterable of batches `(X, y)` or of dicts with a
            "labels" key; with `compute_loss`, of any batches.
        y: Class indices of shape (rows,) or (rows, *positions), or one value for each element of
            the model's output. Labels of -100 are ignored. With `loss`, whatever that takes,
            including a tuple or dict of arrays.
        loss: The training loss, called as `loss(output, y)`. By default, the loss that the model
            returns, or else cross-entropy or squared error.
        compute_loss: Instead of `loss`, a training step `compute_loss(model, batch)` that returns
            the loss. It receives a loader's batches, or rows of the arrays as `X` or `(X, y)`.
        method: "auto", "ideal", "head", "lsuv", "swim", "he", "xavier", "uniform", or an object
            from `headstart.methods`.
        task: "classification", "multilabel" or "regression". By default, inferred from `y`.
        head: The output layer or its name. By default, found by tracing the model.
        keep: Modules, or their names, to leave unchanged.
        overwrite: Modules, or their names, to fit even if they appear trained. `True` means all.
            `False` makes every method keep trained layers, as "auto" does.
        seed: Makes the result reproducible. By default, drawn from PyTorch's global generator.
        strict: Raise `ValueError` if a layer would be skipped.
        group: A `torch.distributed` process group, in which each rank passes its own shard.
        max_rows: The maximum number of rows to use, and to read from a loader without a length.
        forward: The callable that computes the prediction from the inputs, instead of `model`.

    Returns:
        The status of each layer, and the loss before and after.
    """
    start_time = time.perf_counter()
    communicator = create_communicator(model, group)
    with communicator.propagate_errors():
        model = unwrap_model(model)
        check_model_supported(model)
        options = resolve_options(
            model,
            method=method,
            task=task,
            head=head,
            keep=keep,
            overwrite=overwrite,
            strict=strict,
            max_rows=max_rows,
            seed=seed,
        )
        _check_loss_arguments(loss, compute_loss, forward)
        runner = ModelRunner(
            model,
            forward or model,
            loss_fn=loss,
            compute_loss=compute_loss,
            training_modules=frozenset(module for module in model.modules() if module.training),
            seed=options.seed % SEED_BOUND,
        )
        transaction = ParameterTransaction(model)
    with preserve_rng_state(model, X), inspection_mode(model):
        try:
            with communicator.propagate_errors():
                report = run_pipeline(runner, X, y, options, communicator, transaction)
        except BaseException:
            transaction.rollback()
            raise
    return replace(report, seconds=time.perf_counter() - start_time)


def _check_loss_arguments(loss: Any, compute_loss: Any, forward: Any) -> None:
    for name, value in (("loss", loss), ("compute_loss", compute_loss)):
        if value is not None and (not callable(value) or isinstance(value, type)):
            raise TypeError(
                f"{name} must be a function or a module instance such as nn.HuberLoss(), "
                f"not {value!r}."
            )
    if compute_loss is not None and (loss is not None or forward is not None):
        raise ValueError(
            "compute_loss= calls the model and the loss itself. Omit loss= and forward=."
        )


def init_weights_classification(
    model: Model,
    X: Any,
    y: Any,
    weights_method: Literal["mean", "median"] = "mean",
    bias_method: Literal["mean", "quadratic"] = "mean",
) -> Model:
    """Initialize a classifier with the IDEAL method, in place.

    Args:
        model: Any module.
        X: Inputs of shape (rows, ...), as for `initialize`.
        y: Class indices of shape (rows,).
        weights_method: The statistic that gives each class's center.
        bias_method: The rule that places each threshold between two classes.

    Returns:
        `model`.
    """
    initialize(model, X, y, method=IDEAL(weights_method, bias_method), task="classification")
    return model


def init_weights_regression(model: Model, X: Any, y: Any) -> Model:
    """Initialize a regression model with the IDEAL method, in place.

    Args:
        model: Any module.
        X: Inputs of shape (rows, ...), as for `initialize`.
        y: Targets of shape (rows,) or (rows, out_features).

    Returns:
        `model`.
    """
    initialize(model, X, y, method="ideal", task="regression")
    return model
