"""Record the operations from the heads to the loss, and replay them without the backbone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from headstart.core.linalg import Affine
from headstart.torch.data.conversion import iter_tensors
from headstart.torch.execution import ModuleCall
from headstart.torch.layers import AffineHandler


@dataclass(frozen=True)
class HeadCall:
    """One call of a head.

    Attributes:
        head: The layer.
        call: Its arguments.
        output: Its recorded result.
        is_differentiated: False if the model made the call under `torch.no_grad`.
    """

    head: AffineHandler
    call: ModuleCall
    output: Tensor
    is_differentiated: bool

    @property
    def output_row_count(self) -> int:
        """The number of positions at which the head was applied."""
        return self.output.numel() // self.output.shape[self.head.channel_axis]

    def convert_to_rows(self, values: Tensor) -> Tensor:
        """Reshape `values` from the shape of `output` to (output_rows, out_features)."""
        return values.movedim(self.head.channel_axis, -1).reshape(self.output_row_count, -1)

    def convert_from_rows(self, rows: Tensor) -> Tensor:
        """Reshape `rows` from (output_rows, out_features) to the shape of `output`."""
        axis = self.head.channel_axis
        return rows.reshape(self.output.movedim(axis, -1).shape).movedim(-1, axis)


@dataclass(frozen=True)
class _Operation:
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor]
    # The value of an argument that the operation overwrites, if the heads did not produce it.
    overwritten: Tensor | None
    is_grad_enabled: bool
    autocast_dtype: torch.dtype | None


@dataclass(frozen=True)
class LossTape:
    """The loss of one batch as a differentiable function of the heads' outputs.

    Attributes:
        calls: The calls of the heads, in order.
        loss: The recorded scalar.
    """

    calls: list[HeadCall]
    loss: Tensor
    _operations: list[_Operation]

    @property
    def element_count(self) -> int:
        """The size of the heads' inputs and outputs, which the tape retains."""
        return sum(call.call.input.numel() + call.output.numel() for call in self.calls)

    def replay_outputs(self, outputs: Sequence[Tensor]) -> Tensor:
        """Return the loss for other outputs of the heads. Gradients are always recorded.

        Args:
            outputs: One for each of `calls`, in the shape of its `output`.
        """
        values: dict[int, Tensor] = {}

        def substitute(value: Any) -> Any:
            if isinstance(value, Tensor):
                return values.get(id(value), value)
            if type(value) in (tuple, list):
                return type(value)(map(substitute, value))
            return value

        with torch.enable_grad():
            for call, output in zip(self.calls, outputs, strict=True):
                output = output.to(call.output.dtype, copy=True)
                values[id(call.output)] = output if call.is_differentiated else output.detach()
            device_type = self.loss.device.type
            for operation in self._operations:
                if operation.overwritten is not None:
                    values[id(operation.args[0])] = operation.overwritten.clone()
                kwargs = {name: substitute(value) for name, value in operation.kwargs.items()}
                args = substitute(operation.args)
                torch.set_grad_enabled(operation.is_grad_enabled)
                if operation.autocast_dtype is None:
                    result = operation.func(*args, **kwargs)
                else:
                    with torch.autocast(device_type, operation.autocast_dtype):
                        result = operation.func(*args, **kwargs)
                outputs = list(iter_tensors(args[0] if result is None else result))
                values.update(zip(map(id, operation.outputs), outputs, strict=True))
        return substitute(self.loss)

    def replay_weights(self, weights: dict[AffineHandler, Affine]) -> Tensor:
        """Return the loss for other weights of the heads. Gradients are always recorded.

        Args:
            weights: For each head that the tape calls.
        """
        with torch.enable_grad():
            outputs = [call.head.apply_affine(call.call, weights[call.head]) for call in self.calls]
        return self.replay_outputs(outputs)

    def compute_output_gradients(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradient of the loss with respect to given outputs of the heads.

        Args:
            outputs: One for each of `calls`, of shape (output_rows, out_features) like the result.
        """
        with torch.enable_grad():
            leaves = [rows.detach().requires_grad_() for rows in outputs]
            loss = self.replay_outputs(list(map(HeadCall.convert_from_rows, self.calls, leaves)))
            return list(
                torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
            )


def record_tape(
    compute_loss: Callable[[], Tensor], heads: Sequence[AffineHandler], frozen: Sequence[Tensor]
) -> LossTape:
    """Compute the loss once, and record every operation that depends on the output of a head.

    Args:
        compute_loss: Runs the model on one batch.
        heads: No weight layer may follow them.
        frozen: Parameters that are frozen meanwhile. Gradients are enabled, to reveal the model's
            own `no_grad` blocks, and without this the backbone's graph would be retained.
    """
    recorder = _Recorder()
    with ExitStack() as stack:
        for head in heads:
            recorder.register_head(head, stack)
        with _freeze_parameters(frozen), torch.enable_grad(), recorder:
            loss = compute_loss()
    return LossTape(recorder.calls, loss, recorder.operations)


@contextmanager
def _freeze_parameters(parameters: Sequence[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in parameters:
            if parameter.requires_grad:
                stack.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        yield


class _Recorder(TorchFunctionMode):
    """Stores the calls of the heads and the operations downstream of them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[HeadCall] = []
        self.operations: list[_Operation] = []
        # The calls and operations retain these tensors, so their ids are not reused.
        self._dependent_ids: set[int] = set()

    def register_head(self, head: AffineHandler, stack: ExitStack) -> None:
        """Record each call of `head` until `stack` closes."""

        def record_call(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
            call = ModuleCall(module, args, kwargs)
            self.calls.append(HeadCall(head, call, output, torch.is_grad_enabled()))
            self._dependent_ids.add(id(output))

        hook = head.module.register_forward_hook(record_call, with_kwargs=True, prepend=True)
        stack.enter_context(hook)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = list(iter_tensors((args, kwargs))) if self.calls else []
        if not any(id(tensor) in self._dependent_ids for tensor in inputs):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if func is torch.autograd.grad:
            kwargs = {**kwargs, "retain_graph": True}
        is_in_place = name in ("__setitem__", "__iadd__", "__isub__", "__imul__") or (
            name.endswith("_") and not name.endswith("__")
        )
        overwritten = None
        if is_in_place and id(args[0]) not in self._dependent_ids:
            overwritten = args[0].detach().clone()
        result = func(*args, **kwargs)
        outputs = list(iter_tensors(args[0] if name == "__setitem__" else result))
        if outputs:
            device_type = outputs[0].device.type
            is_autocast = torch.is_autocast_enabled(device_type)
            autocast_dtype = torch.get_autocast_dtype(device_type) if is_autocast else None
            # The model may modify a list after passing it.
            args = tuple(list(arg) if isinstance(arg, list) else arg for arg in args)
            self.operations.append(
                _Operation(
                    func,
                    args,
                    kwargs,
                    outputs,
                    overwritten,
                    torch.is_grad_enabled(),
                    autocast_dtype,
                )
            )
            self._dependent_ids.update(map(id, outputs))
        return result
