"""Padded positions are dropped from the head's forward passes only if the output is unchanged."""

import pytest
import torch
from torch import nn

import headstart


class PositionCountingModel(nn.Module):
    """A frozen embedding and a head; counts the token positions passed to `forward`."""

    def __init__(self, pooling):
        super().__init__()
        self.embedding, self.head, self.pooling = nn.Embedding(30, 8), nn.LazyLinear(2), pooling
        self.embedding.requires_grad_(False)
        self.position_count = 0

    def forward(self, input_ids, attention_mask):
        self.position_count += input_ids.numel()
        return self.head(self.pooling(self.embedding(input_ids), attention_mask[..., None]))


POOLING_FUNCTIONS = {
    "masked": lambda x, mask: (x * mask).sum(1) / mask.sum(1),
    "unmasked": lambda x, mask: x.mean(1),
    "flattened": lambda x, mask: x[:, :40].flatten(1)[:, -8:] + x.view(len(x), 64, 8)[:, 0],
}


@pytest.mark.parametrize("pooling", POOLING_FUNCTIONS)
def test_padding_is_truncated_only_if_output_is_unchanged(pooling):
    mask = (torch.arange(64) < torch.randint(1, 9, (6000, 1))).long()
    X = {"input_ids": torch.randint(1, 30, (6000, 64)) * mask, "attention_mask": mask}
    model = PositionCountingModel(POOLING_FUNCTIONS[pooling])
    with torch.no_grad():
        y = model(**X)
    model.head.reset_parameters()
    model.position_count = 0
    headstart.initialize(model, X, y)
    assert (model.position_count < mask.numel()) == (pooling == "masked")
    torch.testing.assert_close(model(**X), y, rtol=0, atol=0.01)
