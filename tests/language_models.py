"""Small language models of many families, and a synthetic corpus with known statistics."""

import math
from functools import cache

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from headstart.comparison.gpt import GPT

VOCAB_SIZE = 256
WIDTH = 96
SEQUENCE_LENGTH = 48
CLASS_COUNT = 8

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": SEQUENCE_LENGTH,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_MLP = {"intermediate_size": 128}
_GROUPED = {**_MLP, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
# Each entry is a Hugging Face model type and its settings.
CAUSAL_FAMILIES = {
    "gpt2": ("gpt2", {}),
    "gpt2-eager": ("gpt2", {"attn_implementation": "eager", "num_attention_heads": 6}),
    "llama": ("llama", _MLP),
    "llama-tied-eager": (
        "llama",
        {**_MLP, "tie_word_embeddings": True, "attn_implementation": "eager", "rope_theta": 500.0},
    ),
    "qwen3": ("qwen3", _GROUPED),
    "neox-partial-rotary-parallel": ("gpt_neox", _MLP),
    "gemma": ("gemma", {**_GROUPED, "num_key_value_heads": 1, "head_dim": 64}),
    "gemma2-sandwich-norms": ("gemma2", _GROUPED),
    "gptj-interleaved-rotary": ("gptj", {"rotary_dim": 24}),
    "opt-post-norm": ("opt", {"ffn_dim": 128, "do_layer_norm_before": False}),
    "olmo-no-gains": ("olmo", _MLP),
    "olmo2": ("olmo2", _MLP),
    "phi": ("phi", _MLP),
    "phi3-fused-groups": ("phi3", {**_MLP, "num_key_value_heads": 1}),
    "falcon-multi-query": ("falcon", {}),
    "gpt-neo-unscaled": ("gpt_neo", {"attention_types": [[["global"], 2]], "num_layers": 2}),
    "cohere-logit-scale": ("cohere", _MLP),
    "granite-multipliers": (
        "granite",
        {**_MLP, "embedding_multiplier": 12, "residual_multiplier": 0.2, "logits_scaling": 8},
    ),
    "mixtral": ("mixtral", {**_MLP, "num_key_value_heads": 2, "num_local_experts": 2}),
}


def make_config(model_type, **settings):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    return transformers.AutoConfig.for_model(model_type, **_COMMON | settings)


def make_causal_model(family, **overrides):
    model_type, settings = CAUSAL_FAMILIES[family]
    return transformers.AutoModelForCausalLM.from_config(
        make_config(model_type, **settings | overrides)
    )


@cache
def make_corpus(row_count=600):
    """Return (row_count, SEQUENCE_LENGTH) tokens. Class `id % CLASS_COUNT` cycles, with noise."""
    generator = torch.Generator().manual_seed(0)
    shape = row_count, SEQUENCE_LENGTH
    steps = torch.randint(CLASS_COUNT, shape, generator=generator)
    steps[:, 1:][torch.rand(shape, generator=generator)[:, 1:] < 0.9] = 1
    members = torch.randint(VOCAB_SIZE // CLASS_COUNT, shape, generator=generator)
    return members * CLASS_COUNT + steps.cumsum(1) % CLASS_COUNT


def make_causal_batch(token_ids):
    return {"input_ids": token_ids, "labels": token_ids}


def assert_classes_are_clustered(embedding, min_gap=0.2):
    """Check that the rows of one class have a larger mean cosine than those of different ones."""
    rows = functional.normalize(embedding.detach().float() - embedding.detach().mean(0), dim=1)
    cosines = (rows @ rows.T).fill_diagonal_(torch.nan)
    classes = torch.arange(len(rows)) % CLASS_COUNT
    is_same = classes[:, None] == classes
    assert cosines[is_same].nanmean() - cosines[~is_same].mean() > min_gap


@torch.no_grad()
def compute_repetition_losses(compute_logits):
    """Return the losses on random sequences and on their repetitions."""
    period = SEQUENCE_LENGTH // 2
    generator = torch.Generator().manual_seed(1)
    token_ids = torch.randint(VOCAB_SIZE, (8, period), generator=generator).repeat(1, 2)
    logits = compute_logits(token_ids).float().cpu()
    losses = functional.cross_entropy(logits[:, :-1].mT, token_ids[:, 1:], reduction="none")
    return losses[:, : period - 1].mean().item(), losses[:, period:].mean().item()


class TutorialTransformer(nn.Module):
    """PyTorch's own post-norm layers on (positions, rows), with fixed sinusoids."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 128)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, VOCAB_SIZE)
        angles = torch.arange(100)[:, None] * 10_000 ** -torch.linspace(0, 1, WIDTH // 2)
        self.register_buffer("sinusoids", torch.stack([angles.sin(), angles.cos()], 2).flatten(1))

    def forward(self, token_ids):
        length = len(token_ids)
        x = self.embedding(token_ids) * math.sqrt(WIDTH) + self.sinusoids[:length, None]
        return self.head(self.encoder(x, nn.Transformer.generate_square_subsequent_mask(length)))


class NanoGPT(GPT):
    """The calling convention of nanoGPT: without targets, only the last position has logits."""

    def __init__(self):
        super().__init__(VOCAB_SIZE, SEQUENCE_LENGTH, WIDTH, depth=2, head_count=2)

    def forward(self, idx, targets=None):
        x = self.norm(self.blocks(self.tokens(idx) + self.positions(torch.arange(idx.shape[1]))))
        if targets is None:
            return self.head(x[:, [-1]]), None
        logits = self.head(x)
        return logits, functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
