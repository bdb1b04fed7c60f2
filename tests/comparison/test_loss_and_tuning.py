"""Test the arguments `loss=` and `lr="auto"` of `compare`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import headstart
from headstart.comparison import Comparison
from headstart.comparison.training import Evaluation, RunConfig, Trainer
from headstart.comparison.tuning import tune_learning_rate
from tests.models import LambdaModule, make_mlp
from tests.support import make_blobs

X, y = make_blobs(200)
COUNTS = torch.poisson((3 + X[:, :1] / 5).exp(), torch.Generator().manual_seed(0))


def compare_on_blobs(make_model, targets=y, methods=("default", "auto"), **options):
    """Compare with all rows as both the training and the test data."""
    data = (X, targets)
    return headstart.compare(
        make_model, data, data, methods, **{"steps": 5, "repeats": 1} | options
    )


def get_step_zero(comparison, method):
    return comparison.to_frame().query("step == 0").set_index("method").loc[method]


def test_initializes_for_loss_and_reports_it(tmp_path):
    loss = nn.PoissonNLLLoss()
    comparison = compare_on_blobs(lambda: make_mlp(6, 16, 1), COUNTS.double().numpy(), loss=loss)
    frame = comparison.to_frame()
    assert frame["error"].equals(frame["loss"])
    constant_loss = loss(COUNTS.mean().log().expand_as(COUNTS), COUNTS)
    assert get_step_zero(comparison, "auto")["loss"] < constant_loss < 0
    assert "Test loss" in str(comparison)
    assert comparison.plot(tmp_path / "curves.png").axes[0].get_yscale() == "linear"


def test_task_selects_error_beside_loss():
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 9.0]))
    comparison = compare_on_blobs(lambda: make_mlp(6, 16, 3), loss=loss, task="classification")
    torch.manual_seed(0)
    logits = make_mlp(6, 16, 3)(X).detach()
    step_zero = get_step_zero(comparison, "default")
    assert step_zero["loss"] == pytest.approx(loss(logits, y).item())
    assert step_zero["error"] == pytest.approx((logits.argmax(1) != y).float().mean().item())


@pytest.mark.parametrize("container", [tuple, dict])
def test_supports_several_targets(container):
    keys = (0, 1) if container is tuple else ("label", "value")
    targets = (y, X[:, :1]) if container is tuple else {"label": y, "value": X[:, :1]}

    def make_model():
        return LambdaModule(
            lambda module, x: (module.classifier(x), module.regressor(x)),
            classifier=make_mlp(6, 8, 3),
            regressor=make_mlp(6, 8, 1),
        )

    def compute_loss(outputs, targets):
        label_loss = functional.cross_entropy(outputs[0], targets[keys[0]])
        return label_loss + functional.mse_loss(outputs[1], targets[keys[1]])

    rates = {"default": "auto", "auto": 0.01}
    comparison = compare_on_blobs(make_model, targets, loss=compute_loss, lr=rates)
    initial_loss = get_step_zero(comparison, "default")["loss"]
    assert get_step_zero(comparison, "auto")["loss"] < 0.5 * initial_loss
    assert comparison.learning_rates["auto"] == 0.01


def test_trains_with_loss_that_model_returns():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = make_mlp(6, 8, 3)

        def forward(self, x, targets):
            logits = self.net(x)
            return logits, functional.cross_entropy(logits, targets, label_smoothing=0.5)

    torch.manual_seed(0)
    expected_loss = Model()(X, y)[1].item()
    comparison = compare_on_blobs(Model)
    assert get_step_zero(comparison, "default")["error"] == pytest.approx(expected_loss)


def test_divergence_that_loss_rejects_is_reported_as_nan():
    def compute_loss(outputs, targets):
        distribution = torch.distributions.Normal(outputs[:, :1], outputs[:, 1:].exp())
        return -distribution.log_prob(targets).mean()

    comparison = compare_on_blobs(
        lambda: make_mlp(6, 8, 2),
        COUNTS,
        ["default"],
        loss=compute_loss,
        optimizers=["sgd"],
        lr=1e6,
    )
    errors = comparison.to_frame()["error"]
    assert math.isfinite(errors.iloc[0])
    assert math.isnan(errors.iloc[-1])


@pytest.mark.parametrize(
    ("errors", "expected_target"), [((2.0, 0.5), 0.51), ((-99.0, -100.0), -99.98)]
)
def test_target_for_loss_is_between_initial_and_lowest_loss(errors, expected_target):
    records = [("default", 0, step, step, error, error) for step, error in enumerate(errors)]
    assert Comparison(records, None).target == pytest.approx(expected_target)


def test_target_follows_random_method_without_adamw():
    records = [("auto + sgd", 0, 0, 0.0, 1.0, 0.1), ("default + sgd", 0, 0, 0.0, 1.0, 0.4)]
    assert Comparison(records, "classification").target == pytest.approx(1.02 * 0.4)


@settings(max_examples=50)
@given(best_exponent=st.floats(-9, 3))
def test_search_finds_minimum_next_to_divergence(best_exponent):
    class QuadraticTrainer:
        def train_model(self, config, seed, evaluation_steps):
            distance = math.log10(config.lr) - best_exponent
            loss = math.nan if distance > 0.3 else distance**2
            return [Evaluation(config.steps, 0.0, loss, abs(distance))]

    rate = tune_learning_rate(QuadraticTrainer(), RunConfig("default", "sgd", 0.1, 10), seed=0)
    assert abs(math.log10(rate) - best_exponent) < 0.15


def test_tuning_recovers_from_default_rate_that_diverges():
    data = (30 * X, X[:, :1])
    arguments = (lambda: nn.Linear(6, 1), data, data, ["default"], 30, 1)
    untuned = headstart.compare(*arguments, optimizers=["sgd"])
    tuned = headstart.compare(*arguments, optimizers=["sgd"], lr="auto")
    initial_error = tuned.to_frame()["error"].iloc[0]
    assert not untuned.to_frame()["error"].iloc[-1] < initial_error
    assert tuned.to_frame()["error"].iloc[-1] < 0.05 * initial_error
    assert f"{tuned.learning_rates['default + sgd']:g}" in str(tuned)


def test_tuning_does_not_depend_on_test_data():
    def tune_rates(test_labels):
        arguments = (lambda: make_mlp(6, 8, 3), (X, y), (X, test_labels), ["default"], 10, 1)
        return headstart.compare(*arguments, lr="auto").learning_rates

    assert tune_rates(y) == tune_rates((y + 1) % 3)


def test_validation_rows_are_neither_fitted_nor_trained_on(monkeypatch):
    rows_by_use = {"initialize": set(), "train": set(), "evaluate": set()}

    def predict(module, x):
        rows_by_use["train" if module.training else "evaluate"].update(x[:, 0].tolist())
        return module.layer(x)

    def record_initialization(model, inputs, targets, **options):
        rows_by_use["initialize"].update(inputs[:, 0].tolist())

    trainer = Trainer(lambda: LambdaModule(predict, layer=nn.Linear(6, 3)), (X, y), (X + 1, y))
    rows_by_use["evaluate"].clear()
    monkeypatch.setattr("headstart.comparison.training.initialize", record_initialization)
    config = RunConfig("auto", "sgd", lr=0.1, steps=1, batch_size=200)
    trainer.split_validation(0.2, seed=0).train_model(config, 0, [1])
    assert len(rows_by_use["evaluate"]) == 40
    assert rows_by_use["train"] == set(X[:, 0].tolist()) - rows_by_use["evaluate"]
    assert rows_by_use["initialize"] == rows_by_use["train"]


def test_tuning_requires_rows_for_validation():
    with pytest.raises(ValueError, match="too few"):
        headstart.compare(lambda: nn.Linear(6, 3), (X[:4], y[:4]), (X, y), ["default"], lr="auto")


def test_loss_class_instead_of_instance_raises():
    with pytest.raises(TypeError, match="module instance"):
        compare_on_blobs(lambda: nn.Linear(6, 3), loss=nn.CrossEntropyLoss)
