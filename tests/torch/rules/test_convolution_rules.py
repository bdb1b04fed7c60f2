"""The defining property of each `auto` rule for convolutions."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.models import make_residual_block
from tests.torch.rules.measurements import (
    assert_centered,
    assert_partially_whitened,
    capture_activations,
    compute_cosines,
    compute_pooled_std,
    compute_principal_axes,
    has_mirrored_units,
    initialize_model,
)


def make_images(spatial_shape=(8, 8)):
    """Return 100 two-channel, spatially correlated images with mean 2, and binary labels."""
    X = torch.randn(100, 2, *spatial_shape)
    for axis in range(2, X.ndim):
        X = X + X.roll(1, axis)
    X[:, 1] += 2 * X[:, 0]
    return 2 + X, (X.flatten(1).mean(1) > 0).long()


def make_classifier(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(2))


def make_conv(in_channels, out_channels, **options):
    return nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1, **options)


def extract_patches(conv, images):
    """Return the input patches of a `Conv2d`, one per row."""
    patches = functional.unfold(images, conv.kernel_size, conv.dilation, conv.padding, conv.stride)
    return patches.mT.flatten(0, 1)


def compute_dirac_cosines(conv):
    """Return the cosine between filter `i` and the filter that copies input channel `i`."""
    dirac = nn.init.dirac_(torch.empty_like(conv.weight), conv.groups)
    cosines = compute_cosines(conv.weight.flatten(1), dirac.flatten(1)).diagonal()
    return cosines[: conv.in_channels]


@pytest.mark.parametrize(("activation", "axis_count"), [(nn.ReLU, 6), (nn.GELU, 6), (nn.Tanh, 12)])
def test_filters_are_whitened_principal_patches(activation, axis_count):
    X, y = make_images()
    conv = nn.Conv2d(2, 12, 3)
    initialize_model(make_classifier(conv, activation()), X, y)
    variances, axes = compute_principal_axes(extract_patches(conv, X))
    responses = conv(X).movedim(1, -1).flatten(0, 2)

    assert has_mirrored_units(conv) == (activation is not nn.Tanh)
    assert compute_cosines(axes[:axis_count], conv.weight.flatten(1)).abs().amax(1).min() > 0.99
    assert_centered(responses)
    assert compute_pooled_std(responses) == pytest.approx(0.5, rel=0.01)
    assert variances[0] / variances[axis_count - 1] > 4
    assert responses.var(0).max() / responses.var(0).min() < 1.3


def test_filters_beyond_the_patch_size_are_distinct_and_mirrored():
    conv = nn.Conv2d(2, 32, 2)
    initialize_model(make_classifier(conv, nn.ReLU()), *make_images())
    cosines = compute_cosines(conv.weight.flatten(1), conv.weight.flatten(1))
    assert has_mirrored_units(conv)
    assert cosines.fill_diagonal_(0).max() < 0.9999


@pytest.mark.parametrize("spatial_shape", [(16,), (8, 8), (4, 4, 4)])
def test_normalized_convolution_is_near_identity(spatial_shape):
    conv_class = getattr(nn, f"Conv{len(spatial_shape)}d")
    conv = conv_class(8, 16, 3, padding=1)
    model = make_classifier(conv_class(2, 8, 1), nn.ReLU(), conv, nn.GroupNorm(2, 16), nn.ReLU())
    initialize_model(model, *make_images(spatial_shape))
    cosines = compute_dirac_cosines(conv)
    assert 0.9 < cosines.min() < cosines.max() < 0.995
    # The filters that have no channel to copy are mirrored pairs.
    torch.testing.assert_close(conv.weight[8:12], -conv.weight[12:])


@pytest.mark.parametrize(("conv_count", "is_near_identity"), [(4, False), (5, True)])
def test_unnormalized_convolutions_are_near_identity_from_depth_six(conv_count, is_near_identity):
    X, y = make_images()
    convs = [make_conv(8 if index else 2, 8) for index in range(conv_count)]
    model = make_classifier(*(layer for conv in convs for layer in (conv, nn.ReLU())))
    initialize_model(model, X, y)
    assert has_mirrored_units(convs[0])
    for conv in convs[1:]:
        assert (compute_dirac_cosines(conv).min() > 0.9) == is_near_identity
        assert has_mirrored_units(conv) != is_near_identity
        responses = capture_activations(model, conv, X)[1].movedim(1, -1)
        assert compute_pooled_std(responses) == pytest.approx(0.5, rel=0.2)


@pytest.mark.parametrize(
    ("options", "dropout_rate"),
    [
        pytest.param({"stride": 2}, 0, id="strided"),
        pytest.param({"groups": 8}, 0, id="depthwise"),
        pytest.param({}, 0.2, id="after dropout"),
    ],
)
def test_normalized_convolution_uses_mirrored_pca(options, dropout_rate):
    conv = make_conv(8, 8, **options)
    stem = make_conv(2, 8), nn.ReLU(), nn.Dropout(dropout_rate)
    initialize_model(make_classifier(*stem, conv, nn.BatchNorm2d(8), nn.ReLU()), *make_images())
    assert has_mirrored_units(conv)


@pytest.mark.parametrize("is_residual", [False, True])
def test_filter_norm_is_fixed_before_normalization(is_residual):
    conv = make_conv(8, 8)
    block = (make_residual_block if is_residual else nn.Sequential)(conv, nn.BatchNorm2d(8))
    initialize_model(make_classifier(make_conv(2, 8), nn.ReLU(), block, nn.ReLU()), *make_images())
    assert conv.weight.flatten(1).square().sum(1).mean().sqrt() == pytest.approx(0.7, rel=0.01)
    assert compute_dirac_cosines(conv).min() > 0.9


def test_unnormalized_residual_branch_is_scaled_to_the_skip_path():
    X, y = make_images()
    block = make_residual_block(make_conv(8, 8), nn.ReLU(), make_conv(8, 8))
    model = make_classifier(make_conv(2, 8), nn.ReLU(), block)
    initialize_model(model, X, y)
    skip, branch_output = capture_activations(model, block.branch, X)
    assert_centered(branch_output.movedim(1, -1))
    # The ratio is 1 / sqrt(depth), and the depth is 4.
    assert branch_output.std() / skip.std() == pytest.approx(0.5, rel=0.05)


def test_patch_embedding_is_partially_whitened():
    X, y = make_images((16, 16))
    conv = nn.Conv2d(2, 16, kernel_size=4, stride=4)
    initialize_model(make_classifier(conv), X, y)
    tokens = conv(X).movedim(1, -1)
    assert_centered(tokens)
    assert compute_pooled_std(tokens) == pytest.approx(0.5, rel=0.01)
    assert_partially_whitened(extract_patches(conv, X), tokens)
