"""Run the model on a batch, with hooks that observe or stop the forward pass."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from headstart.torch.data.batch import Batch
from headstart.torch.dropout import DropoutMode
from headstart.torch.global_state import preserve_rng_state, seed_global_rngs

LossFn: TypeAlias = Callable[[Any, Any], Tensor]

# The names under which a model's `forward` takes the targets, to compute its own loss.
_LABEL_PARAMETER_NAMES = ("labels", "label", "targets", "target", "y")
# In training mode, these layers draw random numbers or update their running statistics.
_MODE_DEPENDENT_LAYERS = (_NormBase, nn.RNNBase, nn.MultiheadAttention, nn.RReLU, nn.AlphaDropout)


class StopForward(BaseException):
    """Raised by a hook to end a forward pass. It passes through a model's `except Exception`."""


@dataclass(frozen=True)
class ModuleCall:
    """The arguments of one call of a module."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def input(self) -> Any:
        """The first argument, whether it was passed by position or by keyword."""
        return self.args[0] if self.args else next(iter(self.bound_arguments.values()))

    @cached_property
    def bound_arguments(self) -> dict[str, Any]:
        """The arguments that were passed, by their parameter names in `forward`."""
        return inspect.signature(self.module.forward).bind(*self.args, **self.kwargs).arguments


@contextmanager
def register_pre_hooks(
    modules: Iterable[nn.Module], hook: Callable[[ModuleCall], None]
) -> Iterator[None]:
    """Register a forward pre-hook on several modules, and remove it on exit.

    Args:
        modules: The modules to observe.
        hook: Called before each call of any of them, without gradients or autocast.
    """

    def call_hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        device = next(module.parameters(), torch.empty(0)).device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            hook(ModuleCall(module, args, kwargs))

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(call_hook, with_kwargs=True))
        yield


@dataclass(frozen=True)
class ModelRunner:
    """Adapts batches to the model's device, dtype and signature, and calls it.

    Attributes:
        model: The unwrapped model.
        forward: The callable that computes the prediction; usually `model` itself.
        casts_integers: Integer inputs are features, not indices, and are cast to floating point.
        simulates_dropout: Dropout is active although the model is in eval mode.
        loss_fn: The user's `loss=`. If it is set, a run returns the loss instead of the output.
        compute_loss: The user's `compute_loss=`. If it is set, a run calls it instead of `forward`.
        label_parameter: The parameter of `forward` that receives the targets, if any.
        training_modules: The modules that are in training mode while a user's loss is computed.
        uses_batch_statistics: Trainable BatchNorm layers normalize as they do in training.
        enables_gradients: The user's loss differentiates the model, so it needs gradients enabled.
        seed: With `Batch.seed`, it determines the random numbers that a run draws.
    """

    model: nn.Module
    forward: Callable[..., Any]
    casts_integers: bool = False
    simulates_dropout: bool = False
    loss_fn: LossFn | None = None
    compute_loss: LossFn | None = None
    label_parameter: str | None = None
    training_modules: frozenset[nn.Module] = frozenset()
    uses_batch_statistics: bool = False
    enables_gradients: bool = False
    seed: int = 0

    @cached_property
    def reference_parameter(self) -> Tensor:
        """A parameter that has the model's device and dtype."""
        parameters = list(self.model.parameters())
        floating = (parameter for parameter in parameters if parameter.is_floating_point())
        return next(floating, parameters[0])

    @property
    def compute_reference(self) -> Tensor:
        """A tensor of shape (1,) with the model's device and the dtype that methods compute in."""
        return to_compute_dtype(self.reference_parameter.flatten()[:1])

    @property
    def returns_loss(self) -> bool:
        """Whether a run returns the scalar loss, not the model's output."""
        return self.loss_fn is not None or self.compute_loss is not None

    def find_label_parameter(self, batch: Batch) -> str | None:
        """Return the parameter through which `forward` may take the targets, or `None`.

        Args:
            batch: Its "labels" go to the parameter of that name. An explicit `y` goes only to the
                parameter that follows the inputs, or to "labels" if the model cannot run without.
        """
        if not batch.target_count:
            return None
        args, kwargs = batch.arguments
        parameters = self._signature_parameters
        if batch.has_model_labels and ("labels" in parameters or self._accepts_any_keyword):
            return "labels"
        unfilled = [name for name in list(parameters)[len(args) :] if name not in kwargs]
        if unfilled and unfilled[0] in _LABEL_PARAMETER_NAMES:
            return unfilled[0]
        return "labels" if "labels" in unfilled and self.requires_labels else None

    @property
    def requires_labels(self) -> bool:
        """Whether `forward` has a `labels` parameter without which it cannot run."""
        parameter = self._signature_parameters.get("labels")
        is_required = parameter is not None and parameter.default is parameter.empty
        # An encoder-decoder model derives its decoder's input from the labels.
        config = getattr(self.model, "config", None)
        return is_required or getattr(config, "is_encoder_decoder", False)

    def prepare_batch(self, batch: Batch) -> Batch:
        """Copy the inputs to the model's device and dtype. An opaque batch is only copied.

        Args:
            batch: Left unchanged, even if the model modifies its inputs in place.
        """
        if batch.is_opaque:
            return batch.map_inputs(lambda x: x.detach().clone().requires_grad_(x.requires_grad))
        reference = self.reference_parameter

        def copy_input(tensor: Tensor) -> Tensor:
            is_cast = tensor.is_floating_point() or self.casts_integers
            copy = tensor.to(reference.device, reference.dtype if is_cast else None, copy=True)
            if copy.itemsize < tensor.itemsize and (copy.isinf() > tensor.isinf().to(copy)).any():
                raise ValueError(f"X has values outside the range of {copy.dtype}. Rescale them.")
            return copy

        def copy_target(tensor: Tensor) -> Tensor:
            # NumPy's default dtypes are not those that PyTorch's losses accept.
            dtype = torch.long if tensor.dtype == torch.int32 else tensor.dtype
            if tensor.is_floating_point():
                dtype = self.compute_reference.dtype
            return tensor.to(reference.device, dtype, copy=True)

        batch = batch.map_inputs(copy_input)
        uses_targets = self.returns_loss or self.label_parameter is not None
        return batch.map_targets(copy_target) if uses_targets else batch

    def run_prepared(self, batch: Batch) -> Any:
        """Call the model, and return its output or, if `returns_loss`, the loss.

        The same batch gets the same random numbers in every run.

        Args:
            batch: A result of `prepare_batch`.
        """
        seed = self.seed + batch.seed
        with ExitStack() as stack:
            if self.returns_loss:
                stack.enter_context(self._enter_training_step(seed))
            if self.uses_batch_statistics:
                stack.enter_context(_use_batch_statistics(self.model))
            if self.returns_loss or self.simulates_dropout:
                stack.enter_context(DropoutMode(seed if self.simulates_dropout else None))
            if self.compute_loss is not None:
                return _check_loss(self.compute_loss(self.model, batch.item), "compute_loss")
            output = self._call_forward(batch)
            if self.loss_fn is None:
                return output
            return _check_loss(self.loss_fn(output, batch.targets), "loss")

    def run_batch(self, batch: Batch) -> Any:
        """Prepare a batch, and return the result of `run_prepared`.

        Args:
            batch: On any device and in any dtype.
        """
        return self.run_prepared(self.prepare_batch(batch))

    def run_with_pre_hooks(
        self, batch: Batch, modules: Iterable[nn.Module], hook: Callable[[ModuleCall], None]
    ) -> None:
        """Run a forward pass for the side effects of a hook.

        Args:
            batch: The batch to run.
            modules: The modules to observe.
            hook: Called before each call of any of them. It may raise `StopForward`.
        """
        with register_pre_hooks(modules, hook), suppress(StopForward):
            self.run_batch(batch)

    def capture_calls(
        self, batch: Batch, module: nn.Module, max_calls: int | None = None
    ) -> list[ModuleCall]:
        """Run a forward pass and return the calls of one module, in order.

        Args:
            batch: The batch to run.
            module: The module to observe.
            max_calls: Stop the pass once this many calls are captured. `None` runs it all.
        """
        calls: list[ModuleCall] = []

        def record_call(call: ModuleCall) -> None:
            calls.append(call)
            if len(calls) == max_calls:
                raise StopForward

        self.run_with_pre_hooks(batch, [module], record_call)
        return calls

    def _call_forward(self, batch: Batch) -> Any:
        """Drop the keyword inputs that `forward` rejects; if that is all, pass them by position."""
        args, kwargs = batch.arguments
        if not self._accepts_any_keyword:
            parameters = self._signature_parameters
            accepted = {key: value for key, value in kwargs.items() if key in parameters}
            if not accepted:
                args = (*args, *kwargs.values())
            kwargs = accepted
        if self.label_parameter is not None:
            kwargs = {**kwargs, self.label_parameter: batch.targets}
        return self.forward(*args, **kwargs)

    @contextmanager
    def _enter_training_step(self, seed: int) -> Iterator[None]:
        """Run the user's code in training mode, reproducibly, and PyTorch's layers in eval mode."""

        def set_eval_mode(module: nn.Module, _: Any) -> None:
            module.training = False

        device = self.reference_parameter.device
        with ExitStack() as stack:
            stack.enter_context(preserve_rng_state(self.model))
            seed_global_rngs(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            if self.enables_gradients:
                stack.enter_context(torch.enable_grad())
            for module in self.model.modules():
                # A hook has the last word even if the step itself calls `model.train()`.
                if isinstance(module, _MODE_DEPENDENT_LAYERS):
                    stack.enter_context(module.register_forward_pre_hook(set_eval_mode))
                vars(module)["training"] = module in self.training_modules
                stack.callback(vars(module).update, training=False)
            yield

    @cached_property
    def _signature_parameters(self) -> dict[str, inspect.Parameter]:
        function = self.forward.forward if isinstance(self.forward, nn.Module) else self.forward
        return dict(inspect.signature(function).parameters)

    @property
    def _accepts_any_keyword(self) -> bool:
        parameters = self._signature_parameters.values()
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def to_compute_dtype(tensor: Tensor) -> Tensor:
    """Promote a tensor to at least float32, the precision that methods compute in.

    Args:
        tensor: Any shape. Returned as is if it is float32 or float64.
    """
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _check_loss(result: Any, argument_name: str) -> Tensor:
    """Return the result of a user's loss as a scalar tensor, or raise `ValueError`."""
    if not isinstance(result, Tensor) or result.numel() != 1:
        is_tensor = isinstance(result, Tensor)
        actual = f"shape {tuple(result.shape)}" if is_tensor else f"a {type(result).__name__}"
        raise ValueError(
            f"{argument_name}= returned {actual}. It must return the scalar tensor on which "
            "training calls backward()."
        )
    return result.reshape(()) if result.ndim else result


@contextmanager
def _use_batch_statistics(model: nn.Module) -> Iterator[None]:
    """Make unfrozen BatchNorm layers use the statistics of the batch, without recording them."""

    def set_training_mode(module: nn.Module, args: Any) -> None:
        # With one value for each channel, BatchNorm raises in training mode.
        module.training = bool(args) and args[0].numel() > args[0].shape[1]

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, _BatchNorm) and (
                not module.affine or module.weight.requires_grad
            ):
                stack.enter_context(module.register_forward_pre_hook(set_training_mode))
                is_tracking = module.track_running_stats
                stack.callback(vars(module).update, training=False, track_running_stats=is_tracking)
                module.track_running_stats = False
        yield
