"""The regularization of one run of steps: weight decay, dropout, input noise and shrinkage."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from headstart.network.architecture import Architecture
from headstart.network.dataset import ArrayDataset
from headstart.network.noise import Dropout, InputNoise
from headstart.network.optimizers import OptimizerConfig, flush_denormals

# Keeps a very short run from decaying its weights faster than it learns.
_MAX_STEP_WEIGHT_DECAY = 0.03
# Enough rows to estimate each feature's standard deviation.
_MIN_NOISE_SAMPLE_ROWS = 512

# A table with few enough rows to need input noise also benefits from feature selection, so group
# shrinkage, in multiples of the weight decay, rises with the noise level above a threshold.
_SHRINKAGE_NOISE_THRESHOLD = 0.05
_SHRINKAGE_PER_NOISE_LEVEL = 10
_MAX_SHRINKAGE = 4
# Shrinking only every few steps, by that many times as much, saves passes over the first layer.
_SHRINKAGE_INTERVAL = 4
# One application of group shrinkage never scales a feature's weights by less than this.
_MIN_SHRINKAGE_FACTOR = 0.7
_MIN_SQUARED_NORM = 1e-12


def apply_group_shrinkage(weight: np.ndarray, strength: float) -> None:
    """Shrink each feature's weights in proportion to how small they are beside the largest.

    Like the group lasso, this removes features that only fit noise.

    Args:
        weight: Shape (out_features, in_features + 1), modified in place. Column 0 is the bias.
        strength: The fraction removed from a column whose norm is half the reference norm.
    """
    weight = weight[:, 1:]
    squared_norms = np.einsum("ij,ij->j", weight, weight) + _MIN_SQUARED_NORM
    reference = squared_norms @ squared_norms / squared_norms.sum()
    factors = 1 - strength * (np.sqrt(reference / squared_norms) - 1)
    weight *= factors.clip(_MIN_SHRINKAGE_FACTOR, 1)
    flush_denormals(weight)


@dataclass(frozen=True)
class Regularizer:
    """What the trainer applies at each step, besides the L2 penalty and label smoothing.

    Attributes:
        weight_decay: The decay of one step at the full learning rate.
        dropout: The source of masks for the hidden layers, if any.
        input_noise: The noise for the inputs, if any.
        shrinkage: The strength of group shrinkage, in multiples of `weight_decay`.
    """

    weight_decay: float
    dropout: Dropout | None
    input_noise: InputNoise | None
    shrinkage: float

    @classmethod
    def create(
        cls,
        architecture: Architecture,
        config: OptimizerConfig,
        dataset: ArrayDataset,
        decay_steps: int,
        noise_level: float,
        rng: np.random.Generator,
    ) -> Self:
        """Draw the noise for a run.

        Args:
            architecture: The shape of the network.
            config: The source of the batch size, dropout rate and total weight decay.
            dataset: The training rows.
            decay_steps: The number of steps over which the total weight decay is spread.
            noise_level: The input noise, relative to each feature's standard deviation.
            rng: The source of the noise.
        """
        input_noise = None
        if noise_level:
            sample = dataset.sample_rows(max(config.batch_size, _MIN_NOISE_SAMPLE_ROWS), rng)
            input_noise = InputNoise(noise_level, dataset.X[sample.row_indices], rng)
        dropout = None
        if config.dropout and architecture.hidden_sizes:
            max_elements = max(architecture.hidden_sizes) * min(config.batch_size, len(dataset))
            dropout = Dropout(config.dropout, max_elements, rng)
        weight_decay = min(config.total_weight_decay / decay_steps, _MAX_STEP_WEIGHT_DECAY)
        excess_noise = max(noise_level - _SHRINKAGE_NOISE_THRESHOLD, 0)
        shrinkage = min(_SHRINKAGE_PER_NOISE_LEVEL * excess_noise, _MAX_SHRINKAGE)
        return cls(weight_decay, dropout, input_noise, max(shrinkage, config.input_shrinkage))

    def shrink_inputs(self, weight: np.ndarray, step_count: int, lr_multiplier: float) -> None:
        """Apply group shrinkage to the first layer, if it is due.

        Args:
            weight: The first layer, shape (out_features, in_features + 1), modified in place.
            step_count: The number of steps that the optimizer has taken.
            lr_multiplier: The schedule's value at this step.
        """
        if self.shrinkage and self.weight_decay and step_count % _SHRINKAGE_INTERVAL == 0:
            strength = _SHRINKAGE_INTERVAL * self.weight_decay * lr_multiplier * self.shrinkage
            apply_group_shrinkage(weight, strength)
