"""The result of `compare`, as a text summary, a DataFrame and a plot."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from headstart.core.losses import Task
from headstart.torch.report import format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The target error is this multiple of the baseline's lowest error. The margin keeps the noise of
# a converged curve from deciding when the target is reached.
TARGET_ERROR_FACTOR = 1.02

_RECORD_COLUMNS = ["method", "repeat", "step", "seconds", "loss", "error"]
_SUMMARY_HEADER = ("method", "error at step 0", "final error", "init seconds", "seconds to target")
# The methods that denote a random initialization.
_BASELINE_METHODS = ("default", "he")
# The suffixes of their names in the `method` column, for each optimizer in order of preference.
_BASELINE_SUFFIXES = ("", " + adamw", " + sgd", " + muon")
_METRIC_NAMES = {None: "loss", "regression": "mean squared error"}
_CONFIDENCE_LEVEL = 0.95

_FIGURE_SIZE_INCHES = (10, 4)
_FIGURE_DPI = 120
_BAND_ALPHA = 0.2
_GRID_ALPHA = 0.3
_LOG_TICK_MULTIPLES = (1, 2, 5)
# A band that approaches zero would stretch the log axis, so bands are clipped at this fraction of
# the lowest mean error.
_BAND_FLOOR_FRACTION = 0.7


class Comparison:
    """Test loss and test error along every run of `compare`. Print it for a summary.

    Times include the initialization and exclude the evaluations.

    Args:
        records: One `(method, repeat, step, seconds, loss, error)` for each evaluation.
        task: Determines whether `error` is a mean squared error or an error rate. With `None`, it
            is the user's loss.
        learning_rates: The peak learning rate for each name in the `method` column.

    Attributes:
        learning_rates: The same mapping. With `lr="auto"`, it has the tuned rates.
    """

    def __init__(
        self,
        records: list[tuple[Any, ...]],
        task: Task | None,
        learning_rates: Mapping[str, float] | None = None,
    ) -> None:
        self._frame = pd.DataFrame(records, columns=_RECORD_COLUMNS)
        self._metric = _METRIC_NAMES.get(task, "error rate")
        self.learning_rates = dict(learning_rates or {})

    @property
    def target(self) -> float:
        """The error at which the methods' times are compared.

        It is 2% above the lowest mean error of "default" and "he", with AdamW if the comparison has
        it. Without these methods, the first method is the baseline. A user's loss may have any
        offset, so its margin is also at most 2% of the baseline's improvement.
        """
        curves = self._compute_mean_curves()
        errors = min(
            (curves[method]["error"] for method in _select_baselines(list(curves))),
            key=pd.Series.min,
        )
        lowest_error = float(errors.min())
        scale = abs(lowest_error)
        if self._metric == "loss":
            scale = min(scale, float(errors.iloc[0]) - lowest_error)
        return lowest_error + (TARGET_ERROR_FACTOR - 1) * scale

    def to_frame(self) -> pd.DataFrame:
        """Return a copy of the measurements, with one row for each evaluation of each run.

        The columns are `method`, `repeat`, `step`, `seconds`, `loss` and `error`.
        """
        return self._frame.copy()

    def __repr__(self) -> str:
        target_error = self.target
        repeat_count = self._frame["repeat"].nunique()
        table_rows: list[tuple[str, ...]] = [(*_SUMMARY_HEADER, "lr")]
        for method, curve in self._compute_mean_curves().items():
            rate = f"{self.learning_rates[method]:g}" if self.learning_rates else ""
            table_rows.append((method, *_format_summary_cells(curve, target_error), rate))
        return (
            f"{format_table(table_rows)}\n\n"
            f"Test {self._metric}: mean of {repeat_count} run(s) "
            f"± {_CONFIDENCE_LEVEL:.0%} confidence interval.\n"
            f"The target error is {target_error:.4f}. Times include the initialization."
        )

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Plot the mean test error and its 95% confidence band against steps and seconds.

        Args:
            path: If given, the image file to write. Its suffix selects the format.

        Returns:
            A Matplotlib figure with two axes. Creating it requires no display.
        """
        from matplotlib.figure import Figure

        figure = Figure(figsize=_FIGURE_SIZE_INCHES, layout="constrained")
        step_axes, time_axes = figure.subplots(1, 2, sharey=True)
        self.draw(step_axes, against="step")
        self.draw(time_axes, against="seconds")
        step_axes.set_ylabel(f"test {self._metric}")
        time_axes.legend(frameon=False)
        if path is not None:
            figure.savefig(path, dpi=_FIGURE_DPI)
        return figure

    def draw(self, axes: Any, against: str = "step") -> None:
        """Draw each method's mean test error and confidence band on existing axes.

        Args:
            axes: Matplotlib axes.
            against: The column on the x axis: "step" or "seconds".
        """
        from matplotlib.ticker import LogLocator, NullFormatter

        curves = self._compute_mean_curves()
        lowest_error = min(curve["error"].min() for curve in curves.values())
        band_floor = _BAND_FLOOR_FRACTION * lowest_error if lowest_error >= 0 else -math.inf
        for method, curve in curves.items():
            x = curve[against]
            error = curve["error"]
            (line,) = axes.plot(x, error, label=method, marker="o", markevery=[0], clip_on=False)
            lower = np.maximum(error - curve["half_width"], band_floor)
            upper = error + curve["half_width"]
            axes.fill_between(
                x, lower, upper, color=line.get_color(), alpha=_BAND_ALPHA, linewidth=0
            )
        if lowest_error > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=_LOG_TICK_MULTIPLES))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel("steps" if against == "step" else "seconds, including initialization")
        axes.grid(alpha=_GRID_ALPHA)
        axes.spines[["top", "right"]].set_visible(False)

    def _compute_mean_curves(self) -> dict[str, pd.DataFrame]:
        """Average each method's runs.

        Returns:
            For each method, a frame with one row per evaluated step and the columns `step`,
            `seconds`, `error` and `half_width`, that of the t confidence interval of the mean
            error. The mean is NaN at a step where any run's error is NaN.
        """
        from scipy.special import stdtrit

        curves = {}
        for method, runs in self._frame.groupby("method", sort=False):
            by_step = runs.groupby("step")
            run_counts = by_step.size()
            # `GroupBy.mean` accepts `skipna=False` only from pandas 3.0.
            curve = by_step[["seconds", "error"]].mean()
            curve["error"] = curve["error"].where(by_step["error"].count() == run_counts)
            t_quantile = stdtrit(run_counts - 1, (1 + _CONFIDENCE_LEVEL) / 2)
            curve["half_width"] = (by_step["error"].sem() * t_quantile).fillna(0.0)
            curves[str(method)] = curve.reset_index()
        return curves


