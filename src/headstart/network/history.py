"""The training and validation loss curves."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from headstart.network.model_file import StrPath, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A curve whose largest value exceeds its smallest by this factor gets a logarithmic axis.
_LOG_SCALE_RATIO = 20


@dataclass
class History:
    """Losses by optimizer step.

    Attributes:
        steps: The last step of each recorded interval.
        cost: The mean training loss of each interval, L2 penalty included.
        validation_steps: The step of each evaluation on the validation rows.
        validation_loss: The loss at each of those evaluations.
    """

    steps: list[int] = field(default_factory=list)
    cost: list[float] = field(default_factory=list)
    validation_steps: list[int] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)

    @property
    def last_step(self) -> int:
        return self.steps[-1] if self.steps else 0

    def record_training_loss(self, step_count: int, loss: float) -> None:
        """Append an interval of `step_count` further steps, whose mean loss was `loss`."""
        self.steps.append(self.last_step + step_count)
        self.cost.append(loss)

    def record_validation_loss(self, loss: float) -> None:
        """Append a validation `loss` at the current step."""
        self.validation_steps.append(self.last_step)
        self.validation_loss.append(loss)

    def plot(self, path: StrPath | None = None) -> "Figure":
        """Plot the losses against steps. No display is needed.

        Args:
            path: The image file to write, if any. Its extension selects the format.

        Returns:
            The Matplotlib figure.
        """
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(self.steps, self.cost, label="training")
        if self.validation_loss:
            axes.plot(self.validation_steps, self.validation_loss, ".-", label="validation")
            axes.legend()
        axes.set(xlabel="step", ylabel="loss")
        if self.cost and max(self.cost) > _LOG_SCALE_RATIO * min(self.cost) > 0:
            axes.set_yscale("log")
        if path is not None:
            with write_atomically(path) as temporary_path:
                figure.savefig(temporary_path, format=Path(path).suffix[1:] or "png", dpi=150)
        return figure
