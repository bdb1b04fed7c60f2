"""A small GPT in plain PyTorch, for the text demo."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

# GPT-2's initialization (Radford et al., 2019).
_WEIGHT_STD = 0.02
_MLP_EXPANSION = 4


class GPT(nn.Module):
    """A pre-norm decoder with learned positions, no biases and a tied head.

    Args:
        vocab_size: The number of tokens.
        context_length: The maximum number of positions.
        width: The size of the residual stream.
        depth: The number of blocks.
        head_count: The number of attention heads in each block.
    """

    def __init__(
        self, vocab_size: int, context_length: int, width: int, depth: int, head_count: int
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context_length, width)
        self.blocks = nn.Sequential(*(_Block(width, head_count) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, bias=False)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                divisor = math.sqrt(2 * depth) if name.endswith("output.weight") else 1
                nn.init.normal_(parameter, std=_WEIGHT_STD / divisor)

    def forward(self, token_ids: Tensor) -> Tensor:
        """Map `token_ids` of shape (rows, positions) to logits (rows, positions, vocab_size)."""
        positions = torch.arange(token_ids.shape[1], device=token_ids.device)
        x = self.blocks(self.tokens(token_ids) + self.positions(positions))
        return self.head(self.norm(x))


class _Block(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_output = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp_input = nn.Linear(width, _MLP_EXPANSION * width, bias=False)
        self.mlp_output = nn.Linear(_MLP_EXPANSION * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.head_count, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_output(functional.gelu(self.mlp_input(self.mlp_norm(x))))
