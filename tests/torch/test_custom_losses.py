"""`loss=`, `compute_loss=` and a model's own loss: the heads are fitted to the real loss."""

import math
from dataclasses import dataclass

import pytest
import torch
from sklearn.linear_model import LogisticRegression, PoissonRegressor, QuantileRegressor
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import headstart
from tests.models import LambdaModule, make_mlp
from tests.support import (
    assert_state_equal,
    clone_state,
    compute_accuracy,
    get_layer_statuses,
    make_blobs,
)

X, y = make_blobs(900)
values = X[:, :1] / 3 - X[:, 1:2] / 4


def make_loader(*tensors, batch_size=50):
    return DataLoader(TensorDataset(*tensors), batch_size)


def compute_focal_loss(logits, labels):
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def compute_pinball_loss(output, target):
    return torch.maximum(0.9 * (target - output), 0.1 * (output - target)).mean()


def assert_fitted(report, max_loss_ratio):
    assert set(get_layer_statuses(report).values()) == {"fitted"}
    assert report.loss_after < max_loss_ratio * report.loss_before


@pytest.mark.parametrize(
    ("loss", "targets", "task", "is_closed_form"),
    [
        (nn.CrossEntropyLoss(), y, "classification", True),
        (nn.CrossEntropyLoss(reduction="sum"), y, "classification", True),
        (nn.CrossEntropyLoss(ignore_index=7), y.where(X[:, 5] > -1, 7), "classification", True),
        (
            lambda z, t: functional.nll_loss((z.softmax(1) + 1e-7).log(), t),
            y,
            "classification",
            True,
        ),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 5, 1])), y, "classification", False),
        (nn.CrossEntropyLoss(label_smoothing=0.1), y, "classification", False),
        (nn.CrossEntropyLoss(), 0.1 + 0.7 * functional.one_hot(y), "classification", False),
        (compute_focal_loss, y, "classification", False),
        (nn.BCEWithLogitsLoss(), functional.one_hot(y).float(), "multilabel", True),
        (
            nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)),
            (X[:, :3] > 0).float(),
            "custom",
            False,
        ),
        (
            lambda z, t: (z - (t - 1e5) / 1e4).square().mean(),
            X[:, :3] * 1e4 + 1e5,
            "regression",
            True,
        ),
        (nn.HuberLoss(), X[:, :3].double().numpy(), "custom", False),
        (nn.HuberLoss(), X[:, :3] * 1e4 + 1e5, "custom", False),
        (nn.L1Loss(), X[:, :3], "custom", False),
    ],
)
def test_loss_is_identified_and_reduced(loss, targets, task, is_closed_form):
    report = headstart.initialize(make_mlp(6, 32, 3), X, targets, loss=loss)
    assert_fitted(report, 0.9)
    assert report.task == task
    assert ("by gradients" not in report.layers[-1].reason) == is_closed_form


def test_poisson_head_matches_scikit_learn():
    counts = torch.poisson((1 + values / 2).exp())
    model = nn.Linear(6, 1)
    headstart.initialize(model, X, counts, loss=nn.PoissonNLLLoss())
    expected = PoissonRegressor(alpha=0).fit(X.double(), counts[:, 0]).coef_
    assert model.weight[0].tolist() == pytest.approx(expected, abs=0.03)


def test_quantile_head_matches_scikit_learn():
    targets = 100 * (values + torch.randn(900, 1))
    model = nn.Linear(6, 1)
    headstart.initialize(model, X, targets, loss=compute_pinball_loss)
    reference = QuantileRegressor(quantile=0.9, alpha=0).fit(X, targets[:, 0])
    expected = compute_pinball_loss(torch.tensor(reference.predict(X))[:, None], targets)
    assert compute_pinball_loss(model(X), targets) < 1.05 * expected


def test_weighted_head_matches_scikit_learn():
    labels = (values[:, 0] + torch.randn(900) > 1).long()
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 8.0]))
    model = nn.Linear(6, 2)
    headstart.initialize(model, X, labels, loss=loss)
    reference = LogisticRegression(class_weight={0: 1, 1: 8}).fit(X.double(), labels)
    expected = loss(torch.tensor(reference.predict_log_proba(X.double())).float(), labels)
    assert loss(model(X), labels) < 1.03 * expected


