"""The embedding and the induction circuit, in models of many families."""

import copy

import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import headstart
from headstart.torch.language import config
from tests.language_models import (
    CAUSAL_FAMILIES,
    CLASS_COUNT,
    SEQUENCE_LENGTH,
    VOCAB_SIZE,
    NanoGPT,
    TutorialTransformer,
    assert_classes_are_clustered,
    compute_repetition_losses,
    make_causal_batch,
    make_causal_model,
    make_config,
    make_corpus,
)

# The loss of a model that predicts all tokens equally.
UNIFORM_LOSS = torch.tensor(VOCAB_SIZE).log().item()


def initialize_causal(model, token_ids=None, **options):
    token_ids = make_corpus() if token_ids is None else token_ids
    return headstart.initialize(model, make_causal_batch(token_ids), seed=0, **options)


def assert_copies_repetitions(compute_logits):
    first_loss, repeated_loss = compute_repetition_losses(compute_logits)
    assert repeated_loss < UNIFORM_LOSS - 1.5 < first_loss


def get_reasons(report):
    return "\n".join(layer.reason for layer in report.layers)


@pytest.mark.parametrize("family", CAUSAL_FAMILIES)
def test_hugging_face_family_copies_repetitions_and_predicts_bigrams(family):
    model = make_causal_model(family).eval()
    report = initialize_causal(model)
    assert "no induction circuit" not in get_reasons(report)
    assert_copies_repetitions(lambda token_ids: model(token_ids).logits)
    assert model(**make_causal_batch(make_corpus()[:20])).loss < UNIFORM_LOSS - 0.1
    assert_classes_are_clustered(model.get_input_embeddings().weight)


@pytest.mark.parametrize("interface", ["arrays", "loader", "compute_loss"])
def test_nanogpt_that_returns_logits_and_loss(interface):
    model = NanoGPT()
    data = make_corpus(), make_corpus().roll(-1, 1)
    options = {"compute_loss": lambda m, batch: m(*batch)[1]} if interface == "compute_loss" else {}
    data = data if interface == "arrays" else [DataLoader(TensorDataset(*data), 8, shuffle=True)]
    headstart.initialize(model, *data, seed=0, strict=True, **options)
    assert model.head.weight is model.tokens.weight
    assert_copies_repetitions(lambda token_ids: model(token_ids, token_ids)[0])


def test_time_major_post_norm_layers_with_fixed_sinusoids():
    model = TutorialTransformer().eval()
    headstart.initialize(model, make_corpus().T, make_corpus().roll(-1, 1).T, seed=0)
    assert_copies_repetitions(lambda token_ids: model(token_ids.T).transpose(0, 1))


@pytest.mark.parametrize("family", ["gpt2-eager", "llama-tied-eager"])
def test_first_head_attends_to_the_previous_token(family):
    model = make_causal_model(family).eval()
    initialize_causal(model)
    attention = model(make_corpus()[:4], output_attentions=True).attentions[0][:, 0]
    assert attention.diagonal(-1, -2, -1).mean() > 0.7


def test_head_favors_frequent_tokens():
    token_ids = make_corpus().clone()
    is_rare = token_ids >= VOCAB_SIZE // 2
    token_ids[is_rare & (torch.rand(token_ids.shape) < 0.98)] -= VOCAB_SIZE // 2
    model = make_causal_model("llama-tied-eager")
    initialize_causal(model, token_ids)
    logits = model(token_ids[:8]).logits.mean((0, 1)).view(2, -1).mean(1)
    assert logits[0] - logits[1] > 1.5


def test_bfloat16_model_gets_the_circuit():
    model = make_causal_model("llama").bfloat16()
    initialize_causal(model)
    assert_copies_repetitions(lambda token_ids: model(token_ids).logits)


def test_model_with_reentrant_checkpointing_gets_the_circuit():
    model = make_causal_model("llama")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    batches = list(map(make_causal_batch, make_corpus().split(50)))
    headstart.initialize(model, batches, compute_loss=lambda m, batch: m(**batch).loss, seed=0)
    assert model.is_gradient_checkpointing
    assert_copies_repetitions(lambda token_ids: model.eval()(token_ids).logits)


