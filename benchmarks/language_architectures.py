"""The language models of the benchmark, and their baseline initializations."""

from typing import NamedTuple

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from headstart.comparison.gpt import GPT

HEAD_DIM = 32
EMBEDDING_SCALE = 4
BASELINES = ("scaled-embedding", "default", "he")
DEVELOPMENT_ARCHITECTURES = ("llama", "gpt2", "qwen3", "gpt_neox", "gemma", "nanogpt")
# No constant was tuned on these.
HELD_OUT_ARCHITECTURES = ("opt", "phi", "olmo2")


class Size(NamedTuple):
    """The dimensions of a model and of its batches."""

    width: int = 64
    depth: int = 3
    vocab_size: int = 512
    context_length: int = 64
    batch_size: int = 8


def make_model(architecture, size):
    """Return a model with its own initialization, without dropout.

    Args:
        architecture: "nanogpt", or a Hugging Face model type. Llama's head is tied.
        size: A `Size`.
    """
    head_count = size.width // HEAD_DIM
    if architecture == "nanogpt":
        return GPT(size.vocab_size, size.context_length, size.width, size.depth, head_count)
    gated = {"intermediate_size": size.width * 11 // 4}
    grouped = {**gated, "num_key_value_heads": max(head_count // 2, 1), "head_dim": HEAD_DIM}
    settings = {
        "llama": {**gated, "tie_word_embeddings": True},
        "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        "qwen3": grouped,
        "gpt_neox": {"intermediate_size": 4 * size.width},
        "gemma": grouped,
        "opt": {"ffn_dim": 4 * size.width, "dropout": 0.0},
        "phi": {"intermediate_size": 4 * size.width},
        "olmo2": gated,
    }
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=size.vocab_size,
        hidden_size=size.width,
        num_hidden_layers=size.depth,
        num_attention_heads=head_count,
        max_position_embeddings=size.context_length,
        use_cache=False,
        pad_token_id=None,
        bos_token_id=None,
        eos_token_id=None,
        **settings[architecture],
    )
    return transformers.AutoModelForCausalLM.from_config(config)


@torch.no_grad()
def apply_baseline(model, name):
    """Apply one of `BASELINES` to a `model` that has its own initialization."""
    for module in model.modules():
        if name == "scaled-embedding" and isinstance(module, nn.Embedding):
            module.weight *= EMBEDDING_SCALE
        elif name == "he" and isinstance(module, nn.Linear | Conv1D):
            is_transposed = isinstance(module, Conv1D)
            nn.init.kaiming_normal_(module.weight.T if is_transposed else module.weight)
