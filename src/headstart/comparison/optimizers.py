"""The optimizers that `compare` accepts by name."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# Takes a model and the peak learning rate. The optimizers together cover every parameter once.
OptimizerFactory: TypeAlias = Callable[[nn.Module, float], list[Optimizer]]

# The settings for "muon" come from a random search for time to target, on the validation rows of
# the benchmarks. docs/optimizer.md recommends the same values.
_MUON_LR_MULTIPLIER = 2.5
_MUON_WEIGHT_DECAY = 0.08
_MUON_MOMENTUM = 0.85
_MUON_NEWTON_SCHULZ_STEPS = 3
_AUXILIARY_ADAMW_BETAS = (0.85, 0.999)
_AUXILIARY_ADAMW_WEIGHT_DECAY = 0.2
_SGD_MOMENTUM = 0.9


def _make_adamw(model: nn.Module, lr: float) -> list[Optimizer]:
    return [torch.optim.AdamW(model.parameters(), lr, fused=True)]


def _make_sgd(model: nn.Module, lr: float) -> list[Optimizer]:
    return [torch.optim.SGD(model.parameters(), lr, momentum=_SGD_MOMENTUM)]


def _make_muon(model: nn.Module, lr: float) -> list[Optimizer]:
    """Create Muon for the hidden weights and AdamW for the rest, as Muon's authors recommend.

    Args:
        model: The model to train.
        lr: The learning rate of AdamW. Muon's is `_MUON_LR_MULTIPLIER` times as large.

    Returns:
        AdamW and Muon, or only AdamW if the model has no hidden weights.
    """
    if not hasattr(torch.optim, "Muon"):
        raise ValueError(
            f'The optimizer "muon" requires PyTorch 2.9 or later, found {torch.__version__}. '
            'Upgrade PyTorch, or use "adamw".'
        )
    # Muon accepts only matrices, so it updates views of shape (out_features, fan_in).
    matrix_views = {
        weight: weight.detach().view(len(weight), -1) for weight in _find_hidden_weights(model)
    }
    adamw = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter not in matrix_views],
        lr=lr,
        betas=_AUXILIARY_ADAMW_BETAS,
        weight_decay=_AUXILIARY_ADAMW_WEIGHT_DECAY,
        fused=True,
    )
    if not matrix_views:
        return [adamw]

    def move_gradients_to_views(*_: Any) -> None:
        for weight, view in matrix_views.items():
            view.grad = None if weight.grad is None else weight.grad.flatten(1)
            weight.grad = None

    muon = torch.optim.Muon(
        matrix_views.values(),
        lr=_MUON_LR_MULTIPLIER * lr,
        weight_decay=_MUON_WEIGHT_DECAY,
        momentum=_MUON_MOMENTUM,
        ns_steps=_MUON_NEWTON_SCHULZ_STEPS,
        adjust_lr_fn="match_rms_adamw",
    )
    muon.register_step_pre_hook(move_gradients_to_views)
    return [adamw, muon]


def _find_hidden_weights(model: nn.Module) -> list[Tensor]:
    """Return the weights for Muon: those between the first and the last, except embeddings.

    A weight must also have several rows, and be contiguous so that it has a matrix view.
    """
    embedding_weights = {
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    }
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    return [
        weight
        for weight in weights[1:-1]
        if weight not in embedding_weights and len(weight) > 1 and weight.is_contiguous()
    ]


OPTIMIZER_FACTORIES: dict[str, OptimizerFactory] = {
    "adamw": _make_adamw,
    "muon": _make_muon,
    "sgd": _make_sgd,
}
DEFAULT_LEARNING_RATES = {"adamw": 3e-3, "muon": 3e-3, "sgd": 0.1}
