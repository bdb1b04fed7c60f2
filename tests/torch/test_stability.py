"""Training after `initialize` must not end worse than training without it."""

import copy

import numpy as np
import pytest
import torch
from scipy.optimize import minimize, rosen, rosen_der
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import headstart
from headstart.core.lbfgs import iter_lbfgs_points
from headstart.core.shrinkage import RidgePath
from headstart.methods import Auto
from headstart.torch.analysis.curvature import estimate_curvature
from tests.models import LambdaModule, make_mlp
from tests.support import (
    assert_state_equal,
    clone_state,
    compute_accuracy,
    get_layer_statuses,
    load_digit_tensors,
    make_blobs,
)

features = torch.randn(2000, 6, generator=torch.Generator().manual_seed(0))
values = features[:, :1].sin() + features[:, 1:2] * features[:, 2:3] / 2 + features[:, 3:4] / 2


def compare_test_losses(model, train, test, loss, make_optimizer, step_count=150, metric=None):
    """Return the test loss after training, without and with `initialize` at its defaults."""
    initialized = copy.deepcopy(model)
    headstart.initialize(initialized, *train, seed=0)
    batches = torch.randint(len(train[0]), (step_count, 64))
    for candidate in (model, initialized):
        optimizer = make_optimizer(candidate.parameters())
        peak_lr = optimizer.param_groups[0]["lr"]
        for step, rows in enumerate(batches):
            optimizer.param_groups[0]["lr"] = peak_lr * min(
                10 * (step + 1) / step_count, 1 - step / step_count
            )
            optimizer.zero_grad()
            loss(candidate(train[0][rows]), train[1][rows]).backward()
            optimizer.step()
    return [
        (metric or loss)(candidate(test[0]), test[1]).item() for candidate in (model, initialized)
    ]


def compute_top_eigenvalue(model, X, y, loss):
    """Return the largest eigenvalue of the exact Hessian."""
    parameters = dict(model.named_parameters())

    def compute_loss(vector):
        parts = vector.split([parameter.numel() for parameter in parameters.values()])
        state = {
            name: x.view_as(parameters[name]) for name, x in zip(parameters, parts, strict=True)
        }
        return loss(torch.func.functional_call(model, state, X), y)

    vector = nn.utils.parameters_to_vector(parameters.values()).detach()
    return torch.linalg.eigvalsh(torch.func.hessian(compute_loss)(vector))[-1].item()


@pytest.mark.parametrize("lr", [0.1, 0.3])
def test_sgd_classifier_at_the_usual_learning_rate(lr):
    X, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(X))
    X, y = ((X - X.mean()) / X.std()).float()[order], y[order]
    baseline, actual = compare_test_losses(
        make_mlp(64, 128, 128, 10),
        (X[:1400], y[:1400]),
        (X[1400:], y[1400:]),
        functional.cross_entropy,
        lambda parameters: torch.optim.SGD(parameters, lr, momentum=0.9),
        step_count=300,
        metric=lambda logits, labels: (logits.argmax(1) != labels).float().mean(),
    )
    # The difference of two error rates on 397 rows has a standard error of about 0.01.
    assert actual <= baseline + 0.02


@pytest.mark.parametrize(("input_scale", "lr"), [(1, 0.1), (30, 3e-4)])
def test_sgd_regression_at_the_usual_learning_rate(input_scale, lr):
    X = input_scale * features
    baseline, actual = compare_test_losses(
        make_mlp(6, 96, 96, 1),
        (X[:1500], values[:1500]),
        (X[1500:], values[1500:]),
        functional.mse_loss,
        lambda parameters: torch.optim.SGD(parameters, lr, momentum=0.9),
    )
    assert actual < 1.1 * baseline


def test_curvature_is_bounded_unless_the_method_is_told_otherwise():
    X, y = features[:400], values[:400]
    models = [make_mlp(6, 16, 16, 1) for _ in range(3)]
    headstart.initialize(models[1], X, y)
    headstart.initialize(models[2], X, y, method=Auto(stable=False))
    own, bounded, unbounded = (compute_top_eigenvalue(m, X, y, functional.mse_loss) for m in models)
    assert bounded < 5 * own < unbounded


def test_curvature_estimate_converges_to_the_exact_eigenvalue():
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
    estimate = estimate_curvature(model, lambda: functional.mse_loss(model(features), values), 100)
    expected = compute_top_eigenvalue(model, features, values, functional.mse_loss)
    assert estimate.eigenvalue == pytest.approx(expected, rel=0.01)


def test_activation_that_forward_stores_retains_no_graph():
    def forward(m, x):
        m.latest = m.hidden(x).relu()
        return m.head(m.latest)

    model = LambdaModule(forward, hidden=nn.Linear(6, 8), head=nn.Linear(8, 3))
    headstart.initialize(model, *make_blobs(), loss=nn.CrossEntropyLoss(label_smoothing=0.1))
    assert copy.deepcopy(model).latest.grad_fn is None


