"""Patch extraction, and models with convolutions."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import headstart
from headstart.methods import METHODS
from headstart.torch.execution import ModuleCall
from headstart.torch.layers import find_layers
from tests import models
from tests.models import LambdaModule
from tests.support import compute_accuracy, get_layer_statuses, load_digit_tensors


@st.composite
def draw_convolutions(draw):
    axis_count, is_transposed, groups = (
        draw(st.integers(1, 3)),
        draw(st.booleans()),
        draw(st.integers(1, 3)),
    )
    kernel, stride, dilation, padding = (
        draw(st.tuples(*[st.integers(*limits)] * axis_count))
        for limits in ((1, 3), (1, 2), (1, 2), (0, 2))
    )
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if is_transposed:
        options["output_padding"] = tuple(step - 1 for step in stride)
    else:
        options["padding_mode"] = draw(
            st.sampled_from(["zeros", "reflect", "replicate", "circular"])
        )
        if draw(st.booleans()):
            options.update(padding="same", stride=1)
    conv_class = getattr(nn, f"Conv{'Transpose' * is_transposed}{axis_count}d")
    conv = conv_class(2 * groups, 3 * groups, kernel, bias=False, **options)
    return conv, torch.randn(2, 2 * groups, *(5, 6, 7)[:axis_count])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=80)
@given(draw_convolutions())
def test_patches_times_weight_matrix_equal_convolution(case):
    conv, x = case
    (layer,), call = find_layers(conv), ModuleCall(conv, (x,), {})
    expected = conv(x).movedim(1, -1)
    assert layer.get_output_grid(call) == expected.shape[:-1]
    positions = torch.arange(math.prod(layer.get_output_grid(call)))
    # Successive rows come from successive groups.
    own_group = positions, positions % conv.groups
    actual = (layer.gather_inputs(call, positions) @ layer.convert_to_matrix(conv.weight).T).view(
        -1, conv.groups, 3
    )
    torch.testing.assert_close(
        actual[own_group], expected.reshape(-1, conv.groups, 3)[own_group], atol=1e-5, rtol=0
    )
    assert torch.equal(
        layer.convert_from_matrix(layer.convert_to_matrix(conv.weight)).reshape_as(conv.weight),
        conv.weight,
    )


ARCHITECTURES = {
    "plain": models.make_cnn,
    "resnet": models.make_resnet,
    "separable": models.make_separable_cnn,
    "1-D": lambda: nn.Sequential(
        nn.Flatten(1, 2),
        nn.Conv1d(8, 16, 3, dilation=2, bias=False),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(64, 10),
    ),
    "3-D": lambda: nn.Sequential(
        nn.Unflatten(3, (2, 4)), nn.Conv3d(1, 8, 2), nn.SiLU(), nn.Flatten(), nn.Linear(168, 10)
    ),
    "pooled after the head": lambda: nn.Sequential(
        nn.Conv2d(1, 48, 7), nn.ReLU(), nn.Conv2d(48, 10, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("method", METHODS)
def test_image_classifiers(name, method):
    X, y = load_digit_tensors()
    X, model = X.view(-1, 1, 8, 8), ARCHITECTURES[name]()
    report = headstart.initialize(model, X[::2], y[::2], method=method, strict=True)
    assert model(X).isfinite().all()
    assert report.layers[-1].status == "fitted"
    if method == "auto":
        # These two downsample an 8×8 image to 1×1, which limits their accuracy.
        min_accuracy = 0.45 if name in ("resnet", "separable") else 0.8
        assert compute_accuracy(model(X[1::2]), y[1::2]) > min_accuracy


@pytest.mark.parametrize("upsample", ["transposed", "after the head"])
def test_per_pixel_labels(upsample):
    X = nn.functional.interpolate(torch.randn(40, 2, 3, 3), size=12, mode="bilinear")
    y = (X[:, 0] > 0).long() + (X[:, 1] > 0)
    labels = y.masked_fill(torch.rand(y.shape) < 0.2, -100)
    decoder = [nn.ConvTranspose2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 3, 3, padding=1)]
    if upsample == "after the head":
        decoder = [nn.Conv2d(16, 3, 1), nn.Upsample(scale_factor=2, mode="bilinear")]
    model = nn.Sequential(nn.Conv2d(2, 16, 2, 2), nn.ReLU(), *decoder)
    assert set(get_layer_statuses(headstart.initialize(model, X, labels)).values()) == {"fitted"}
    assert compute_accuracy(model(X).movedim(1, -1), y) > 0.75


def test_autoencoder():
    X = load_digit_tensors()[0].view(-1, 1, 8, 8)
    layers = {"down": nn.Conv2d(1, 16, 2, 2), "up": nn.ConvTranspose2d(16, 1, 2, 2)}
    model = LambdaModule(lambda m, x: m.up(m.down(x).relu()), **layers)
    headstart.initialize(model, X, X)
    assert nn.functional.mse_loss(model(X), X) < 0.1 * X.var()
