"""Models with unusual call orders, activations, parametrizations and wrappers."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune

import headstart
from headstart.methods import Auto
from headstart.torch.analysis.model import analyze_model
from headstart.torch.data.batch import Batch
from headstart.torch.execution import ModelRunner
from tests.models import LambdaModule, make_mlp
from tests.support import (
    assert_state_equal,
    clone_state,
    compute_accuracy,
    get_layer_statuses,
    load_digit_tensors,
    make_blobs,
)

X, y = make_blobs()


def analyze_topology(model):
    analysis = analyze_model(ModelRunner(model, model), Batch.from_data(X, y))
    return {layer.name: topology for layer, topology in analysis.topologies.items()}


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.relu, "relu"),
        (torch.Tensor.relu_, "relu"),
        (functional.leaky_relu, "relu"),
        (functional.gelu, "gelu"),
        (functional.silu, "silu"),
        (lambda z: z * z.sigmoid(), "silu"),
        (torch.tanh, "tanh"),
        (torch.sigmoid, "sigmoid"),
        (lambda z: functional.dropout(z, 0.1, False).view(-1, 16).tanh(), "tanh"),
        (lambda z: z, "identity"),
    ],
)
def test_functional_activation_is_recognized(function, name):
    model = LambdaModule(
        lambda m, x: m.head(function(m.hidden(x))), hidden=nn.Linear(6, 16), head=nn.Linear(16, 3)
    )
    assert analyze_topology(model)["hidden"].activation == name
    headstart.initialize(model, X, y)
    assert compute_accuracy(model(X), y) > 0.95


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid])
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d, nn.LayerNorm])
def test_accuracy_is_preserved_through_ten_layers(activation, norm):
    inputs, labels = load_digit_tensors()
    layers = [layer for _ in range(10) for layer in (nn.Linear(64, 64), norm(64), activation())]
    model = nn.Sequential(*layers, nn.Linear(64, 10))
    headstart.initialize(model, inputs[::2], labels[::2])
    assert compute_accuracy(model.eval()(inputs[1::2]), labels[1::2]) > 0.82


def test_layers_are_fitted_in_call_order_and_unused_are_skipped():
    layers = {"last": nn.Linear(8, 3), "unused": nn.Linear(2, 2), "first": nn.Linear(6, 8)}
    model = LambdaModule(lambda m, x: m.last(m.first(input=x).relu()), **layers)
    initial_state = clone_state(model.unused)
    report = headstart.initialize(model, X, y)
    assert list(get_layer_statuses(report).items()) == [
        ("first", "fitted"),
        ("last", "fitted"),
        ("unused", "skipped"),
    ]
    assert_state_equal(model.unused, initial_state)
    assert compute_accuracy(model(X), y) > 0.95


def test_parallel_and_residual_branches():
    def forward(m, x):
        features = torch.cat([m.left(x).relu(), m.right(x).tanh()], 1)
        return m.head(features + m.block(features))

    layers = {"left": nn.Linear(6, 8), "right": nn.Linear(6, 8), "block": make_mlp(16, 32, 16)}
    model = LambdaModule(forward, **layers, head=nn.Linear(16, 3))
    topologies = analyze_topology(model)
    assert [name for name in topologies if topologies[name].is_residual_output] == ["block.2"]
    assert [name for name in topologies if topologies[name].in_residual_branch] == ["block.0"]
    assert set(get_layer_statuses(headstart.initialize(model, X, y)).values()) == {"fitted"}
    assert compute_accuracy(model(X), y) > 0.95


def test_repeated_module_and_tied_weight():
    def forward(m, x):
        features = m.first(x).relu()
        for layer in (m.repeated, m.repeated, m.tied):
            features = layer(features).relu()
        return m.head(features)

    layers = {"first": nn.Linear(6, 16), "repeated": nn.Linear(16, 16), "tied": nn.Linear(16, 16)}
    model = LambdaModule(forward, **layers, head=nn.Linear(16, 3))
    model.tied.weight = model.repeated.weight
    report = headstart.initialize(model, X, y)
    assert model.tied.weight is model.repeated.weight
    assert "shares its weight with repeated" in report.layers[2].reason
    assert compute_accuracy(model(X), y) > 0.95


@pytest.mark.parametrize("is_functional", [False, True])
def test_loss_stays_low_in_training_mode_with_dropout(is_functional):
    def forward(m, x):
        for layer in m.hidden:
            x = layer(x).relu()
            x = functional.dropout(x, 0.4, m.training) if is_functional else m.dropout(x)
        return m.head(x)

    hidden = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))
    model = LambdaModule(
        forward, hidden=hidden, dropout=nn.Dropout(0.4, inplace=True), head=nn.Linear(64, 10)
    )
    inputs, labels = load_digit_tensors()
    headstart.initialize(model, inputs, labels, method=Auto(stable=False))
    assert functional.cross_entropy(model.train()(inputs), labels) < 1.2
    assert compute_accuracy(model.eval()(inputs), labels) > 0.88


def test_dropout_enabled_in_eval_mode():
    model = LambdaModule(
        lambda m, x: m.head(functional.dropout(m.hidden(x).relu(), 0.2)),
        hidden=nn.Linear(6, 64),
        head=nn.Linear(64, 3),
    )
    state = torch.get_rng_state()
    headstart.initialize(model, X, y, seed=0)
    assert torch.equal(state, torch.get_rng_state())
    assert compute_accuracy(model(X), y) > 0.95


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("apply_weight_norm", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm_parametrization_is_fitted(apply_weight_norm):
    model = nn.Sequential(
        apply_weight_norm(nn.Linear(6, 16)), nn.ReLU(), apply_weight_norm(nn.Linear(16, 4))
    )
    parameters = list(map(id, model.parameters()))
    assert set(get_layer_statuses(headstart.initialize(model, X, y)).values()) == {"fitted"}
    assert list(map(id, model.parameters())) == parameters
    assert compute_accuracy(model(X), y) > 0.95


@pytest.mark.parametrize(
    "constrain",
    [
        parametrizations.orthogonal,
        parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softplus()),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_other_parametrizations_are_skipped(constrain):
    model = nn.Sequential(constrain(nn.Linear(6, 16)), nn.Tanh(), nn.Linear(16, 3))
    initial_state = clone_state(model[0])
    assert get_layer_statuses(headstart.initialize(model, X, y)) == {"0": "skipped", "2": "fitted"}
    assert_state_equal(model[0], initial_state)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_unknown_layer_is_skipped_or_raises_when_strict():
    model = nn.Sequential(
        nn.Linear(6, 16), nn.PReLU(), Doubled(16, 16), nn.Tanh(), nn.Linear(16, 3)
    )
    initial_state = clone_state(model)
    with pytest.raises(ValueError, match=r"2 \(Doubled: unknown type\)"):
        headstart.initialize(model, X, y, strict=True)
    assert_state_equal(model, initial_state)
    report = headstart.initialize(model, X, y)
    assert get_layer_statuses(report) == {"0": "fitted", "1": "kept", "2": "skipped", "4": "fitted"}
    assert torch.equal(model[2].weight, initial_state["2.weight"])
    assert compute_accuracy(model(X), y) > 0.95


def test_lazy_modules_are_materialized():
    model = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(3))
    assert set(get_layer_statuses(headstart.initialize(model, X, y)).values()) == {"fitted"}
    assert compute_accuracy(model.eval()(X), y) > 0.95


@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        lambda m: torch.compile(m, backend="eager"),
        lambda m: nn.Sequential(torch.compile(m[:2], backend="eager"), m[2]),
    ],
)
def test_parallel_and_compiled_wrappers(wrap):
    model = make_mlp(6, 16, 3)
    assert set(get_layer_statuses(headstart.initialize(wrap(model), X, y)).values()) == {"fitted"}
    assert compute_accuracy(model(X), y) > 0.95


@pytest.mark.filterwarnings("ignore")
def test_unsupported_model_raises():
    with pytest.raises(TypeError, match="before scripting"):
        headstart.initialize(torch.jit.script(make_mlp(6, 3)), X, y)
    with pytest.raises(ValueError, match="no parameters"):
        headstart.initialize(nn.ReLU(), X, y)
    with pytest.raises(ValueError, match="meta"):
        headstart.initialize(nn.Linear(6, 3, device="meta"), X, y)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        headstart.initialize(make_mlp, X, y)
