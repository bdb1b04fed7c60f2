"""Make the head robust to the perturbations that training adds to its features.

A pretrained backbone's features have very little variance along some directions. A head with large
weights along those fails as soon as dropout or the first optimizer steps perturb them.
"""

from collections.abc import Callable

from torch import Tensor, nn

from headstart.core.arrays import Rng
from headstart.core.linalg import Affine
from headstart.torch.data.batch import Batch
from headstart.torch.execution import ModelRunner, ModuleCall
from headstart.torch.fitting.statistics import HeadStatistics

# The change that fine-tuning makes to the features, relative to their mean square. Dropout at a
# rate of 0.1 adds about as much.
FINE_TUNING_NOISE_VARIANCE = 0.1
# The fractions of the dropout noise to try. Noise costs accuracy in eval mode, so less is better.
_NOISE_FRACTIONS = (1 / 64, 1 / 8, 1)


def solve_head_with_dropout(
    solve_fn: Callable[[HeadStatistics], Affine],
    statistics: HeadStatistics,
    noise_variance: float,
    rng: Rng,
) -> Affine:
    """Fit the head with the least feature noise that makes it robust to dropout.

    Args:
        solve_fn: Solves the head from statistics.
        statistics: Of the noise-free features.
        noise_variance: `p / (1 - p)` for dropout rate `p`, relative to the mean squared feature.
        rng: Draws the noise.

    Returns:
        The first fit whose loss under the full `noise_variance` is at most the constant-baseline
        loss, or else the fit with the full noise.
    """
    solution = solve_fn(statistics)
    if not noise_variance:
        return solution
    noisy_features = statistics.add_gaussian_noise(noise_variance, rng).features
    targets = statistics.targets
    baseline_loss = targets.compute_baseline_loss(noisy_features)
    for fraction in _NOISE_FRACTIONS:
        if targets.compute_loss(solution(noisy_features)) <= baseline_loss:
            break
        solution = solve_fn(statistics.add_gaussian_noise(fraction * noise_variance, rng))
    return solution


def compute_dropout_variance(runner: ModelRunner, head: nn.Module, batch: Batch) -> float:
    """Return `p / (1 - p)` for an `nn.Dropout` directly before the head, or 0 if there is none.

    Args:
        runner: Calls the model in eval mode.
        head: The head's module.
        batch: A few rows.
    """
    dropout_modules = [
        module
        for module in runner.model.modules()
        if isinstance(module, nn.Dropout) and 0 < module.p < 1
    ]
    # In eval mode, dropout returns its input object, so identity links it to the head's input.
    rates_by_tensor: dict[Tensor, float] = {}
    rate = 0.0

    def record_rate(call: ModuleCall) -> None:
        nonlocal rate
        if isinstance(call.module, nn.Dropout):
            rates_by_tensor[call.input] = call.module.p
        else:
            rate = rates_by_tensor.get(call.input, 0.0)

    if dropout_modules:
        runner.run_with_pre_hooks(batch, [*dropout_modules, head], record_rate)
    return rate / (1 - rate)
