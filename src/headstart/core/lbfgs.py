"""Limited-memory BFGS (Nocedal and Wright, "Numerical Optimization", chapter 7)."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeAlias

from headstart.core.arrays import Array

ValueAndGradient: TypeAlias = Callable[[Array], tuple[float, Array]]

_HISTORY_SIZE = 10
# The weak Wolfe conditions, which also suit functions with kinks (Lewis and Overton, 2013).
_SUFFICIENT_DECREASE = 1e-4
_CURVATURE_FRACTION = 0.9
# Until the step is bracketed it changes by this factor, so that any scale is found in few trials.
_STEP_FACTOR = 5
_MAX_TRIALS = 20
# The iteration ends when a step gains less than this fraction of the decrease so far.
_MIN_RELATIVE_DECREASE = 1e-4


def iter_lbfgs_points(evaluate: ValueAndGradient, point: Array) -> Iterator[Array]:
    """Yield points of decreasing value, until the line search fails or the value converges.

    Args:
        evaluate: Returns the value and the gradient at a point. A value may be NaN or infinite.
        point: The initial point, of shape (size,). It is not yielded.
    """
    value, gradient = evaluate(point)
    initial_value = value
    history: deque[tuple[Array, Array, float]] = deque(maxlen=_HISTORY_SIZE)
    while 0 < float(gradient @ gradient) < math.inf:
        direction = _compute_direction(gradient, history)
        result = _search_line(evaluate, point, value, float(gradient @ direction), direction)
        if result is None:
            return
        new_point, new_value, new_gradient = result
        step = new_point - point
        gradient_change = new_gradient - gradient
        if (curvature := float(step @ gradient_change)) > 0:
            history.append((step, gradient_change, curvature))
        decrease = value - new_value
        point, value, gradient = result
        yield point
        if decrease <= _MIN_RELATIVE_DECREASE * (initial_value - value):
            return


def _compute_direction(gradient: Array, history: deque[tuple[Array, Array, float]]) -> Array:
    """Return the quasi-Newton direction; without a history, the descent direction of norm 1."""
    if not history:
        return -gradient / (gradient @ gradient) ** 0.5
    direction = -gradient
    coefficients = []
    for step, change, curvature in reversed(history):
        coefficients.append(step @ direction / curvature)
        direction = direction - coefficients[-1] * change
    _, change, curvature = history[-1]
    direction = direction * (curvature / (change @ change))
    for step, change, curvature in history:
        direction = direction + (coefficients.pop() - change @ direction / curvature) * step
    return direction


def _search_line(
    evaluate: ValueAndGradient, point: Array, value: float, slope: float, direction: Array
) -> tuple[Array, float, Array] | None:
    """Return a better point with its value and gradient, or `None` if no trial is better."""
    lower = 0.0
    upper = math.inf
    step = 1.0
    result = None
    for _ in range(_MAX_TRIALS):
        trial = point + step * direction
        trial_value, gradient = evaluate(trial)
        if trial_value <= value + _SUFFICIENT_DECREASE * step * slope:
            result = trial, trial_value, gradient
            if float(gradient @ direction) >= _CURVATURE_FRACTION * slope:
                break
            lower = step
        else:
            upper = step
        if lower and upper < math.inf:
            step = (lower + upper) / 2
        else:
            step = step * _STEP_FACTOR if lower else step / _STEP_FACTOR
    return result
