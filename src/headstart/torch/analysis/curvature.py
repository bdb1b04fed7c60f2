"""Estimate the largest eigenvalue of the Hessian of the loss, by power iteration."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from headstart.torch.execution import to_compute_dtype


class Curvature(NamedTuple):
    """The result of a power iteration.

    Attributes:
        eigenvalue: The estimate, which is at most the largest magnitude of an eigenvalue.
        direction: The estimate of its eigenvector, with a tensor for each parameter.
        loss: The value of the loss.
    """

    eigenvalue: float
    direction: list[Tensor]
    loss: float


def estimate_curvature(
    model: nn.Module,
    compute_loss: Callable[[], Tensor],
    iteration_count: int,
    direction: list[Tensor] | None = None,
) -> Curvature | None:
    """Multiply a direction by the Hessian repeatedly. No `grad` attribute is changed.

    Args:
        model: The Hessian is with respect to its trainable parameters, except embeddings, of which
            one step updates only a few rows.
        compute_loss: Runs the model and returns the scalar loss.
        iteration_count: The number of Hessian-vector products.
        direction: The first direction. By default it is the gradient.

    Returns:
        `None` if an operation has no second derivative, or if the result is not finite.
    """
    embeddings = (x for x in model.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    excluded = {embedding.weight for embedding in embeddings}
    parameters = [x for x in model.parameters() if x.requires_grad and x not in excluded]
    with torch.enable_grad(), _use_twice_differentiable_kernels(model):
        loss = compute_loss()
        try:
            direction = _iterate_hessian_products(loss, parameters, iteration_count, direction)
        except RuntimeError:
            return None
    eigenvalue = float(_compute_norm(direction))
    return Curvature(eigenvalue, direction, loss.item()) if 0 < eigenvalue < torch.inf else None


def _iterate_hessian_products(
    loss: Tensor, parameters: list[nn.Parameter], count: int, direction: list[Tensor] | None
) -> list[Tensor]:
    """Return the last of `count` products, each with the normalized result of the previous one."""
    gradients = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
    direction = direction or [gradient.detach() for gradient in gradients]
    for _ in range(count):
        norm = _compute_norm(direction)
        pairs = zip(gradients, direction, strict=True)
        slopes = [(gradient * (part / norm)).sum() for gradient, part in pairs]
        slope = sum(slopes[1:], slopes[0])
        products = torch.autograd.grad(slope, parameters, retain_graph=True, materialize_grads=True)
        direction = list(products)
    return direction


def _compute_norm(tensors: list[Tensor]) -> Tensor:
    return torch.stack([to_compute_dtype(tensor).norm() for tensor in tensors]).norm()


@contextmanager
def _use_twice_differentiable_kernels(model: nn.Module) -> Iterator[None]:
    """Avoid the fused kernels of attention and recurrent layers."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            for backend in (torch.backends.cudnn, torch.backends.mkldnn):
                stack.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False  # type: ignore[attr-defined]
        yield
