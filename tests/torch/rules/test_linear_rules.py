"""The defining property of each `auto` rule for hidden `nn.Linear` layers."""

import math

import pytest
import torch
from torch import nn

from tests.models import LambdaModule, make_mlp, make_residual_block
from tests.torch.rules.measurements import (
    assert_centered,
    assert_orthogonal,
    assert_partially_whitened,
    capture_activations,
    compute_column_correlations,
    compute_cosines,
    compute_pooled_std,
    compute_principal_axes,
    compute_r_squared,
    has_mirrored_units,
    initialize_model,
    make_correlated_data,
)


def make_stack(layer_sizes, *make_layers):
    """Return an MLP in which one module from each of `make_layers` follows every hidden layer."""
    model = nn.Sequential(nn.Linear(*layer_sizes[:2]))
    in_features = layer_sizes[1]
    for out_features in layer_sizes[2:]:
        model.extend([make_layer() for make_layer in make_layers])
        model.append(nn.Linear(in_features, out_features))
        in_features = out_features
    return model


def make_frozen_stem(in_features, out_features, weight_std):
    stem = nn.Linear(in_features, out_features, bias=False)
    nn.init.normal_(stem.weight, std=weight_std)
    return stem.requires_grad_(False)


def compute_thresholds(preactivations):
    """Return where each unit crosses zero, in stds above the unit's mean pre-activation."""
    return -preactivations.mean(0) / preactivations.std(0)


def compute_identity_error(weight):
    """Return the RMS row norm of `weight / mean diagonal - I`, over the leading square block."""
    square = weight[: weight.shape[1]]
    residual = square / square.diagonal().mean() - torch.eye(len(square))
    return residual.square().sum(1).mean().sqrt().item()


@pytest.mark.parametrize(
    ("activation", "gain"),
    [(nn.ReLU, 1), (nn.Tanh, 1), (nn.GELU, 1.5), (nn.SiLU, 2), (nn.Sigmoid, 2)],
)
def test_preactivation_std_is_set_per_unit(activation, gain):
    X, y = make_correlated_data(1000, 20)
    model = make_stack([20, 128, 128, 3], activation)
    initialize_model(model, 100 * X, y)
    for layer, expected_std in ((model[0], 0.5), (model[2], 0.4)):
        stds = capture_activations(model, layer, 100 * X)[1].std(0)
        assert stds.median() == pytest.approx(gain * expected_std, rel=0.01)
        assert stds.max() < 1.01 * gain * expected_std


def test_thresholds_are_spread_within_the_data():
    X, y = make_correlated_data(1000, 20)
    model = make_stack([20, 256, 3], nn.Tanh)
    initialize_model(model, X, y)
    thresholds = compute_thresholds(model[0](X))
    assert thresholds.abs().max() < 1.25
    assert 0.4 < thresholds.std() < 0.8
    assert thresholds.mean().abs() < 0.15


@pytest.mark.parametrize(("in_features", "expected_threshold"), [(4, 0.7), (256, 0.0)])
def test_rectifier_thresholds_rise_when_units_outnumber_inputs(in_features, expected_threshold):
    X, y = make_correlated_data(1000, in_features)
    model = make_mlp(in_features, 512, 3)
    initialize_model(model, X, y)
    assert compute_thresholds(model[0](X)).mean() == pytest.approx(expected_threshold, abs=0.12)


def test_later_rectifier_thresholds_lie_above_the_mean():
    X, y = make_correlated_data(1000, 20)
    model = make_mlp(20, 80, 512, 3)
    initialize_model(model, X, y)
    assert compute_thresholds(model[:3](X)).mean() == pytest.approx(0.2, abs=0.1)


def test_preactivations_are_centered_before_normalization():
    X, y = make_correlated_data(1000, 20)
    model = nn.Sequential(nn.Linear(20, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 3))
    initialize_model(model, X, y)
    assert_centered(model[0](X))


def test_some_directions_are_distinct_ridge_discriminants():
    X, _ = make_correlated_data(2000, 40)
    coefficients = torch.randn(1, 40)
    model = make_mlp(40, 256, 1)
    initialize_model(model, X, X @ coefficients.T)
    cosines = compute_cosines(model[0].weight, coefficients)[:, 0].abs()
    # In 40 dimensions, a random direction has a cosine of about 0.16.
    assert 20 <= (cosines > 0.8).sum() <= 50
    assert ((cosines > 0.7) & (cosines < 0.95)).sum() >= 3


