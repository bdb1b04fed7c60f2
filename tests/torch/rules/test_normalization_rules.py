"""Running statistics are set to those of the layer's inputs after initialization."""

import pytest
import torch
from torch import nn

from tests.models import LambdaModule
from tests.torch.rules.measurements import initialize_model, make_correlated_data


def assert_running_statistics(norm, expected_mean, expected_variance):
    torch.testing.assert_close(norm.running_mean, expected_mean, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(norm.running_var, expected_variance, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("spatial_shape", [(), (5,), (4, 5), (3, 4, 5)])
def test_batch_norm_statistics_match_the_fitted_activations(spatial_shape):
    X, y = make_correlated_data(100, *spatial_shape, 6)
    X, axis_count = X.movedim(-1, 1), len(spatial_shape)
    stem = getattr(nn, f"Conv{axis_count}d")(6, 8, 1) if axis_count else nn.Linear(6, 8)
    norm = getattr(nn, f"BatchNorm{max(axis_count, 1)}d")(8)
    model = nn.Sequential(stem, nn.ReLU(), norm, nn.Flatten(), nn.LazyLinear(3))
    initialize_model(model, X, y)
    channels = model[:2](X).transpose(0, 1).flatten(1)
    assert_running_statistics(norm, channels.mean(1), channels.var(1))
    assert norm.weight.eq(1).all() and not norm.bias.any()


def test_instance_norm_variance_is_averaged_over_examples():
    X, y = make_correlated_data(100, 4, 5, 6)
    X = X.movedim(-1, 1) + 5 * y.view(-1, 1, 1, 1)
    norm = nn.InstanceNorm2d(6, affine=True, track_running_stats=True)
    initialize_model(nn.Sequential(norm, nn.Flatten(), nn.Linear(120, 3)), X, y)
    assert_running_statistics(norm, X.mean((0, 2, 3)), X.var((2, 3)).mean(0))


def test_batch_norm_statistics_exclude_padding():
    y = torch.arange(200) % 3
    tokens = 1 + 5 * y[:, None] + torch.randint(5, (200, 8))
    tokens[:, 3:] *= torch.arange(5) < torch.randint(6, (200, 1))
    model = LambdaModule(
        lambda m, x: m.head(m.norm(m.embedding(x).mT)[..., 0]),
        embedding=nn.Embedding(16, 6, padding_idx=0),
        norm=nn.BatchNorm1d(6),
        head=nn.Linear(6, 3),
    )
    initialize_model(model, tokens, y)
    unpadded = model.embedding(tokens[tokens != 0])
    assert_running_statistics(model.norm, unpadded.mean(0), unpadded.var(0))
