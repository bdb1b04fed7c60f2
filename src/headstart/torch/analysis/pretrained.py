"""Detect layers that have been trained."""

import math
from functools import cache
from statistics import mean, stdev

import torch
from torch import Tensor, nn

from headstart.core.arrays import Rng, sample_normal
from headstart.core.moments import Moments
from headstart.core.ridge import Ridge
from headstart.torch.analysis.model import ModelAnalysis
from headstart.torch.analysis.trace import find_upstream_layers
from headstart.torch.data.batch import Batch
from headstart.torch.execution import ModelRunner, to_compute_dtype
from headstart.torch.layers import EmbeddingHandler, LayerHandler, NormHandler
from headstart.torch.objective import Objective
from headstart.torch.transaction import ParameterTransaction, can_assign

# Set on modules, so that it outlives trainers and callbacks. Pickled models contain this name.
_TRAINED_ATTRIBUTE = "_headstart_has_trained"

# A head is trained if its loss is below this fraction of the constant baseline's. The threshold
# is looser if its bias is outside the default range too.
_MAX_TRAINED_LOSS_RATIO = 0.4
_MAX_TRAINED_LOSS_RATIO_WITH_BIAS = 0.95

# A uniform distribution on [-bound, bound] has a std of 0.58 * bound. Well below that, the weights
# were drawn or trained otherwise. The std of fewer elements than this is too noisy to test.
_MIN_DEFAULT_STD_FRACTION = 0.4
_MIN_ELEMENTS_FOR_STD = 64
# Allows for rounding when comparing weights with the default bound.
_MIN_BOUND_TOLERANCE = 1e-3

# The first steps of training move a few weights just beyond the default bound. A uniform
# distribution with a wider bound would have at least this many weights there, and twice as many.
_MIN_EXPECTED_OVERFLOW_COUNT = 12
_MAX_OVERFLOW_FRACTION = 0.5
# The weights are otherwise still uniform: their mean magnitude is near half the bound, and their
# kurtosis is near 1.8, as opposed to 2.4 for a truncated normal distribution.
_MEAN_MAGNITUDE_RANGE = (0.47, 0.6)
_MAX_UNIFORM_KURTOSIS = 2.15
_MIN_ELEMENTS_FOR_KURTOSIS = 400
# Biases that training has moved from zero have a root mean square in this range, relative to the
# default bound. Some models draw them far smaller, and the default's is 0.58.
_MOVED_BIAS_RANGE = (1e-3, 0.3)
_MIN_BIAS_ELEMENTS = 8

# Subspace iteration with these sizes estimates the top singular value closely enough.
_SUBSPACE_SIZE = 4
_SUBSPACE_ITERATIONS = 6
# A spectral outlier score of 1 is this many Tracy-Widom scales, and at least this fraction, above
# the top singular value of noise. The floor allows for non-Gaussian initializers.
_TRACY_WIDOM_SCALES = 4
_MIN_SPECTRAL_EXCESS = 0.12
# The score that suffices for a layer whose input comes from a trained layer.
_WEAK_SPECTRAL_SCORE = 0.4

# The permutation test solves one ridge regression for each permutation; these limit its cost.
_MAX_PERMUTED_PARAMETERS = 100_000
_MAX_PERMUTATION_FEATURES = 512
_PERMUTATION_COUNT = 12
# The original weights must beat every permutation by this much in log error, and their mean by
# this z-score. If a bias also indicates training, only the lenient z-score applies.
_MIN_LOG_ERROR_GAIN = 0.02
_STRICT_Z_SCORE = 3
_LENIENT_Z_SCORE = 0.5


def mark_as_trained(model: nn.Module) -> None:
    """Record that a model has been trained, which its weights may not show.

    Args:
        model: Each of its modules that has parameters gets an attribute.
    """
    for module in model.modules():
        if module._parameters:
            setattr(module, _TRAINED_ATTRIBUTE, True)


def is_marked_as_trained(module: nn.Module) -> bool:
    """Return whether `mark_as_trained` has marked a module.

    Args:
        module: Its submodules are not inspected.
    """
    return _TRAINED_ATTRIBUTE in vars(module)


