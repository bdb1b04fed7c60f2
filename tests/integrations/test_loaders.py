"""Test that prefetching from a stream is bounded and loses no batch."""

from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from headstart.integrations.loaders import prefetch_batches

BATCH_FACTORIES = {
    "tuple": lambda x: (x, x),
    "numpy": lambda x: (x.numpy(), x.numpy()),
    "mapping": lambda x: UserDict(inputs=x, labels=x),
    "object": lambda x: SimpleNamespace(inputs=x, labels=x),
}


@pytest.mark.parametrize("batch_type", BATCH_FACTORIES)
@pytest.mark.parametrize(("max_rows", "max_bytes"), [(25, np.inf), (10**6, 2000)])
def test_prefetching_stops_at_row_or_byte_limit(batch_type, max_rows, max_bytes, monkeypatch):
    monkeypatch.setattr("headstart.integrations.loaders._MAX_PREFETCH_BYTES", max_bytes)
    # Each batch has 10 rows and 800 bytes.
    stream = (BATCH_FACTORIES[batch_type](torch.zeros(10, 10)) for _ in range(8))
    prefetched_batches, all_batches = prefetch_batches(stream, None, max_rows)
    assert len(prefetched_batches) == 3
    assert len(list(all_batches)) == 8