def test_shrunk_weight_is_a_ridge_solution():
    x = features.double() * torch.logspace(-2, 0, 6)
    weight = torch.ones(1, 6).double()
    actual, _ = RidgePath(x, weight, np.random.default_rng(0)).shrink_weight(0.5)
    assert actual.norm().item() == pytest.approx(0.5 * 6**0.5, rel=0.03)
    # At the optimum under a norm constraint, the gradient is parallel to the weight.
    gradient = (weight - actual) @ x.T @ x
    assert functional.cosine_similarity(gradient, actual).item() == pytest.approx(1)


def test_lbfgs_matches_scipy():
    def evaluate(point):
        return rosen(point) + point @ point, rosen_der(point) + 2 * point

    *_, point = iter_lbfgs_points(evaluate, np.zeros(3))
    assert evaluate(point)[0] == pytest.approx(
        minimize(evaluate, np.zeros(3), jac=True).fun, rel=0.01
    )


@pytest.mark.parametrize("sizes", [(25, 64, 64, 1), (25, 1)])
def test_columns_that_are_nearly_zero_in_the_sample(sizes):
    position = torch.randn(3300, 1)
    X = torch.exp(-((position - torch.linspace(-6, 6, 25)) ** 2) / 0.18)
    y = torch.sin(2 * position)
    model = make_mlp(*sizes)
    headstart.initialize(model, X[:300], y[:300], method=Auto(stable=False))
    assert functional.mse_loss(model(X[300:]), y[300:]) < 0.5 * y.var()


def test_column_that_is_rounding_noise_in_the_sample():
    X = features * torch.tensor([1, 1, 1, 1, 1, 1e-8])
    model = make_mlp(6, 64, 1)
    headstart.initialize(model, X, values)
    assert functional.mse_loss(model(features), values) < values.var()


def test_target_outliers_do_not_shift_the_fit():
    corrupted = values.clone()
    corrupted[::100] += 500
    model = make_mlp(6, 64, 1)
    headstart.initialize(model, features, corrupted, task="regression", overwrite=True)
    assert functional.mse_loss(model(features), values) < 0.7 * values.var()


def test_counts_without_a_loss_harm_neither_reading():
    counts = torch.poisson((2 + features[:, :1] / 2).exp())
    model = make_mlp(6, 64, 64, 1)
    losses = (functional.poisson_nll_loss, functional.mse_loss)
    before = [loss(model(features), counts) for loss in losses]
    with pytest.warns(UserWarning, match="loss="):
        headstart.initialize(model, features, counts)
    assert all(loss(model(features), counts) < x for loss, x in zip(losses, before, strict=True))
    headstart.initialize(model, features, counts, task="regression", overwrite=True)
    assert functional.mse_loss(model(features), counts) < 0.6 * counts.var()


@pytest.mark.parametrize(
    "activation",
    [
        lambda z: torch.sin(30 * z),
        lambda z: (-(z**2)).exp(),
        lambda z: z + z.sin().square(),
        lambda z: z * z,
        lambda z: torch.tanh(10 * z),
        lambda z: z.relu() ** 2,
        lambda z: z + ((z > 0).float() - z).detach(),
    ],
)
def test_layers_that_feed_an_unknown_activation_are_kept(activation):
    model = make_mlp(6, 16, 16, 16, 3)
    model[3] = LambdaModule(lambda _, z: activation(z))
    initial_state = clone_state(model[:3])
    report = headstart.initialize(model, *make_blobs())
    assert_state_equal(model[:3], initial_state)
    assert "unknown activation" in report.layers[1].reason


def test_output_layer_on_an_unknown_activation_is_kept():
    model = make_mlp(6, 16, 1)
    model[1] = LambdaModule(lambda _, z: torch.sin(30 * z))
    with pytest.warns(UserWarning, match="unknown activation"):
        headstart.initialize(model, features, values)


def test_head_fits_large_counts_under_a_poisson_loss():
    log_rates = 4 + features[:, :1] / 2
    model = make_mlp(6, 96, 1)
    headstart.initialize(model, features, torch.poisson(log_rates.exp()), loss=nn.PoissonNLLLoss())
    assert functional.mse_loss(model(features), log_rates) < 0.7 * log_rates.var()


def test_regression_entry_point_is_exact_on_a_linear_target():
    layer = headstart.init_weights_regression(nn.Linear(6, 1), features, 3 * features[:, 0] + 1)
    assert layer.weight[0, 0].item() == pytest.approx(3, abs=1e-4)