def find_pretrained_layers(
    analysis: ModelAnalysis, objective: Objective, batch: Batch, rng: Rng
) -> dict[LayerHandler, str]:
    """Find the layers with evidence of training, and all layers that they depend on.

    Args:
        analysis: The model's structure.
        objective: Provides the head and the targets.
        batch: The rows on which predictions and features are evaluated.
        rng: The generator for the statistical tests.

    Returns:
        The evidence for each such layer, as the report shows it.
    """
    nodes = analysis.trace.first_nodes
    heads = objective.heads
    reasons: dict[LayerHandler, str] = {}

    def record_trained(layer: LayerHandler, evidence: str) -> None:
        reasons[layer] = f"trained: {evidence}"
        for other in nodes:
            if nodes[layer].depends_on(other):
                reasons.setdefault(other, f"trained: it feeds {layer.name}")

    @cache
    def compute_loss_ratio() -> float:
        baseline_loss = objective.compute_baseline_loss(analysis.runner, batch)
        loss = objective.compute_loss(analysis.runner, batch)
        # A loss may have any offset, so a negative one is compared by its difference.
        return 1 + (loss - baseline_loss) / abs(baseline_loss) if baseline_loss else math.nan

    # Reverse execution order: one trained layer makes testing its ancestors unnecessary.
    inconclusive_scores: dict[LayerHandler, float] = {}
    for layer in reversed(nodes):
        if layer in reasons or _has_default_init(layer):
            continue
        if is_marked_as_trained(layer.module):
            record_trained(layer, "it has been through a training run")
        elif isinstance(layer, NormHandler):
            record_trained(layer, "its scale and shift have moved")
        elif layer in heads and compute_loss_ratio() < _get_max_trained_loss_ratio(layer):
            record_trained(layer, "it already predicts these targets")
        elif any(_has_diffused(layer, matrix) for matrix in _get_weight_matrices(layer)):
            record_trained(layer, "its weights have moved beyond their initial range")
        elif _has_moved_from_zero(layer) and compute_loss_ratio() < 1:
            record_trained(layer, "its biases have moved, and the model beats a constant")
        elif (score := _compute_spectral_outlier_score(layer, rng)) > 1:
            record_trained(layer, "its weights have structure")
        else:
            inconclusive_scores[layer] = score

    # Permuting a constrained weight would degrade it even if it is untrained.
    permutable = [
        layer
        for layer in inconclusive_scores
        if layer not in heads and all(can_assign(*pair) for pair in layer.weight_attributes)
    ]
    if not reasons and _passes_permutation_test(permutable, objective, analysis.runner, batch, rng):
        for layer in permutable:
            record_trained(layer, "it gives better features than the same weights shuffled")

    # Weaker evidence suffices for a layer whose input comes from a trained one.
    for layer, score in reversed(inconclusive_scores.items()):
        upstream_nodes = find_upstream_layers(nodes[layer].parents)
        if layer in reasons or not any(node.layer in reasons for node in upstream_nodes):
            continue
        if layer in heads and compute_loss_ratio() < 1:
            record_trained(layer, "it already predicts these targets")
        elif layer not in heads and (score > _WEAK_SPECTRAL_SCORE or _has_outlying_bias(layer)):
            record_trained(layer, "it follows trained layers, and is not as it was drawn")
    return reasons


def _get_weight_matrices(layer: LayerHandler) -> list[Tensor]:
    return [
        layer.convert_to_matrix(to_compute_dtype(getattr(module, name)))
        for module, name in layer.weight_attributes
    ]


def _get_max_trained_loss_ratio(head: LayerHandler) -> float:
    has_outlying_bias = _has_outlying_bias(head)
    return _MAX_TRAINED_LOSS_RATIO_WITH_BIAS if has_outlying_bias else _MAX_TRAINED_LOSS_RATIO


def _compute_default_bound(layer: LayerHandler, matrix: Tensor) -> float:
    """Return the bound of PyTorch's uniform initialization for (out_features, in_features)."""
    tolerance = max(torch.finfo(layer.parameters[0].dtype).eps, _MIN_BOUND_TOLERANCE)
    fan_in = getattr(layer.module, "hidden_size", None) or matrix.shape[1]
    return (1 + tolerance) * fan_in**-0.5


def _has_default_init(layer: LayerHandler) -> bool:
    """Return whether the layer has constant vectors or default-range weights.

    The first steps of training would destroy either property.
    """
    vectors = [tensor for tensor in layer.parameters if tensor.ndim == 1 and len(tensor) > 1]
    is_constant = [bool((vector == vector[0]).all()) for vector in vectors]
    if isinstance(layer, NormHandler):
        return not vectors or any(is_constant)
    if not layer.weight_attributes or (vectors and all(is_constant)):
        return True
    return all(_is_default_uniform(layer, matrix) for matrix in _get_weight_matrices(layer))


def _is_default_uniform(layer: LayerHandler, matrix: Tensor) -> bool:
    bound = _compute_default_bound(layer, matrix)
    if not matrix.abs().max() <= bound:
        return False
    is_too_small = matrix.numel() < _MIN_ELEMENTS_FOR_STD
    return is_too_small or bool(matrix.std() > _MIN_DEFAULT_STD_FRACTION * bound)


def _has_diffused(layer: LayerHandler, matrix: Tensor) -> bool:
    """Return whether weights are PyTorch's default ones, with a thin tail beyond their bound."""
    magnitudes = matrix.abs() / _compute_default_bound(layer, matrix)
    expected_count = matrix.numel() * (1 - 1 / magnitudes.max())
    if (
        matrix.numel() < _MIN_ELEMENTS_FOR_KURTOSIS
        or not expected_count >= _MIN_EXPECTED_OVERFLOW_COUNT
    ):
        return False
    squares = magnitudes.square()
    return bool(
        (magnitudes > 1).sum() < _MAX_OVERFLOW_FRACTION * expected_count
        and _MEAN_MAGNITUDE_RANGE[0] < magnitudes.mean() < _MEAN_MAGNITUDE_RANGE[1]
        and squares.square().mean() < _MAX_UNIFORM_KURTOSIS * squares.mean() ** 2
    )


