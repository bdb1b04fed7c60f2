"""Invariants of `initialize`: only values change, errors roll back, and seeds are reproducible."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import headstart
from headstart.methods import METHODS
from tests.models import LambdaModule, make_mlp
from tests.support import (
    assert_state_equal,
    clone_state,
    compute_accuracy,
    get_layer_statuses,
    make_blobs,
)


def make_stateful_model():
    return nn.Sequential(
        *(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.3)),
        *(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3)),
    )


@pytest.mark.parametrize("method", METHODS)
def test_only_parameter_values_change(method):
    model, (X, y) = make_stateful_model(), make_blobs()
    nn.functional.cross_entropy(model(X), y).backward()
    model[3].eval()
    model[4].register_forward_hook(lambda *_: None)

    def collect_metadata():
        hooks = [(dict(m._forward_hooks), dict(m._forward_pre_hooks)) for m in model.modules()]
        parameters = [(id(p), p.data_ptr(), p.dtype, p.grad.tolist()) for p in model.parameters()]
        training_flags = [m.training for m in model.modules()]
        return (
            hooks,
            parameters,
            training_flags,
            X.tolist(),
            y.tolist(),
            int(model[1].num_batches_tracked),
        )

    initial_metadata = collect_metadata()
    initial_head_weight = model[7].weight.clone()
    headstart.initialize(model, X, y, method=method)
    assert collect_metadata() == initial_metadata
    assert not torch.equal(model[7].weight, initial_head_weight)
    assert torch.backends.mha.get_fastpath_enabled() and torch.is_grad_enabled()


def test_in_place_model_does_not_modify_input_data():
    X, y = make_blobs()
    array = X.numpy().copy()
    headstart.initialize(nn.Sequential(nn.ReLU(inplace=True), make_mlp(6, 8, 3)), array, y)
    assert np.array_equal(array, X.numpy())


def test_buffers_modified_by_forward_are_restored():
    def forward(self, x):
        self.added += 1
        self.replaced = self.replaced + 1
        return self.backbone(x)

    model = LambdaModule(forward, backbone=make_mlp(6, 8, 3))
    model.register_buffer("added", torch.zeros(()))
    model.register_buffer("replaced", torch.zeros(()))
    headstart.initialize(model, *make_blobs())
    assert model.added == model.replaced == 0


def test_existing_optimizer_remains_valid():
    model, (X, y) = make_mlp(6, 16, 3), make_blobs()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    headstart.initialize(model, X, y)
    loss = nn.functional.cross_entropy(model(X), y)
    loss.backward()
    optimizer.step()
    assert nn.functional.cross_entropy(model(X), y) < loss


@pytest.mark.parametrize("error_class", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("layer_index", [0, 1, 4, 7])
def test_failure_at_any_call_rolls_back(error_class, layer_index):
    original, (X, y) = make_stateful_model(), make_blobs()
    calls = []
    counting_model = copy.deepcopy(original)
    counting_model[layer_index].register_forward_pre_hook(lambda *_: calls.append(None))
    headstart.initialize(counting_model, X, y)
    assert calls
    for failing_call in range(len(calls)):
        model, countdown = copy.deepcopy(original), iter(range(failing_call, -1, -1))

        def inject_failure(*_, countdown=countdown):
            if not next(countdown):
                raise error_class("injected")

        model[layer_index].register_forward_pre_hook(inject_failure)
        with pytest.raises(error_class, match="injected"):
            headstart.initialize(model, X, y)
        assert_state_equal(model, clone_state(original))
        assert all(m.training and not m._forward_hooks for m in model.modules())


@pytest.mark.parametrize("method", METHODS)
def test_seed_is_reproducible_and_preserves_rng_states(method):
    generator = torch.Generator().manual_seed(1)
    first, (X, y) = make_stateful_model(), make_blobs()
    second = copy.deepcopy(first)
    loader = DataLoader(TensorDataset(X, y), 32, shuffle=True, generator=generator)

    def get_rng_states():
        _, numpy_keys, numpy_position, *_ = np.random.get_state()
        return (
            torch.get_rng_state().tolist(),
            generator.get_state().tolist(),
            random.getstate(),
            numpy_keys.tolist(),
            numpy_position,
        )

    initial_state = get_rng_states()
    headstart.initialize(first, loader, method=method, seed=5)
    assert get_rng_states() == initial_state
    torch.manual_seed(123)
    headstart.initialize(second, loader, method=method, seed=5)
    assert_state_equal(second, clone_state(first))


def test_default_seed_is_drawn_from_torch_rng():
    original = make_mlp(6, 16, 3)
    models = [copy.deepcopy(original) for _ in range(3)]
    for model, seed in zip(models, (1, None, 1), strict=True):
        if seed:
            torch.manual_seed(seed)
        headstart.initialize(model, *make_blobs())
    assert not torch.equal(models[0][0].weight, models[1][0].weight)
    assert_state_equal(models[2], clone_state(models[0]))


def test_frozen_layers_keep_running_statistics():
    model = make_stateful_model()
    model[:2].requires_grad_(False)
    initial_state = clone_state(model[:2])
    report = headstart.initialize(model, *make_blobs(), method="lsuv")
    assert_state_equal(model[:2], initial_state)
    assert get_layer_statuses(report) == {
        "0": "kept",
        "1": "kept",
        "4": "fitted",
        "5": "kept",
        "7": "fitted",
    }


def test_frozen_bias_is_kept_while_weight_is_fitted():
    model = make_mlp(6, 16, 3)
    bias = model[0].bias.requires_grad_(False).clone()
    assert get_layer_statuses(headstart.initialize(model, *make_blobs()))["0"] == "fitted"
    assert torch.equal(model[0].bias, bias)


@pytest.mark.parametrize(
    "select_layer", [lambda m: "0", lambda m: m[0], lambda m: ["0"], lambda m: [m[0]]]
)
def test_keep_accepts_names_and_modules(select_layer):
    model = make_mlp(6, 16, 16, 3)
    initial_state = clone_state(model[0])
    report = headstart.initialize(model, *make_blobs(), keep=select_layer(model))
    assert_state_equal(model[0], initial_state)
    assert get_layer_statuses(report) == {"0": "kept", "2": "fitted", "4": "fitted"}


def test_batch_norm_agrees_in_train_and_eval_mode():
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    X, y = make_blobs()
    headstart.initialize(model, 100 * X + 7, y)
    torch.testing.assert_close(
        model.eval()(100 * X + 7), model.train()(100 * X + 7), atol=0.2, rtol=0.05
    )


def test_enclosing_autocast_does_not_reuse_cached_weights():
    model, (X, y) = make_mlp(6, 16, 3), make_blobs()
    with torch.autocast("cpu", torch.bfloat16):
        model(X)
        headstart.initialize(model, X, y)
        assert compute_accuracy(model(X), y) > 0.95


def test_inference_mode_leaves_model_trainable():
    model, (X, y) = make_mlp(6, 16, 3), make_blobs()
    with torch.inference_mode():
        headstart.initialize(model, X, y)
    model(X).sum().backward()
    assert compute_accuracy(model(X), y) > 0.95


def test_report_has_true_losses_and_prints_as_table():
    # With so few rows, none are held out, and the losses are those of all rows.
    model, (X, y) = make_mlp(6, 16, 3), make_blobs(90)
    initial_loss = nn.functional.cross_entropy(model(X), y).item()
    report = headstart.initialize(model, X, y)
    assert report.loss_before == pytest.approx(initial_loss, rel=1e-4)
    assert report.loss_after == pytest.approx(
        nn.functional.cross_entropy(model(X), y).item(), rel=1e-3
    )
    assert report.seconds > 0
    assert str(report).splitlines()[2].split()[:3] == ["0", "Linear", "fitted"]
