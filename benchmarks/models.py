"""The architectures of the benchmarks, in plain PyTorch."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

IMAGE_CLASS_COUNT = 10


def make_mlp(*layer_sizes):
    """Build a ReLU network from `layer_sizes`: inputs, each hidden layer, and outputs."""
    layers = []
    for in_features, out_features in pairwise(layer_sizes):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def make_cnn(image_size=28):
    """Build three convolutions and two linear layers for `(batch, 1, image_size, image_size)`."""
    first_stride = 2 if image_size > 8 else 1
    feature_map_size = image_size // first_stride // 4
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=first_stride, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * feature_map_size**2, 64),
        nn.ReLU(),
        nn.Linear(64, IMAGE_CLASS_COUNT),
    )


def _make_conv_norm(in_channels, out_channels, kernel_size, stride=1):
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    """ResNet's basic block, with a projection shortcut if `stride` is above 1."""

    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.conv1 = _make_conv_norm(in_channels, out_channels, 3, stride)
        self.conv2 = _make_conv_norm(out_channels, out_channels, 3)
        self.shortcut = (
            _make_conv_norm(in_channels, out_channels, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, x):
        return (self.conv2(self.conv1(x).relu()) + self.shortcut(x)).relu()


def _make_pooled_head(in_channels):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, IMAGE_CLASS_COUNT)]


def make_resnet():
    """Build a ResNet of three blocks for inputs of shape `(batch, 1, 28, 28)`."""
    blocks = [ResidualBlock(8, 16, 2), ResidualBlock(16, 32, 2), ResidualBlock(32, 32, 1)]
    stem = _make_conv_norm(1, 8, 3, stride=2)
    return nn.Sequential(stem, nn.ReLU(), *blocks, *_make_pooled_head(32))


def make_separable_cnn():
    """Build depthwise and 1×1 convolutions, with GroupNorm and GELU, for `(batch, 1, 28, 28)`."""
    layers = [nn.Conv2d(1, 32, 4, stride=4), nn.GELU()]
    for in_channels, out_channels, stride in ((32, 48, 1), (48, 64, 2)):
        layers += [
            nn.Conv2d(in_channels, in_channels, 3, stride, padding=1, groups=in_channels),
            nn.GroupNorm(4, in_channels),
            nn.Conv2d(in_channels, out_channels, 1),
            nn.GELU(),
        ]
    return nn.Sequential(*layers, *_make_pooled_head(64))


class VisionTransformer(nn.Module):
    """A pre-norm transformer on the 16 patches of inputs of shape `(batch, 1, 28, 28)`.

    Args:
        embed_dim: The number of features per token.
        num_layers: The number of encoder layers.
    """

    def __init__(self, embed_dim=32, num_layers=3):
        super().__init__()
        self.patch_embedding = nn.Conv2d(1, embed_dim, 7, stride=7)
        self.position_embedding = nn.Parameter(0.02 * torch.randn(1, 16, embed_dim))
        blocks = [
            nn.TransformerEncoderLayer(
                embed_dim,
                nhead=2,
                dim_feedforward=2 * embed_dim,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(num_layers)
        ]
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(embed_dim)
        self.head = nn.Linear(embed_dim, IMAGE_CLASS_COUNT)

    def forward(self, x):
        tokens = self.patch_embedding(x).flatten(2).mT + self.position_embedding
        return self.head(self.norm(self.blocks(tokens)).mean(1))


class RecurrentClassifier(nn.Module):
    """Classifies a sequence from the final hidden state of a recurrent layer.

    Args:
        rnn_class: `nn.RNN`, `nn.GRU` or `nn.LSTM`.
        input_size: The number of features per time step, or the embedding dimension.
        hidden_size: The number of features of the hidden state.
        class_count: The number of output logits.
        vocabulary_size: If given, inputs are token IDs of shape `(batch, time)`, padded with 0.
            Otherwise they have shape `(batch, time, input_size)`.
        **rnn_options: Passed to `rnn_class`.
    """

    def __init__(
        self, rnn_class, input_size, hidden_size, class_count, vocabulary_size=None, **rnn_options
    ):
        super().__init__()
        self.embedding = (
            nn.Embedding(vocabulary_size, input_size, padding_idx=0) if vocabulary_size else None
        )
        self.rnn = rnn_class(input_size, hidden_size, batch_first=True, **rnn_options)
        self.direction_count = 2 if self.rnn.bidirectional else 1
        self.head = nn.Linear(hidden_size * self.direction_count, class_count)

    def forward(self, x):
        if self.embedding is not None:
            lengths = (x != 0).sum(1).clamp(min=1).cpu()
            x = pack_padded_sequence(
                self.embedding(x), lengths, batch_first=True, enforce_sorted=False
            )
        _, final_state = self.rnn(x)
        hidden_state = final_state[0] if isinstance(final_state, tuple) else final_state
        return self.head(torch.cat(list(hidden_state[-self.direction_count :]), 1))