def test_input_layer_has_single_column_units_for_every_column():
    X, y = make_correlated_data(1000, 20)
    model = make_mlp(20, 128, 3)
    initialize_model(model, X, y)
    is_nonzero = model[0].weight != 0
    single_column_units = is_nonzero[is_nonzero.sum(1) == 1]
    assert 0.4 * 128 < len(single_column_units) < 0.7 * 128
    assert single_column_units.any(0).all()


def test_random_directions_damp_the_dominant_principal_axis():
    common_factor = torch.randn(1000, 1)
    X = common_factor + torch.randn(1000, 128)
    model = make_mlp(128, 96, 1)
    initialize_model(model, X, X[:, :1] - X[:, 1:2])

    def compute_factor_fraction(preactivations):
        return compute_column_correlations(preactivations, common_factor).square().mean()

    assert compute_factor_fraction(X @ torch.randn(128, 96)) > 0.2
    assert compute_factor_fraction(model[0](X)) < 0.08


def test_heavy_tailed_directions_have_bounded_preactivations():
    X = torch.randn(1500, 10) ** 5
    model = make_mlp(10, 128, 2)
    initialize_model(model, X, (X[:, 0].abs() > 1).long())
    preactivations = model[0](X)
    # No sample lies more than 6 target stds from the mean.
    assert (preactivations - preactivations.mean(0)).abs().max() == pytest.approx(3, rel=0.01)


def test_nearly_constant_column_gets_no_weight():
    X, y = make_correlated_data(250, 16, 6)
    X[..., 4:] = 0
    X[0, 0, 4] = 1
    model = nn.Sequential(nn.Linear(6, 16), nn.Flatten(), nn.Linear(256, 3))
    initialize_model(model, X, y)
    # Plain standardization multiplies column 4 by 63, which gives RMS weights of about 14.
    assert not model[0].weight[:, 4:].any()


def test_narrow_layer_selects_units_that_explain_the_targets():
    X = torch.randn(2000, 10)
    y = X[:, :2].abs().sum(1, keepdim=True)
    model = make_mlp(10, 8, 1)
    initialize_model(model, X, y)
    random_scores = [compute_r_squared((X @ torch.randn(10, 8)).relu(), y) for _ in range(20)]
    assert max(random_scores) < 0.4
    assert compute_r_squared(model[:2](X), y) > 0.8


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("out_features", [48, 80])
def test_middle_layers_of_a_deep_network_are_near_identity(activation, out_features):
    X, y = make_correlated_data(1000, 20)
    model = make_stack([20, 48, 48, out_features, 3], activation)
    initialize_model(model, X, y)
    for layer in (model[2], model[4]):
        assert 0.1 < compute_identity_error(layer.weight) < 0.3
        preactivations = capture_activations(model, layer, X)[1]
        assert compute_pooled_std(preactivations) == pytest.approx(0.4, rel=0.1)


def test_near_identity_layer_shifts_signed_inputs_above_the_rectifier_threshold():
    X, y = make_correlated_data(1000, 20)
    model = nn.Sequential(nn.Linear(20, 80), nn.Tanh(), *make_mlp(80, 80, 80, 3))
    initialize_model(model, X, y)
    assert compute_thresholds(model[:3](X)).median() == pytest.approx(-1, abs=0.15)
    # Inputs that are already rectified keep their distance from zero.
    inputs, preactivations = capture_activations(model, model[4], X)
    expected = compute_thresholds(inputs).median().item()
    assert compute_thresholds(preactivations).median() == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize(
    ("layer_sizes", "make_layers"),
    [
        pytest.param([20, 80, 80, 3], [nn.ReLU], id="shallow"),
        pytest.param([20, 16, 16, 16, 3], [nn.ReLU], id="narrow"),
        pytest.param([20, 80, 80, 80, 3], [nn.ReLU, lambda: nn.Dropout(0.2)], id="dropout"),
    ],
)
def test_near_identity_is_not_used(layer_sizes, make_layers):
    model = make_stack(layer_sizes, *make_layers)
    initialize_model(model, *make_correlated_data(1000, 20))
    assert compute_identity_error(model[len(make_layers) + 1].weight) > 2


