"""Policies that decide, from the loss, when to lower the learning rate and when to stop."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from headstart.tables.settings import Settings

# scikit-learn's defaults and its "adaptive" schedule.
_DEFAULT_TOL = 1e-4
_DEFAULT_MAX_STALLED_EPOCHS = 10
_ADAPTIVE_DIVISOR = 5
_MIN_ADAPTIVE_MULTIPLIER = 1e-3

# The default schedule reaches zero only at the epoch limit. So that an early stop also ends at a
# low rate, the rate decays once a third of the allowed epochs have passed without improvement.
_GRADUAL_DECAY_DELAY_DIVISOR = 3
_GRADUAL_DECAY_FACTOR = 0.7
_MIN_GRADUAL_MULTIPLIER = 0.05

# Longer training is usually better and a small validation set misleads, so an improvement is
# judged by its upper bound, this many standard errors above the estimate.
_CONFIDENCE_STANDARD_ERRORS = 2
_MIN_CYCLE_IMPROVEMENT = 0.01
_MIN_EXTRA_CYCLE_IMPROVEMENT = 0.05
# Above this fraction of the constant baseline's loss, no improvement may be only a plateau.
_PLATEAU_RELATIVE_LOSS = 0.9
# Logits that calibration must shrink below this factor have overfitted.
_MIN_LOGIT_SCALE = 0.5


@dataclass
class EpochStopping:
    """scikit-learn's rule: stop once the loss has not improved for several epochs.

    Attributes:
        tol: The decrease in loss that counts as improvement.
        max_stalled_epochs: The number of epochs allowed without improvement.
        lr_reduction: How `lr_multiplier` responds to such epochs. "gradual" decays it while they
            last; "adaptive" divides it instead of stopping.
        best_loss: The lowest loss so far.
        stalled_epochs: The number of epochs since the last improvement.
        lr_multiplier: The factor on the learning rate of the next epoch.
    """

    tol: float
    max_stalled_epochs: int
    lr_reduction: Literal["gradual", "adaptive"] | None
    best_loss: float = math.inf
    stalled_epochs: int = 0
    lr_multiplier: float = 1.0

    @classmethod
    def from_settings(cls, settings: Settings, incremental: bool) -> Self:
        """Return the policy for `settings`. An `incremental` run has no end to decay toward."""
        lr_reduction: Literal["gradual", "adaptive"] | None = None
        if settings.schedule == "adaptive":
            lr_reduction = "adaptive"
        elif settings.schedule is None and settings.is_preconditioned and not incremental:
            lr_reduction = "gradual"
        tol = _DEFAULT_TOL if settings.tol is None else settings.tol
        return cls(tol, settings.max_stalled_epochs or _DEFAULT_MAX_STALLED_EPOCHS, lr_reduction)

    @property
    def should_stop(self) -> bool:
        return self.stalled_epochs > self.max_stalled_epochs

    def record_loss(self, loss: float) -> None:
        """Update the state with an epoch's validation `loss`, or else its training loss."""
        self.stalled_epochs = 0 if loss < self.best_loss - self.tol else self.stalled_epochs + 1
        self.best_loss = min(loss, self.best_loss)
        if self.lr_reduction == "gradual":
            if self.stalled_epochs > self.max_stalled_epochs // _GRADUAL_DECAY_DELAY_DIVISOR:
                self.lr_multiplier = max(
                    _GRADUAL_DECAY_FACTOR * self.lr_multiplier, _MIN_GRADUAL_MULTIPLIER
                )
        elif (
            self.lr_reduction == "adaptive"
            and self.should_stop
            and self.lr_multiplier > _MIN_ADAPTIVE_MULTIPLIER
        ):
            self.lr_multiplier /= _ADAPTIVE_DIVISOR
            self.stalled_epochs = 0


@dataclass(frozen=True)
class CycleOutcome:
    """The default rule: continue with longer learning rate cycles while they improve the loss.

    Attributes:
        improvement: The fraction by which the cycle lowered the best validation loss.
        standard_error: That of `improvement`.
        relative_loss: The validation loss over that of the constant baseline.
        completes_default_length: Whether any further cycle would exceed the default length.
        logit_scale: The factor that calibrates the cycle's weights.
    """

    improvement: float
    standard_error: float
    relative_loss: float
    completes_default_length: bool
    logit_scale: float = 1.0

    @property
    def _improvement_upper_bound(self) -> float:
        return self.improvement + _CONFIDENCE_STANDARD_ERRORS * self.standard_error

    @property
    def is_accepted(self) -> bool:
        """Whether the cycle's weights replace the best so far.

        They must not be clearly worse or, if they have overfitted, they must be clearly better.
        """
        if self.logit_scale < _MIN_LOGIT_SCALE:
            return self.improvement > self.standard_error
        return self._improvement_upper_bound >= 0

    @property
    def should_stop(self) -> bool:
        if self.completes_default_length and self.improvement < _MIN_EXTRA_CYCLE_IMPROVEMENT:
            return True
        return (
            self._improvement_upper_bound < _MIN_CYCLE_IMPROVEMENT
            and self.relative_loss < _PLATEAU_RELATIVE_LOSS
        )
