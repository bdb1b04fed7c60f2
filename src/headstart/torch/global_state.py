"""Change random generators and execution modes temporarily, and restore them.

This state belongs to the process. If two threads saved and restored it concurrently, the second
would save the first one's temporary values and restore those, so one thread at a time changes it.
"""

import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

# Exclusive upper bound of generated seeds; it fits in a signed 64-bit integer.
SEED_BOUND = 2**62
# NumPy's global generator accepts 32-bit seeds only.
_NUMPY_SEED_BOUND = 2**32

_global_state_lock = threading.RLock()


def _reset_lock() -> None:
    """Replace the lock in a forked child, where the thread that held it does not exist."""
    global _global_state_lock
    _global_state_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


def draw_seed() -> int:
    """Draw a seed from PyTorch's global CPU generator, which advances by one draw."""
    with _global_state_lock:
        return int(torch.randint(SEED_BOUND, (), device="cpu"))


def seed_global_rngs(seed: int) -> None:
    """Make shuffling, augmentation and lazy modules reproducible. Use in `preserve_rng_state`.

    Args:
        seed: A non-negative seed for the global generators of PyTorch, Python and NumPy.
    """
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % _NUMPY_SEED_BOUND)


@contextmanager
def preserve_rng_state(model: nn.Module | None = None, loader: Any = None) -> Iterator[None]:
    """Restore the global generators of PyTorch, Python and NumPy on exit. Other threads wait.

    Args:
        model: The generator of its device is restored too.
        loader: Its own `generator`, and those of its samplers, are restored too.
    """
    device = torch.device("cpu") if model is None else next(model.parameters()).device
    accelerators = [] if device.type == "cpu" else [device]
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = (
        loader,
        getattr(loader, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
    )
    with _global_state_lock, ExitStack() as stack:
        for owner in owners:
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        yield


@contextmanager
def inspection_mode(model: nn.Module) -> Iterator[None]:
    """Run eagerly in eval mode, without gradients or autocast, so that every hook is called.

    Args:
        model: The `training` flag of each of its modules is cleared, and restored on exit.
    """
    with _global_state_lock, ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(next(model.parameters()).device.type, enabled=False))
        stack.callback(torch.clear_autocast_cache)
        # The attention fast path bypasses submodules and produces nested tensors.
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        # The compiler is slow to import, and nothing is compiled unless it is already imported.
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        yield