def _has_moved_from_zero(layer: LayerHandler) -> bool:
    """Return whether the biases are much smaller than default ones, although not constant."""
    biases = [parameter for name, parameter in layer.module.named_parameters() if "bias" in name]
    if not biases or biases[0].numel() < _MIN_BIAS_ELEMENTS:
        return False
    bound = _compute_default_bound(layer, _get_weight_matrices(layer)[0])
    relative_rms = to_compute_dtype(biases[0]).square().mean().sqrt() / bound
    return bool(_MOVED_BIAS_RANGE[0] < relative_rms < _MOVED_BIAS_RANGE[1])


def _has_outlying_bias(layer: LayerHandler) -> bool:
    """Return whether a bias exceeds the default bound, which custom initializers seldom cause."""
    bound = _compute_default_bound(layer, _get_weight_matrices(layer)[0])
    biases = [parameter for name, parameter in layer.module.named_parameters() if "bias" in name]
    return any(bias.abs().max() > bound for bias in biases)


def _compute_spectral_outlier_score(layer: LayerHandler, rng: Rng) -> float:
    """Score the top singular value against that of noise; above 1, it is significant.

    For an m × n matrix of independent entries it is rms · (√m + √n), with fluctuations of the
    Tracy-Widom scale. The result is the maximum over the layer's weight matrices, and at least 0.
    """
    score = 0.0
    for matrix in _get_weight_matrices(layer):
        if min(matrix.shape) < 2:
            continue
        matrix = matrix - matrix.mean()
        basis = sample_normal(rng, (matrix.shape[1], min(_SUBSPACE_SIZE, *matrix.shape)), matrix)
        for _ in range(_SUBSPACE_ITERATIONS):
            basis = torch.linalg.qr(matrix.T @ (matrix @ basis))[0]
        sqrt_m, sqrt_n = map(math.sqrt, matrix.shape)
        noise_norm = matrix.square().mean().sqrt() * (sqrt_m + sqrt_n)
        if noise_norm > 0:
            excess = float(torch.linalg.matrix_norm(matrix @ basis, 2) / noise_norm) - 1
            scale = 0.5 * (1 / sqrt_m + 1 / sqrt_n) ** (1 / 3) / (sqrt_m + sqrt_n)
            score = max(score, excess / max(_TRACY_WIDOM_SCALES * scale, _MIN_SPECTRAL_EXCESS))
    return score


def _passes_permutation_test(
    layers: list[LayerHandler], objective: Objective, runner: ModelRunner, batch: Batch, rng: Rng
) -> bool:
    """Return whether layers give better head features than random permutations of their weights.

    This detects training in layers that are too small for the spectral test.

    Args:
        layers: Their parameters are permuted together, and restored.
        objective: Provides the head and the targets.
        runner: Calls the model.
        batch: The rows on which the features are evaluated.
        rng: Draws the permutations.
    """
    # `_has_default_init` cannot recognize an untrained embedding, so embeddings alone are no
    # indication of training.
    if all(isinstance(layer, EmbeddingHandler) for layer in layers):
        return False
    parameters = [parameter for layer in layers for parameter in layer.parameters]
    if sum(parameter.numel() for parameter in parameters) > _MAX_PERMUTED_PARAMETERS:
        return False
    head = objective.head if objective.has_closed_form else None
    if head is None or head.in_features > _MAX_PERMUTATION_FEATURES:
        return False

    is_lenient = any(map(_has_outlying_bias, layers))
    original_error = _compute_log_ridge_error(objective, runner, batch)
    permuted_errors = []
    for _ in range(_PERMUTATION_COUNT):
        transaction = ParameterTransaction(runner.model)
        try:
            for parameter in parameters:
                order = torch.from_numpy(rng.permutation(parameter.numel()))
                transaction.write_tensor(parameter, parameter.flatten()[order].view_as(parameter))
            permuted_errors.append(_compute_log_ridge_error(objective, runner, batch))
        finally:
            transaction.rollback()
        if permuted_errors[-1] < original_error + _MIN_LOG_ERROR_GAIN and not is_lenient:
            return False
    z_score = _LENIENT_Z_SCORE if is_lenient else _STRICT_Z_SCORE
    return original_error < mean(permuted_errors) - z_score * stdev(permuted_errors)


def _compute_log_ridge_error(objective: Objective, runner: ModelRunner, batch: Batch) -> float:
    """Return the log cross-validation error of a ridge head, or 0 if it cannot be computed."""
    features, targets = objective.compute_head_features(runner, batch)
    if not len(targets) or not features.isfinite().all():
        return 0.0
    ridge = Ridge(Moments.from_batch(features, targets))
    return math.log(ridge.compute_gcv_errors(ridge.compute_output_weights(targets.loss)).min())
