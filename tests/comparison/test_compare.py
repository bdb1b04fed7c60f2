"""Test `compare`: its arguments, its training runs and its result."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

import headstart
from headstart.comparison import Comparison
from headstart.comparison.result import compute_time_to_target
from headstart.comparison.training import RunConfig, Trainer
from headstart.methods import IDEAL
from tests.models import make_mlp
from tests.support import make_blobs

X, y = make_blobs(400)
TRAIN_DATA = (X[:300], y[:300])
TEST_DATA = (X[300:], y[300:])


def make_model():
    return make_mlp(6, 16, 3)


@pytest.fixture(scope="module")
def comparison():
    return headstart.compare(
        make_model, TRAIN_DATA, TEST_DATA, ["default", "auto"], steps=60, repeats=3
    )


def test_frame_has_one_row_per_evaluation(comparison):
    frame = comparison.to_frame()
    assert list(frame) == ["method", "repeat", "step", "seconds", "loss", "error"]
    runs = frame.groupby(["method", "repeat"])
    assert len(runs) == 6
    assert (runs["step"].first() == 0).all()
    assert (runs["step"].last() == 60).all()
    assert runs["seconds"].is_monotonic_increasing.all()


def test_step_zero_includes_effect_and_time_of_initialization(comparison):
    step_zero = comparison.to_frame().query("step == 0")
    means = step_zero.groupby("method")[["error", "seconds"]].mean()
    assert means.loc["auto", "error"] < 0.05 < means.loc["default", "error"]
    assert means.loc["auto", "seconds"] > means.loc["default", "seconds"]


def test_summary_shows_t_confidence_interval(comparison):
    errors = comparison.to_frame().query("step == 0 and method == 'default'")["error"]
    lower, upper = stats.t.interval(0.95, 2, errors.mean(), stats.sem(errors))
    assert f"{errors.mean():.4f} ± {(upper - lower) / 2:.4f}" in str(comparison)


def test_diverged_run_is_not_dropped_from_mean_error():
    errors_by_repeat = [(0.5, 0.1), (0.5, math.nan)]
    records = [
        ("default", repeat, step, float(step), error, error)
        for repeat, errors in enumerate(errors_by_repeat)
        for step, error in enumerate(errors)
    ]
    comparison = Comparison(records, "regression")
    assert "nan ±" in str(comparison)
    assert comparison.target == pytest.approx(1.02 * 0.5)


@pytest.mark.parametrize(
    ("errors_by_method", "baseline_error"),
    [({"auto": 0.1, "default": 0.4, "he": 0.3}, 0.3), ({"ideal": 0.2, "auto": 0.1}, 0.2)],
)
def test_target_follows_best_random_method_or_first_method(errors_by_method, baseline_error):
    records = [(method, 0, 0, 0.0, 1.0, error) for method, error in errors_by_method.items()]
    assert Comparison(records, "classification").target == pytest.approx(1.02 * baseline_error)


def test_plot_has_step_and_time_axes(comparison, tmp_path):
    figure = comparison.plot(tmp_path / "curves.png")
    assert [axes.get_xlabel().split(",")[0] for axes in figure.axes] == ["steps", "seconds"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def make_reference_adamw(model):
    return [torch.optim.AdamW(model.parameters(), 0.01)]


def make_reference_sgd(model):
    return [torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)]


def make_reference_muon(model):
    """Return the optimizers with the settings of docs/optimizer.md."""
    hidden_weight = model[2].weight
    other_parameters = [p for p in model.parameters() if p is not hidden_weight]
    muon_options = {"momentum": 0.85, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}
    return [
        torch.optim.AdamW(other_parameters, 0.01, (0.85, 0.999), weight_decay=0.2),
        torch.optim.Muon([hidden_weight], 0.025, weight_decay=0.08, **muon_options),
    ]


def compute_binary_cross_entropy(logits, targets):
    return functional.binary_cross_entropy_with_logits(logits, targets.float().view_as(logits))


# For each task: the targets of all rows, the model's out_features and PyTorch's loss function.
REFERENCE_TASKS = {
    "multiclass": (y, 3, functional.cross_entropy),
    "binary": (y % 2, 1, compute_binary_cross_entropy),
    "multilabel": ((X[:, :2] > 0).float(), 2, compute_binary_cross_entropy),
    "regression": (X[:, :2].square(), 2, functional.mse_loss),
    "custom": (X[:, :2].square().round(), 2, functional.poisson_nll_loss),
}


@pytest.mark.parametrize("task_name", REFERENCE_TASKS)
@pytest.mark.parametrize(
    ("optimizer_name", "make_optimizers"),
    [("adamw", make_reference_adamw), ("muon", make_reference_muon), ("sgd", make_reference_sgd)],
)
def test_training_matches_reference_loop(optimizer_name, make_optimizers, task_name, monkeypatch):
    # Muon's rounding to bfloat16 would amplify differences in summation order.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    targets, out_features, compute_loss = REFERENCE_TASKS[task_name]
    make_deep_model = partial(make_mlp, 6, 16, 16, out_features)
    splits = (X[:300], targets[:300]), (X[300:], targets[300:])
    trainer = Trainer(
        make_deep_model, *splits, loss=compute_loss if task_name == "custom" else None
    )
    config = RunConfig("default", optimizer_name, lr=0.01, steps=20, batch_size=300)
    (evaluation,) = trainer.train_model(config, seed=7, evaluation_steps=[20])

    torch.manual_seed(7)
    model = make_deep_model()
    optimizers = make_optimizers(model)
    for lr_multiplier in [0.5, 1, *np.linspace(1, 0, 19)[:-1]]:
        model.zero_grad()
        compute_loss(model(X[:300]), targets[:300]).backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * lr_multiplier
            optimizer.step()
    expected_loss = compute_loss(model(X[300:]), targets[300:]).item()
    assert evaluation.loss == pytest.approx(expected_loss, rel=1e-4)


def test_missing_muon_error_names_required_pytorch_version(monkeypatch):
    monkeypatch.delattr(torch.optim, "Muon")
    with pytest.raises(ValueError, match=r"PyTorch 2\.9"):
        headstart.compare(make_model, TRAIN_DATA, TEST_DATA, optimizers=["muon"])


def test_labels_each_combination_and_preserves_rng_state():
    rng_state = torch.get_rng_state()
    comparison = headstart.compare(
        lambda: make_mlp(6, 8, 8, 1),
        (X, X[:, 0]),
        (X, X[:, 0]),
        ["he", IDEAL("median")],
        steps=3,
        repeats=1,
        optimizers=["adamw", "muon"],
    )
    assert comparison.to_frame()["method"].nunique() == 4
    assert "he + muon" in str(comparison)
    assert "mean squared error" in str(comparison)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("target_error", "expected_seconds"), [(0.9, 1.0), (0.6, 2.0), (0.3, 4.0), (0.1, math.inf)]
)
def test_time_to_target_interpolates_linearly(target_error, expected_seconds):
    seconds = compute_time_to_target([1.0, 3.0, 5.0], [0.8, 0.4, 0.2], target_error)
    assert seconds == pytest.approx(expected_seconds)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "auto"}, "must be non-empty lists"),
        ({"methods": ["best"]}, "Unknown method"),
        ({"optimizers": ["lion"]}, "Unknown optimizer 'lion'"),
        ({"lr": "best"}, 'or "auto"'),
        ({"lr": math.inf}, "positive learning rate"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "scalar"),
        ({"lr": {"auto": 0.1}}, "positive learning rate for 'default'"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"repeats": 0}, "repeats must be at least 1"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        headstart.compare(make_model, TRAIN_DATA, TEST_DATA, **options)


def test_make_model_must_return_new_instance():
    model = make_model()
    with pytest.raises(ValueError, match="new model"):
        headstart.compare(lambda: model, TRAIN_DATA, TEST_DATA)
