"""Turn dropout on or off, whatever the `training` flags of the model are."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_DROPOUT_FUNCTIONS = (
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
)


def is_dropout_call(func: Any, kwargs: Any) -> bool:
    """Return whether a call would drop some, but not all, values in training mode.

    Args:
        func: The function that `__torch_function__` received.
        kwargs: Its keyword arguments.
    """
    return func in _DROPOUT_FUNCTIONS and 0 < kwargs["p"] < 1


class DropoutMode(TorchFunctionMode):
    """Replaces every dropout call.

    Layers fitted to noise-free inputs rely on small differences that dropout noise overwhelms, so
    they are fitted with dropout. The loss is measured without it.
    """

    def __init__(self, seed: int | None) -> None:
        """Choose the masks.

        Args:
            seed: Determines the masks. With `None`, nothing is dropped.
        """
        super().__init__()
        # The masks are drawn on the CPU, so that a seed gives the same masks on every device.
        self._generator = None if seed is None else torch.Generator("cpu").manual_seed(seed)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention and kwargs and "dropout_p" in kwargs:
            kwargs = {**kwargs, "dropout_p": 0.0}
        if not is_dropout_call(func, kwargs):
            return func(*args, **(kwargs or {}))
        inputs = args[0]
        if self._generator is None:
            return func(inputs, **{**kwargs, "training": False})
        # The other variants drop whole channels.
        axis_count = inputs.ndim if func is functional.dropout else 2
        shape = [size if axis < axis_count else 1 for axis, size in enumerate(inputs.shape)]
        uniform = torch.rand(shape, generator=self._generator, device="cpu", dtype=torch.float32)
        mask = ((uniform >= kwargs["p"]) / (1 - kwargs["p"])).to(inputs)
        return inputs.mul_(mask) if kwargs["inplace"] else inputs * mask
