"""`auto`'s rule for the output layer."""

import math

from headstart.core.arrays import Rng
from headstart.core.linalg import Affine
from headstart.methods.auto import config
from headstart.methods.contexts import HeadContext
from headstart.methods.head import MAX_LOGISTIC_OUTPUTS, solve_head


def init_head(context: HeadContext, rng: Rng) -> Affine:
    """Solve the head that `context` describes, with a bounded norm if the backbone trains."""
    if not context.backbone_trains:
        return solve_head(context, rng, step_count=config.FROZEN_BACKBONE_HEAD_STEPS)
    step_count = config.HEAD_STEPS if context.targets.out_features <= MAX_LOGISTIC_OUTPUTS else 0
    return solve_head(context, rng, _compute_max_norm(context), step_count)


def _compute_max_norm(context: HeadContext) -> float:
    narrow_norm = config.NARROW_HEAD_NORM / math.sqrt(context.inputs.shape[1])
    max_norm = max(config.MAX_HEAD_NORM, narrow_norm)
    if not context.targets.loss.is_regression:
        return max_norm
    decay = min(config.SHALLOW_DEPTH / context.depth, 1) ** config.HEAD_NORM_DEPTH_EXPONENT
    shallow_norm = max(max_norm, config.SHALLOW_REGRESSION_HEAD_NORM)
    return max(shallow_norm * decay, config.DEEP_REGRESSION_HEAD_NORM)
