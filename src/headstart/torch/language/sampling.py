"""Draw random tensors on the model's device, since they are as large as its weights."""

import torch
from torch import Tensor

from headstart.core.arrays import Rng
from headstart.torch.global_state import SEED_BOUND


class DeviceSampler:
    """A generator whose samples have the dtype and device of a reference tensor."""

    def __init__(self, rng: Rng, reference: Tensor) -> None:
        """Draw the seed from `rng`. Devices other than CUDA get their samples from the CPU."""
        self._reference = reference
        self._generator = torch.Generator(reference.device if reference.is_cuda else "cpu")
        self._generator.manual_seed(int(rng.integers(SEED_BOUND)))

    def sample_normal(self, *shape: int) -> Tensor:
        """Return standard normal samples of `shape`."""
        samples = torch.randn(shape, generator=self._generator, device=self._generator.device)
        return samples.to(self._reference)

    def sample_orthogonal(self, row_count: int, column_count: int) -> Tensor:
        """Return a (row_count, column_count) matrix that is orthonormal along its shorter side."""
        shape = max(row_count, column_count), min(row_count, column_count)
        basis = torch.linalg.qr(self.sample_normal(*shape))[0]
        return basis if row_count >= column_count else basis.T
