"""Pretrained backbones are preserved. Set HEADSTART_CHECKPOINTS=1 to download the checkpoints."""

import itertools
import os

import pytest
import torch
from torch import nn

import headstart
from tests.models import LambdaModule
from tests.support import (
    assert_state_equal,
    clone_state,
    compute_accuracy,
    get_layer_statuses,
    load_digit_tensors,
)

requires_checkpoints = pytest.mark.skipif(
    not os.environ.get("HEADSTART_CHECKPOINTS"), reason="downloads checkpoints"
)
VIT, RESNET = "facebook/dinov2-small", "microsoft/resnet-50"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def load_images():
    X, y = load_digit_tensors()
    X, y = X[y < 3][:120].view(-1, 1, 8, 8), y[y < 3][:120]
    X = nn.functional.interpolate(4 * X - 2, 32, mode="bilinear").expand(-1, 3, -1, -1)
    return {"pixel_values": X}, y


def make_sentences():
    from transformers import AutoTokenizer

    topics = "dog horse rabbit goat lion", "soup bread cheese rice pasta", "car bus train ship tram"
    templates = ["{}", "a {} again", "we saw the {}", "there is no {} here", "what a fine {}"]
    templates += [
        "she asked about the {} twice",
        "is that your {}?",
        "the {} was not what we expected",
    ]
    pairs = itertools.product(templates, range(5), range(3))
    texts = [template.format(topics[topic].split()[word]) for template, word, topic in pairs]
    X = AutoTokenizer.from_pretrained(ENCODER)(texts, padding=True, return_tensors="pt")
    return dict(X), torch.arange(120) % 3


def load_model_and_splits(name):
    import transformers

    modality = "Sequence" if name == ENCODER else "Image"
    model = getattr(transformers, f"AutoModelFor{modality}Classification").from_pretrained(
        name, num_labels=3, ignore_mismatched_sizes=True
    )
    X, y = make_sentences() if name == ENCODER else load_images()
    splits = (
        ({k: v[row_slice] for k, v in X.items()}, y[row_slice])
        for row_slice in (slice(75), slice(75, None))
    )
    return model, *splits


@requires_checkpoints
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", [VIT, RESNET, ENCODER])
def test_only_new_layers_are_fitted(name, is_frozen):
    model, train_data, (X, y) = load_model_and_splits(name)
    model.base_model.requires_grad_(not is_frozen)
    # This checkpoint's pooler was never trained: its bias is still exactly zero.
    new_prefixes = ("classifier",) if is_frozen else ("classifier", "bert.pooler")
    initial_state = {
        key: value for key, value in clone_state(model).items() if not key.startswith(new_prefixes)
    }
    report = headstart.initialize(model, *train_data, strict=True)
    assert all(torch.equal(model.state_dict()[key], value) for key, value in initial_state.items())
    for layer in report.layers:
        assert layer.status == ("fitted" if layer.name.startswith(new_prefixes) else "kept")
        assert layer.name.startswith(new_prefixes) or layer.reason.startswith(
            "frozen" if is_frozen else "trained"
        )
    with torch.no_grad():
        assert compute_accuracy(model(**X).logits, y) > 0.8


@requires_checkpoints
def test_overwrite_refits_only_named_layers():
    model, train_data, _ = load_model_and_splits(ENCODER)
    *earlier_blocks, last_block = model.bert.encoder.layer
    initial_state = clone_state(nn.ModuleList(earlier_blocks))
    initial_weight = last_block.intermediate.dense.weight.clone()
    report = headstart.initialize(model, *train_data, overwrite=last_block)
    assert get_layer_statuses(report)["bert.encoder.layer.5.intermediate.dense"] == "fitted"
    assert_state_equal(nn.ModuleList(earlier_blocks), initial_state)
    assert not torch.equal(last_block.intermediate.dense.weight, initial_weight)


@requires_checkpoints
def test_adapter_in_frozen_backbone_stays_zero():
    model, train_data, _ = load_model_and_splits(ENCODER)
    model.bert.requires_grad_(False)
    attention = model.bert.encoder.layer[-1].attention.self
    down, up = nn.Linear(384, 4, bias=False), nn.Linear(4, 384, bias=False)
    nn.init.zeros_(up.weight)
    attention.value = LambdaModule(
        lambda m, x: m.base(x) + m.up(m.down(x)), base=attention.value, down=down, up=up
    )
    assert get_layer_statuses(headstart.initialize(model, *train_data))["classifier"] == "fitted"
    assert not up.weight.any()
