"""Learning rate schedules.

A schedule maps zero-based step indices, shape (step_count,), to multipliers of the base learning
rate, of the same shape.
"""

from collections.abc import Callable

import numpy as np

Schedule = Callable[[np.ndarray], np.ndarray]

# Warmup takes an eighth of a short run, and never more than a few steps.
_MAX_WARMUP_STEPS = 10
_TOTAL_STEPS_PER_WARMUP_STEP = 8

# The inverse square root schedule is min(step / ramp, √(timescale / step)). After the ramp it has
# a floor, so that late batches are still learned from.
_INVERSE_SQRT_RAMP_STEPS = 30
_INVERSE_SQRT_TIMESCALE = 5
_INVERSE_SQRT_FLOOR = 0.12


def make_constant_schedule(value: float = 1.0) -> Schedule:
    """Return a schedule that is `value` at every step."""
    return lambda steps: np.full(len(steps), value)


def make_warmup_decay_schedule(total_steps: int) -> Schedule:
    """Return a short linear warmup, times a linear decay that reaches zero at `total_steps`."""
    warmup_steps = min(_MAX_WARMUP_STEPS, 1 + total_steps // _TOTAL_STEPS_PER_WARMUP_STEP)
    return lambda steps: np.minimum(1, (steps + 1) / warmup_steps) * (1 - steps / total_steps)


def make_inverse_sqrt_schedule() -> Schedule:
    """Return a schedule for runs of unknown length: a warmup, then 1/√step down to a floor."""

    def schedule(steps: np.ndarray) -> np.ndarray:
        step_numbers = steps + 1
        warmup = step_numbers / _INVERSE_SQRT_RAMP_STEPS
        decay = np.sqrt(_INVERSE_SQRT_TIMESCALE / step_numbers)
        floor = _INVERSE_SQRT_FLOOR * (step_numbers > _INVERSE_SQRT_RAMP_STEPS)
        return np.minimum(warmup, decay).clip(floor)

    return schedule


def scale_schedule(schedule: Schedule, factor: float) -> Schedule:
    """Return `schedule` multiplied by a constant `factor`."""
    return lambda steps: factor * schedule(steps)