@pytest.mark.parametrize("container", [tuple, dict])
def test_several_heads_with_structured_targets(container):
    model = LambdaModule(
        lambda m, x: (m.classes(features := m.hidden(x).relu()), m.values(features)),
        hidden=nn.Linear(6, 32),
        classes=nn.Linear(32, 3),
        values=nn.Linear(32, 1),
    )

    def compute_loss(outputs, targets):
        assert type(targets) is container
        labels, expected = targets[0], targets[1]
        return (
            functional.cross_entropy(outputs[0], labels) + (outputs[1] - expected).square().mean()
        )

    targets = (y, values) if container is tuple else {0: y, 1: values}
    assert_fitted(headstart.initialize(model, X, targets, loss=compute_loss), 0.6)
    assert compute_accuracy(model(X)[0], y) > 0.9
    assert functional.mse_loss(model(X)[1], values) < 0.5 * values.var()
    with pytest.raises(ValueError, match="Pass loss="):
        headstart.initialize(model, X, targets)


@pytest.mark.parametrize("loss", [None, nn.BCEWithLogitsLoss()])
def test_two_towers(loss):
    model = LambdaModule(
        lambda m, left, right: (m.left(left) * m.right(right)).sum(1),
        left=make_mlp(6, 32, 8),
        right=make_mlp(6, 32, 8),
    )
    order = torch.randperm(900)
    is_match = (y == y[order]).float()
    assert_fitted(headstart.initialize(model, (X, X[order]), is_match, loss=loss), 0.8)


def test_contrastive_loss_without_labels():
    def compute_loss(model, batch):
        views = (
            functional.normalize(model(batch[0] + torch.randn_like(batch[0]) / 3)) for _ in "ab"
        )
        similarities = next(views) @ next(views).T
        return functional.cross_entropy(similarities / 0.2, torch.arange(len(similarities)))

    report = headstart.initialize(make_mlp(6, 32, 8), make_loader(X), compute_loss=compute_loss)
    assert_fitted(report, 0.9)
    assert report.loss_before < math.log(50)


@pytest.mark.parametrize("data", [torch.rand(400, 1), range(8)], ids=["array", "generated"])
def test_physics_informed_loss(data):
    def compute_loss(model, batch):
        x = (batch if isinstance(batch, torch.Tensor) else torch.rand(64, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope - 2 * x).square().mean() + model(torch.zeros(1, 1)).square().mean()

    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    assert_fitted(headstart.initialize(model, data, compute_loss=compute_loss), 0.5)
    assert all(
        parameter.grad is None and parameter.requires_grad for parameter in model.parameters()
    )


def test_step_that_transforms_its_batch_in_training_mode():
    def compute_loss(model, batch):
        model.train()
        inputs = batch.pop("inputs")
        inputs *= -100
        order = torch.randperm(len(inputs))
        return functional.cross_entropy(model(inputs[order]), batch["classes"][order])

    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1))
    model.append(nn.Linear(32, 3)).eval()
    batches = [{"inputs": a.clone(), "classes": b} for a, b in make_loader(X, y)]
    report = headstart.initialize(model, batches, compute_loss=compute_loss)
    assert report.task == "classification" and "gradients" not in report.layers[-1].reason
    assert torch.equal(torch.cat([batch["inputs"] for batch in batches]), X)
    assert not any(module.training for module in model.modules())
    assert model[1].num_batches_tracked == 0
    assert compute_accuracy(model(-100 * X), y) > 0.95


def test_loss_that_the_trace_cannot_follow_changes_nothing():
    with pytest.warns(UserWarning, match="changed no layer"):
        headstart.initialize(
            make_mlp(6, 8, 3), X, y, loss=lambda z, _: torch.tensor(z.sum().item())
        )


def test_step_with_single_rows():
    def compute_loss(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1])

    model = make_mlp(6, 16, 3)
    loader = make_loader(X[:150], y[:150], batch_size=1)
    headstart.initialize(model, loader, compute_loss=compute_loss, seed=0)
    assert compute_accuracy(model(X), y) > 0.9