def compute_time_to_target(
    seconds: Sequence[float], errors: Sequence[float], target_error: float
) -> float:
    """Return the time at which an error curve first reaches `target_error`.

    Args:
        seconds: The increasing times of the evaluations, of length `evaluation_count`.
        errors: The error at each of those times, of the same length.
        target_error: The error to reach.

    Returns:
        The time, interpolated linearly between evaluations, or infinity if no error is low enough.
    """
    for index, error in enumerate(errors):
        if error <= target_error:
            if index == 0 or not math.isfinite(errors[index - 1]):
                return seconds[index]
            fraction = (errors[index - 1] - target_error) / (errors[index - 1] - error)
            return seconds[index - 1] + fraction * (seconds[index] - seconds[index - 1])
    return math.inf


def _select_baselines(methods: Sequence[str]) -> Sequence[str]:
    """Return the random initializations among `methods` for one optimizer, or else the first."""
    for suffix in _BASELINE_SUFFIXES:
        baselines = [name + suffix for name in _BASELINE_METHODS if name + suffix in methods]
        if baselines:
            return baselines
    return methods[:1]


def _format_summary_cells(curve: pd.DataFrame, target_error: float) -> tuple[str, ...]:
    """Format one mean curve as the cells under `_SUMMARY_HEADER` that follow the method's name."""
    initial = curve.iloc[0]
    final = curve.iloc[-1]
    seconds_to_target = compute_time_to_target(
        curve["seconds"].tolist(), curve["error"].tolist(), target_error
    )
    return (
        f"{initial['error']:.4f} ± {initial['half_width']:.4f}",
        f"{final['error']:.4f} ± {final['half_width']:.4f}",
        f"{initial['seconds']:.3f}",
        f"{seconds_to_target:.3f}" if math.isfinite(seconds_to_target) else "not reached",
    )
