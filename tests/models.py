"""Small PyTorch models shared by the tests."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence


class LambdaModule(nn.Module):
    """A module built from `forward_fn(module, *inputs)` and named attributes."""

    def __init__(self, forward_fn, **attributes):
        super().__init__()
        self.forward_fn = forward_fn
        for name, attribute in attributes.items():
            setattr(self, name, attribute)

    def forward(self, *args, **kwargs):
        return self.forward_fn(self, *args, **kwargs)


def make_mlp(*layer_sizes):
    """Return linear layers at the even indices of a `Sequential`, with ReLUs between them."""
    model = nn.Sequential(nn.Linear(*layer_sizes[:2]))
    for out_features in layer_sizes[2:]:
        model.extend([nn.ReLU(), nn.Linear(model[-1].out_features, out_features)])
    return model


def make_cnn():
    """Return an unnormalized CNN for inputs of shape `(batch, 1, 8, 8)`."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def make_residual_block(*branch_layers, shortcut=None):
    """Return a module that computes `shortcut(x) + branch(x)`; the default shortcut is `x`."""
    return LambdaModule(
        lambda module, x: module.branch(x) + module.shortcut(x),
        branch=nn.Sequential(*branch_layers),
        shortcut=nn.Identity() if shortcut is None else shortcut,
    )


def make_resnet():
    """Return a BatchNorm ResNet with two projection shortcuts and one identity shortcut."""

    def make_conv_norm(in_channels, out_channels, kernel_size, stride):
        padding = kernel_size // 2
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(out_channels))

    model = nn.Sequential(make_conv_norm(1, 8, 3, 2), nn.ReLU())
    for in_channels, out_channels, stride in [(8, 16, 2), (16, 32, 2), (32, 32, 1)]:
        block = make_residual_block(
            make_conv_norm(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            make_conv_norm(out_channels, out_channels, 3, 1),
            shortcut=make_conv_norm(in_channels, out_channels, 1, stride) if stride > 1 else None,
        )
        model.extend([block, nn.ReLU()])
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)])


def make_separable_cnn():
    """Return a CNN of depthwise and pointwise convolutions, with GroupNorm and GELU."""
    return nn.Sequential(
        nn.Conv2d(1, 32, 4, stride=4),
        nn.GELU(),
        nn.Conv2d(32, 32, 3, padding=1, groups=32),
        nn.GroupNorm(4, 32),
        nn.Conv2d(32, 48, 1),
        nn.GELU(),
        nn.Conv2d(48, 48, 3, stride=2, padding=1, groups=48),
        nn.GroupNorm(4, 48),
        nn.Conv2d(48, 64, 1),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


class VisionTransformer(nn.Module):
    """A pre-norm transformer over the 16 patches of inputs of shape `(batch, 1, 28, 28)`."""

    def __init__(self, depth):
        super().__init__()
        self.patches = nn.Conv2d(1, 32, kernel_size=7, stride=7)
        self.positions = nn.Parameter(0.02 * torch.randn(1, 16, 32))
        self.blocks = nn.Sequential()
        for _ in range(depth):
            self.blocks.append(
                nn.TransformerEncoderLayer(32, 2, 64, 0, "gelu", batch_first=True, norm_first=True)
            )
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, 10)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).mT
        encoded = self.norm(self.blocks(tokens + self.positions))
        return self.head(encoded.mean(dim=1))


class RecurrentClassifier(nn.Module):
    """Classify from the final hidden state.

    With `vocabulary_size`, inputs are token indices, right-padded with 0.
    """

    def __init__(self, rnn_class, input_size, hidden_size, class_count, vocabulary_size=None):
        super().__init__()
        self.embedding = None
        if vocabulary_size:
            self.embedding = nn.Embedding(vocabulary_size, input_size, padding_idx=0)
        self.rnn = rnn_class(input_size, hidden_size, batch_first=True)
        self.head = nn.Linear(hidden_size, class_count)

    def forward(self, x):
        if self.embedding is not None:
            lengths = x.count_nonzero(dim=1).clamp(min=1).cpu()
            x = pack_padded_sequence(self.embedding(x), lengths, True, enforce_sorted=False)
        _, state = self.rnn(x)
        hidden = state[0] if isinstance(self.rnn, nn.LSTM) else state
        return self.head(hidden[-1])
