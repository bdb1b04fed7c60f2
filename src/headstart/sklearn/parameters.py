"""Translation of scikit-learn's parameters to `Settings`. Each is either applied or rejected."""

import sys
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from headstart.core.losses import Task
from headstart.network.checks import InvalidParameterError, check_choice
from headstart.tables import Settings

# The setting that each parameter maps to.
_SETTING_NAMES = {
    "hidden_layer_sizes": "hidden_sizes",
    "n_estimators": "n_estimators",
    "loss": "loss",
    "activation": "activation",
    "solver": "optimizer",
    "init": "init",
    "alpha": "batch_l2",
    "dropout": "dropout",
    "batch_size": "batch_size",
    "learning_rate": "schedule",
    "learning_rate_init": "learning_rate",
    "power_t": "invscaling_power",
    "max_iter": "max_epochs",
    "max_fun": "max_evaluations",
    "shuffle": "shuffle",
    "tol": "tol",
    "momentum": "momentum",
    "nesterovs_momentum": "nesterov",
    "beta_1": "momentum",
    "beta_2": "beta_2",
    "epsilon": "epsilon",
    "early_stopping": "early_stopping",
    "validation_fraction": "validation_fraction",
    "n_iter_no_change": "max_stalled_epochs",
}


class _SolverParameter(NamedTuple):
    """A parameter that only `solvers` use.

    Other solvers accept scikit-learn's default, so that a full set of its parameters is valid.
    """

    solvers: tuple[str, ...]
    sklearn_default: Any


_MINIBATCH_SOLVERS = ("preconditioned", "adam", "sgd")
_SOLVER_PARAMETERS = {
    "dropout": _SolverParameter(_MINIBATCH_SOLVERS, 0),
    "batch_size": _SolverParameter(_MINIBATCH_SOLVERS, "auto"),
    "learning_rate": _SolverParameter(_MINIBATCH_SOLVERS, "constant"),
    "learning_rate_init": _SolverParameter(_MINIBATCH_SOLVERS, 0.001),
    "shuffle": _SolverParameter(_MINIBATCH_SOLVERS, True),
    "early_stopping": _SolverParameter(_MINIBATCH_SOLVERS, False),
    "n_iter_no_change": _SolverParameter(_MINIBATCH_SOLVERS, 10),
    "momentum": _SolverParameter(("preconditioned", "sgd"), 0.9),
    "nesterovs_momentum": _SolverParameter(("sgd",), True),
    "beta_1": _SolverParameter(("adam",), 0.9),
    "beta_2": _SolverParameter(("adam",), 0.999),
    "epsilon": _SolverParameter(("adam",), 1e-8),
    "max_fun": _SolverParameter(("lbfgs",), 15_000),
}
_SKLEARN_POWER_T = 0.5
_SKLEARN_MAX_ITER = 200
_SKLEARN_VALIDATION_FRACTION = 0.1
# Code written for scikit-learn sets these for Adam, its default solver. The preconditioned
# solver's learning rate is on another scale.
_ADAM_PARAMETERS = ("learning_rate_init", "beta_1", "beta_2", "epsilon")


def create_settings(parameters: dict[str, Any], task: Task, has_validation_data: bool) -> Settings:
    """Validate and translate an estimator's parameters.

    Args:
        parameters: The result of `get_params`.
        task: The estimator's task.
        has_validation_data: Whether `X_val` was passed.

    Raises:
        ValueError: A parameter is invalid or would have no effect. The message names it.
    """
    explicit = {
        name: value
        for name, value in parameters.items()
        if name in _SETTING_NAMES
        and value is not None
        and not (isinstance(value, str) and value == "auto")
    }
    has_explicit_solver = "solver" in explicit
    _resolve_solver(explicit)
    _resolve_early_stopping(explicit, has_validation_data)
    _convert_values(explicit)
    if explicit["solver"] == "preconditioned" and not has_explicit_solver:
        del explicit["solver"]  # Naming the solver selects a single network.
    parameter_names = {_SETTING_NAMES[name]: name for name in explicit}
    try:
        return Settings(
            task,
            allow_constant=True,
            seed=_draw_seed(parameters["random_state"]),
            progress=bool(parameters["verbose"]),
            **{setting: explicit[name] for setting, name in parameter_names.items()},
        )
    except InvalidParameterError as error:
        name = parameter_names.get(error.parameter, error.parameter)
        raise InvalidParameterError(name, error.requirement, error.value) from None


def _remove_unused(explicit: dict[str, Any], name: str, default: Any, condition: str) -> None:
    """Remove parameter `name`, which has no effect under `condition`, or raise unless `default`."""
    value = explicit.pop(name, default)
    if value != default:
        raise ValueError(f"{name}={value!r} has no effect {condition}. Leave it unset.")


def _resolve_solver(explicit: dict[str, Any]) -> None:
    """Set "solver" in `explicit`, and remove the parameters that it does not use."""
    implies_adam = any(name in explicit for name in _ADAM_PARAMETERS)
    solver = explicit.setdefault("solver", "adam" if implies_adam else "preconditioned")
    check_choice("solver", solver, ("auto", *_MINIBATCH_SOLVERS, "lbfgs"))
    for name, parameter in _SOLVER_PARAMETERS.items():
        if solver not in parameter.solvers:
            _remove_unused(explicit, name, parameter.sklearn_default, f"with the {solver} solver")
    if explicit.get("learning_rate") != "invscaling":
        _remove_unused(explicit, "power_t", _SKLEARN_POWER_T, 'unless learning_rate="invscaling"')


def _resolve_early_stopping(explicit: dict[str, Any], has_validation_data: bool) -> None:
    """Make the stopping parameters in `explicit` consistent with the solver and with `X_val`."""
    if explicit["solver"] == "lbfgs":
        explicit["early_stopping"] = False
    stops_early = explicit.get("early_stopping", True)
    if not stops_early and explicit["solver"] != "preconditioned":
        explicit.setdefault("max_iter", _SKLEARN_MAX_ITER)  # Nothing else limits overfitting.
    if has_validation_data and not stops_early:
        raise ValueError(
            'X_val and y_val are for early stopping, which early_stopping=False and solver="lbfgs" '
            "disable. Do not pass them, or change that parameter."
        )
    if has_validation_data or not stops_early:
        condition = "with X_val" if stops_early else "without early stopping"
        _remove_unused(explicit, "validation_fraction", _SKLEARN_VALIDATION_FRACTION, condition)


def _convert_values(explicit: dict[str, Any]) -> None:
    """Replace the values in `explicit` that `Settings` represents differently."""
    if explicit.get("activation") == "logistic":
        explicit["activation"] = "sigmoid"
    if explicit.get("n_iter_no_change") == np.inf:
        explicit["n_iter_no_change"] = sys.maxsize
    if (sizes := explicit.get("hidden_layer_sizes")) is not None:
        sizes = tuple(sizes) if np.iterable(sizes) else (sizes,)
        if not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
            raise InvalidParameterError("hidden_layer_sizes", "positive integers", sizes)
        explicit["hidden_layer_sizes"] = sizes


def _draw_seed(random_state: Any) -> int:
    if isinstance(random_state, Integral) and int(random_state) >= 0:
        return int(random_state)
    return int(check_random_state(random_state).randint(np.iinfo(np.int32).max))