def test_batches_of_any_type_are_passed_through():
    @dataclass
    class Record:
        inputs: torch.Tensor
        labels: torch.Tensor

    model = make_mlp(6, 16, 3)
    headstart.initialize(
        model,
        [Record(*batch) for batch in make_loader(X, y)],
        compute_loss=lambda model, batch: functional.cross_entropy(
            model(batch.inputs), batch.labels
        ),
    )
    assert compute_accuracy(model(X), y) > 0.95


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("is_graph_level", [False, True])
def test_graph_batches(is_graph_level):
    geometric = pytest.importorskip("torch_geometric")
    edges = torch.tensor([[0, 1, 2], [1, 2, 0]])
    graphs = [
        geometric.data.Data(
            X[index : index + 9 : 3], edges, y=y[index].repeat(1 if is_graph_level else 3)
        )
        for index in range(800)
    ]

    def forward(m, batch):
        features = m.first(batch.x, batch.edge_index).relu()
        if is_graph_level:
            return m.last(geometric.nn.global_mean_pool(features, batch.batch))
        return m.last(features, batch.edge_index)

    last = nn.Linear(16, 3) if is_graph_level else geometric.nn.SAGEConv(16, 3)
    model = LambdaModule(forward, first=geometric.nn.GCNConv(-1, 16), last=last)
    report = headstart.initialize(
        model,
        geometric.loader.DataLoader(graphs, 100),
        compute_loss=lambda model, batch: functional.cross_entropy(model(batch), batch.y),
    )
    assert get_layer_statuses(report)["first.lin"] == "fitted"
    batch = geometric.data.Batch.from_data_list(graphs)
    assert compute_accuracy(model(batch), batch.y) > 0.95


class NextTokenModel(nn.Module):
    """Returns `(logits, loss)`, and without targets only the logits of the last position."""

    def __init__(self, ignore_index):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 16), nn.Linear(16, 12)
        self.ignore_index = ignore_index

    def forward(self, idx, targets=None):
        if targets is None:
            return self.head(self.embedding(idx[:, [-1]])), None
        logits = self.head(self.embedding(idx))
        return logits, functional.cross_entropy(logits.mT, targets, ignore_index=self.ignore_index)


@pytest.mark.parametrize("ignore_index", [-100, -1])
@pytest.mark.parametrize("form", ["arrays", "loader", "compute_loss"])
def test_model_that_takes_targets_and_returns_its_loss(form, ignore_index):
    tokens = torch.randint(12, (200, 5))
    targets = (tokens + 1) % 12
    targets[:, 0] = ignore_index
    model = NextTokenModel(ignore_index)
    data = (tokens, targets) if form == "arrays" else (make_loader(tokens, targets, batch_size=10),)
    compute_loss = (lambda model, batch: model(*batch)[1]) if form == "compute_loss" else None
    report = headstart.initialize(model, *data, compute_loss=compute_loss)
    logits, loss = model(tokens, targets)
    assert compute_accuracy(logits[:, 1:], targets[:, 1:]) > 0.95
    assert report.loss_after == pytest.approx(loss.item(), rel=0.2)


def test_own_loss_that_is_not_the_default_loss():
    class Model(nn.Sequential):
        def forward(self, x, labels=None):
            output = super().forward(x)
            return {"logits": output, "loss": functional.poisson_nll_loss(output, labels)}

    model = Model(*make_mlp(6, 32, 1))
    rates = (3 + values / 4).exp()
    headstart.initialize(model, {"x": X, "labels": torch.poisson(rates)})
    assert (model(X, rates)["logits"] - rates.log()).square().mean() < 0.1


@pytest.mark.parametrize("data", [X, X.numpy(), make_loader(X), list(X.split(100))])
def test_method_without_labels(data):
    model = make_mlp(6, 16, 3)
    report = headstart.initialize(model, data, method="lsuv")
    assert math.isnan(report.loss_after)
    assert model(X).std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"loss": nn.CrossEntropyLoss}, TypeError, "instance"),
        ({"loss": "huber"}, TypeError, "function"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, ValueError, "scalar tensor"),
        ({"loss": lambda output, _: output.sum().item()}, ValueError, "returned a float"),
        ({"loss": lambda output, _: output.log().mean()}, ValueError, "NaN"),
        ({"loss": nn.CrossEntropyLoss(), "compute_loss": print}, ValueError, "Omit loss="),
        ({"loss": nn.CrossEntropyLoss(), "head": "0"}, ValueError, "Omit head="),
    ],
)
def test_invalid_loss_raises_and_leaves_model_unchanged(options, error_type, message):
    model = make_mlp(6, 16, 3)
    initial_state = clone_state(model)
    with pytest.raises(error_type, match=message):
        headstart.initialize(model, X, y, **options)
    assert_state_equal(model, initial_state)