@pytest.mark.parametrize(
    ("make_layers", "expected_std"),
    [
        pytest.param([nn.GELU], 0.75, id="gelu"),
        pytest.param([lambda: nn.LayerNorm(48), nn.ReLU], 0.5, id="normalized relu"),
    ],
)
def test_deep_smooth_or_normalized_layers_are_mirrored_pca_and_ridge(make_layers, expected_std):
    X, _ = make_correlated_data(2000, 48)
    # The target lies along a low-variance axis, which the principal axes omit.
    y = X @ compute_principal_axes(X)[1][30:31].T
    model = make_stack([48, 48, 48, 48, 1], *make_layers)
    nn.init.eye_(model[0].weight)
    nn.init.zeros_(model[0].bias)
    initialize_model(model, X, y, keep="0")
    layer = model[len(make_layers) + 1]
    inputs, preactivations = capture_activations(model, layer, X)

    assert has_mirrored_units(layer)
    assert_centered(preactivations)
    assert compute_pooled_std(preactivations) == pytest.approx(expected_std, rel=0.01)
    leading_axes = compute_principal_axes(inputs)[1][:10]
    assert compute_cosines(leading_axes, layer.weight).amax(1).min() > 0.99
    best_r_squared = compute_column_correlations(preactivations, y).square().max()
    assert best_r_squared > 0.95 * compute_r_squared(inputs, y)


@pytest.mark.parametrize("stem_weight_std", [0.02, 1.0])
@pytest.mark.parametrize("block_count", [1, 7])
def test_residual_branch_is_scaled_to_the_skip_path(block_count, stem_weight_std):
    X, y = make_correlated_data(1000, 20)
    X = X - X.mean(0)
    blocks = [make_residual_block(*make_mlp(32, 64, 32)) for _ in range(block_count)]
    model = nn.Sequential(make_frozen_stem(20, 32, stem_weight_std), *blocks, nn.Linear(32, 3))
    # On a frozen layer, the branches would be kept as adapters.
    initialize_model(model, X, y, overwrite=blocks)
    depth = 2 * block_count + 2
    for block in blocks:
        skip, branch_output = capture_activations(model, block.branch, X)
        assert_centered(branch_output)
        assert branch_output.std() / skip.std() == pytest.approx(1 / math.sqrt(depth), rel=0.05)


@pytest.mark.parametrize(("stem_weight_std", "gain_range"), [(0.01, (0.99, 1.001)), (2, (0, 0.3))])
def test_repeated_layer_is_orthogonal_and_non_expanding(stem_weight_std, gain_range):
    X, y = make_correlated_data(1000, 20)
    model = LambdaModule(
        lambda m, x: m.head(m.shared(m.shared(m.stem(x)).relu()).relu()),
        stem=make_frozen_stem(20, 32, stem_weight_std),
        shared=nn.Linear(32, 32),
        head=nn.Linear(32, 3),
    )
    initialize_model(model, X, y)
    gain = torch.linalg.matrix_norm(model.shared.weight, 2).item()
    assert gain_range[0] < gain < gain_range[1]
    assert_orthogonal(model.shared.weight, gain)
    assert not model.shared.bias.any()


@pytest.mark.parametrize("out_features", [8, 32])
def test_token_projection_is_partially_whitened_and_keeps_leading_axes(out_features):
    X, y = make_correlated_data(250, 8, 16)
    model = nn.Sequential(nn.Linear(16, out_features), nn.Flatten(), nn.Linear(8 * out_features, 3))
    initialize_model(model, X, y)
    tokens, standardized = model[0](X), ((X - X.mean((0, 1))) / X.std((0, 1))).flatten(0, 1)
    assert_centered(tokens)
    assert compute_pooled_std(tokens) == pytest.approx(0.5, rel=0.01)
    assert_partially_whitened(standardized, tokens)
    leading_scores = standardized @ compute_principal_axes(standardized)[1][:8].T
    assert compute_r_squared(tokens.flatten(0, 1), leading_scores) > 0.999


def test_layers_are_fitted_with_dropout_enabled():
    X, y = make_correlated_data(2000, 20)
    model = make_stack([20, 128, 128, 3], nn.ReLU, lambda: nn.Dropout(0.5))
    initialize_model(model, X, y)
    assert compute_pooled_std(model.train()[:4](X)) == pytest.approx(0.4, rel=0.05)
    assert compute_pooled_std(model.eval()[:4](X)) < 0.33