def test_left_padded_rows_get_the_circuit():
    token_ids = make_corpus()
    mask = torch.arange(SEQUENCE_LENGTH) >= torch.randint(5, 30, (len(token_ids), 1))
    batch = {
        "input_ids": token_ids,
        "attention_mask": mask.long(),
        "labels": token_ids.where(mask, -100),
    }
    model = make_causal_model("llama")
    headstart.initialize(model, batch, seed=0)
    assert_copies_repetitions(lambda token_ids: model(token_ids).logits)


def test_circuit_that_fails_its_check_is_undone_and_reported(monkeypatch):
    monkeypatch.setattr(config, "PREVIOUS_TOKEN_MARGIN", 1e-4)
    model = make_causal_model("llama")
    reasons = get_reasons(initialize_causal(model))
    assert "no induction circuit: it lowered the loss on a repeated sequence by only" in reasons
    assert "copies" not in reasons
    # No coordinate of the embedding stays reserved for the previous token.
    assert model.get_input_embeddings().weight.any(0).all()


@pytest.mark.parametrize(
    ("make_model", "length", "reason"),
    [
        (lambda: make_causal_model("llama", num_hidden_layers=1), 48, "needs two attention layers"),
        (lambda: make_causal_model("llama"), 10, "fewer than 16 tokens"),
        (lambda: transformers.BloomForCausalLM(make_config("bloom")), 48, "do not depend on the"),
    ],
    ids=["one-block", "short-sequences", "alibi"],
)
def test_model_without_room_for_the_circuit_gets_the_rest(make_model, length, reason):
    model = make_model()
    report = initialize_causal(model, make_corpus()[:, :length])
    assert reason in get_reasons(report)
    assert report.loss_after < report.loss_before - 0.2
    assert_classes_are_clustered(model.get_input_embeddings().weight, min_gap=0.1)


@pytest.mark.parametrize(
    "name", ["model.layers.0.mlp", "model.layers.1.self_attn.k_proj", "model.norm", "lm_head"]
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_kept_and_frozen_layers_are_unchanged(name, is_frozen):
    model = make_causal_model("llama")
    module = model.get_submodule(name).requires_grad_(not is_frozen)
    expected = copy.deepcopy(module.state_dict())
    initialize_causal(model, keep=None if is_frozen else name, overwrite=True)
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)
    assert_classes_are_clustered(model.get_input_embeddings().weight)


def test_seed_determines_the_weights():
    models = make_causal_model("gemma2-sandwich-norms"), make_causal_model("gemma2-sandwich-norms")
    for model in models:
        initialize_causal(model)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_every_parameter_trains_and_the_trained_model_is_then_kept(family):
    model = make_causal_model(family)
    initialize_causal(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for token_ids in make_corpus()[:80].split(8):
        optimizer.zero_grad()
        model(**make_causal_batch(token_ids)).loss.backward()
        optimizer.step()
    assert all(p.grad.any(-1).all() for p in model.parameters() if p.ndim > 1 and len(p) > 48)
    expected = copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="changed no layer"):
        initialize_causal(model)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_token_id_outside_the_vocabulary_raises_and_changes_nothing():
    token_ids = make_corpus().clone()
    token_ids[100, 7] = VOCAB_SIZE
    model = make_causal_model("llama")
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="vocab_size"):
        headstart.initialize(model, token_ids, make_corpus().roll(-1, 1), seed=0)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_tied_head_does_not_predict_the_current_class_to_repeat():
    model = make_causal_model("llama-tied-eager")
    initialize_causal(model)
    token_ids = make_corpus()[:50, :4]
    by_class = model(token_ids).logits.softmax(-1).unflatten(-1, (-1, CLASS_COUNT)).sum(-2)
    current, following = (
        functional.nll_loss(by_class.mT, (token_ids + step) % CLASS_COUNT).neg() for step in (0, 1)
    )
    # Chance is 1 / 8. With the identity as the readout, the current class gets almost everything.
    assert following > 0.17
    assert current < 0.4
