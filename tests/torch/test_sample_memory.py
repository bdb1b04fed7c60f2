"""The rows that are held in memory stay bounded when a model has an embedding."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import headstart
from headstart.torch import pipeline
from headstart.torch.fitting import budget
from tests.models import LambdaModule


class WideRows(Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        return torch.rand(64), index % 7, index % 5


def test_embedding_sample_respects_the_element_limit(monkeypatch):
    monkeypatch.setattr(budget, "_MAX_SAMPLE_ELEMENTS", 64 * 3000)
    samples = []
    draw_sample = pipeline.draw_sample

    def record_sample(*args):
        samples.append(draw_sample(*args))
        return samples[-1]

    monkeypatch.setattr(pipeline, "draw_sample", record_sample)
    model = LambdaModule(
        lambda m, x, category: m.head(m.linear(x).relu() + m.embedding(category)),
        linear=nn.Linear(64, 8),
        embedding=nn.Embedding(7, 8),
        head=nn.Linear(8, 5),
    )
    headstart.initialize(model, DataLoader(WideRows(), 32), seed=0, overwrite=True)
    assert 2000 < sum(batch.row_count for batch in samples[0].batches) <= 3000
