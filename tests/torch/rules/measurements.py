"""Data generators and measurements for the tests of the rules of `method="auto"`.

Everything here uses PyTorch and the public API only, so it is independent of the rules' code.
"""

import torch
from torch.nn import functional

import headstart
from headstart.methods import Auto


class UnverifiedAuto(Auto):
    """The rules alone, on all rows: none are held out for verification."""

    rolls_back_on_worse_loss = False


def initialize_model(model, X, y, **options):
    """Initialize `model`, assert that nothing was skipped and the loss fell, and set eval mode."""
    report = headstart.initialize(
        model, X, y, method=UnverifiedAuto(stable=False), strict=True, **options
    )
    assert report.loss_after < report.loss_before
    model.eval().requires_grad_(False)


def capture_activations(model, layer, *inputs):
    """Run `model(*inputs)` and return the `(input, output)` of the first call of `layer`."""
    calls = []
    with layer.register_forward_hook(lambda _, args, output: calls.append((args[0], output))):
        model(*inputs)
    return calls[0]


def make_correlated_data(*shape):
    """Return Gaussian `X` of `shape`, and one of 3 class labels for each index of its first axis.

    The features (last axis) have mean 3, and the std along principal axis `k` is `4 / k`.
    """
    feature_count = shape[-1]
    rotation = torch.linalg.qr(torch.randn(feature_count, feature_count))[0]
    latent = torch.randn(shape)
    y = latent.reshape(len(latent), -1, feature_count).mean(1)[:, :3].argmax(1)
    return 3 + latent * (4 / torch.arange(1, feature_count + 1)) @ rotation, y


def compute_pooled_std(activations):
    """Return the root mean variance of the features on the last axis."""
    return activations.flatten(0, -2).var(0).mean().sqrt().item()


def compute_cosines(left, right):
    """Return the cosine similarity of every row of `left` with every row of `right`."""
    return functional.normalize(left, dim=1) @ functional.normalize(right, dim=1).T


def compute_column_correlations(left, right):
    """Return the correlation of every column of `left` with every column of `right`."""
    return compute_cosines((left - left.mean(0)).T, (right - right.mean(0)).T)


def compute_principal_axes(samples):
    """Return `(variances, axes)` in order of decreasing variance, with one axis per row."""
    _, singular_values, axes = torch.linalg.svd(samples - samples.mean(0), full_matrices=False)
    return singular_values**2 / len(samples), axes


def compute_r_squared(features, targets):
    """Return the fraction of the variance of `targets` that least squares explains."""
    features, targets = (features - features.mean(0)).double(), (targets - targets.mean(0)).double()
    solution = torch.linalg.lstsq(features, targets, driver="gelsd").solution
    return 1 - ((features @ solution - targets).square().sum() / targets.square().sum()).item()


def has_mirrored_units(layer):
    """Return whether the negation of each unit's weights and bias is also a unit of `layer`."""
    units = torch.cat([layer.weight.flatten(1), layer.bias[:, None]], dim=1)
    return bool(((units[:, None] + units).norm(dim=2).amin(1) < 1e-4 * units.norm(dim=1)).all())


def assert_centered(activations):
    means = activations.flatten(0, -2).mean(0)
    assert means.abs().max() < 0.1 * compute_pooled_std(activations)


def assert_orthogonal(weight, gain=1.0):
    """Assert that every singular value of `weight` equals `gain`."""
    singular_values = torch.linalg.svdvals(weight)
    expected = torch.full_like(singular_values, gain)
    torch.testing.assert_close(singular_values, expected, rtol=1e-3, atol=0)


def assert_partially_whitened(inputs, outputs):
    """Assert that the leading principal variances are much closer in `outputs`, yet not equal."""
    rank = min(inputs.shape[-1], outputs.shape[-1])
    input_variances = compute_principal_axes(inputs.flatten(0, -2))[0][:rank]
    output_variances = compute_principal_axes(outputs.flatten(0, -2))[0][:rank]
    input_condition_number = input_variances[0] / input_variances[-1]
    assert 1.3 < output_variances[0] / output_variances[-1] < input_condition_number / 4