def test_hand_written_normalization_is_not_an_unknown_activation():
    model = make_mlp(6, 16, 3)
    model[1] = LambdaModule(lambda _, z: (z * z.pow(2).mean(1, keepdim=True).rsqrt()).relu())
    assert set(get_layer_statuses(headstart.initialize(model, *make_blobs())).values()) == {
        "fitted"
    }


@pytest.mark.parametrize("is_zero_initialized", [False, True])
@pytest.mark.parametrize("is_parallel", [False, True])
def test_adapters_are_kept(is_parallel, is_zero_initialized):
    def forward(m, x):
        hidden = m.base(x)
        return m.head((hidden + m.up(m.down(x if is_parallel else hidden))).relu())

    base = nn.Linear(6, 6).requires_grad_(False)
    model = LambdaModule(
        forward, base=base, down=nn.Linear(6, 2), up=nn.Linear(2, 6), head=nn.Linear(6, 3)
    )
    if is_zero_initialized:
        nn.init.zeros_(model.up.weight)
    report = headstart.initialize(model, *make_blobs())
    assert get_layer_statuses(report) == {
        "base": "kept",
        "down": "kept",
        "up": "kept",
        "head": "fitted",
    }


@pytest.mark.slow
@pytest.mark.parametrize("initialization", [True, "pissa"])
def test_peft_adapters_leave_the_backbone_unchanged(initialization):
    peft = pytest.importorskip("peft")
    X, y = load_digit_tensors()
    model = make_mlp(64, 64, 64, 10)
    config = peft.LoraConfig(
        r=8, target_modules=["0", "2"], modules_to_save=["4"], init_lora_weights=initialization
    )
    wrapped = peft.get_peft_model(model, config)
    expected = model[:4](X).detach()
    headstart.initialize(wrapped, X, y)
    torch.testing.assert_close(model[:4](X), expected)
    assert compute_accuracy(wrapped(X), y) > 0.8


@pytest.mark.parametrize("has_zero_biases", [False, True])
def test_briefly_trained_model_is_kept_with_a_warning(has_zero_biases):
    X, y = load_digit_tensors()
    X = functional.interpolate(X.view(-1, 1, 8, 8), 28, mode="bilinear").flatten(1)
    model = make_mlp(784, 64, 10)
    for layer in model[::2] if has_zero_biases else ():
        nn.init.xavier_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    optimizer = torch.optim.SGD(model.parameters(), 0.003)
    for rows in torch.randint(900, (200, 64)):
        optimizer.zero_grad()
        functional.cross_entropy(model(X[rows]), y[rows]).backward()
        optimizer.step()
    with pytest.warns(UserWarning, match="changed no layer .*trained"):
        report = headstart.initialize(model, X[:50], y[:50])
    assert set(get_layer_statuses(report).values()) == {"kept"}


@pytest.mark.parametrize("as_loader", [False, True])
def test_loss_is_verified_on_rows_that_were_not_fitted(as_loader):
    # Each row has its own embedding, so fitted rows are memorized and the others are not.
    tokens, labels = torch.arange(400)[:, None].repeat(1, 8), torch.randint(2, (400,))
    model = nn.Sequential(nn.EmbeddingBag(400, 8), nn.Linear(8, 2))
    dataset = torch.utils.data.TensorDataset(tokens, labels)
    report = headstart.initialize(model, *([dataset] if as_loader else dataset.tensors))
    assert report.loss_after > 0.55


def test_forward_under_autocast():
    class MixedPrecision(nn.Sequential):
        @torch.autocast("cpu")
        def forward(self, x):
            return super().forward(x)

    X, y = load_digit_tensors()
    model = MixedPrecision(*make_mlp(64, 64, 32, 10))
    headstart.initialize(model, X, y)
    assert compute_accuracy(model(X), y) > 0.9


def test_non_affine_batch_norm_after_a_frozen_backbone():
    X, y = load_digit_tensors()
    backbone = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).requires_grad_(False)
    model = nn.Sequential(backbone, nn.BatchNorm1d(64, affine=False), nn.Linear(64, 10))
    report = headstart.initialize(model, X, y)
    assert functional.cross_entropy(model.train()(X), y) < 3 * report.loss_after


@pytest.mark.parametrize("options", [{"keep": "2"}, {"method": "lsuv"}])
def test_advice_for_a_head_past_the_size_limit_works(options, monkeypatch):
    monkeypatch.setattr("headstart.torch.fitting.plan._MAX_HEAD_WEIGHTS", 10)
    with pytest.raises(ValueError, match='keep="2", or method="lsuv"'):
        headstart.initialize(make_mlp(6, 8, 3), *make_blobs())
    report = headstart.initialize(make_mlp(6, 8, 3), *make_blobs(), **options)
    assert len(report.layers) == 2
