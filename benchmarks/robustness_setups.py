"""The setups of the robustness benchmark: models, losses and optimizers as users write them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks import data, models
from benchmarks import robustness_data as sources
from benchmarks.robustness_data import load_raw_table, load_small_images, transform_data


@dataclass(frozen=True)
class Setup:
    """One training recipe.

    Attributes:
        load_data: Returns `(X_train, X_test, y_train, y_test)`.
        make_model: Returns a new model.
        optimizer: A key of `robustness.OPTIMIZERS`.
        loss: Called as `loss(output, y)`; or, if `is_step`, as `loss(model, (X, y))`.
        passes_loss: `initialize` receives the loss. Otherwise it infers one.
        is_step: `loss` is passed as `compute_loss=`.
        has_warmup: 10% warmup precedes the linear decay of the learning rate.
    """

    load_data: Callable
    make_model: Callable
    optimizer: str
    loss: Callable
    passes_loss: bool = False
    is_step: bool = False
    has_warmup: bool = True


class Lambda(nn.Module):
    """A module built from `function(module, x)` and named submodules."""

    def __init__(self, function, **submodules):
        super().__init__()
        self.function = function
        for name, submodule in submodules.items():
            self.add_module(name, submodule)

    def forward(self, x):
        return self.function(self, x)


def make_mlp(*sizes, activation=nn.ReLU, norm=nn.Identity, dropout=0.0):
    """Build a network with layers of `sizes`, each followed by `norm`, `activation`, `dropout`."""
    layers = []
    for in_features, out_features in pairwise(sizes[:-1]):
        layers += [nn.Linear(in_features, out_features), norm(out_features), activation()]
        layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


def make_residual_mlp(in_features, out_features):
    def make_block():
        branch = nn.Sequential(nn.LayerNorm(64), make_mlp(64, 128, 64, activation=nn.GELU))
        return Lambda(lambda module, x: x + module.branch(x), branch=branch)

    blocks = [make_block() for _ in range(2)]
    return nn.Sequential(nn.Linear(in_features, 64), *blocks, nn.Linear(64, out_features))


def make_cnn(norm=nn.Identity):
    return nn.Sequential(
        *(nn.Conv2d(1, 12, 3), norm(12), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(12, 24, 3), norm(24), nn.ReLU(), nn.Flatten()),
        make_mlp(24 * 16, 48, 10),
    )


def make_denoiser():
    return nn.Sequential(
        *(nn.Conv2d(1, 12, 4, 2, 1), nn.ReLU(), nn.Conv2d(12, 12, 3, padding=1), nn.ReLU()),
        nn.ConvTranspose2d(12, 1, 4, 2, 1),
    )


def make_transformer():
    return Lambda(
        lambda m, x: m.head(m.encoder(m.rows(x.reshape(-1, 7, 28)) + m.positions.weight).mean(1)),
        rows=nn.Linear(28, 32),
        positions=nn.Embedding(7, 32),
        encoder=nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True),
        head=nn.Linear(32, 10),
    )


def make_sine_network():
    model = make_mlp(2, 64, 64, 1, activation=lambda: Lambda(lambda _, x: torch.sin(30 * x)))
    for layer, bound in zip(model[::3], (0.5, 0.0102, 0.0102), strict=True):
        nn.init.uniform_(layer.weight, -bound, bound)
    return model


def make_gaussian_network():
    return make_mlp(2, 64, 64, 1, activation=lambda: Lambda(lambda _, x: (-25 * x**2).exp()))


def make_two_towers():
    return Lambda(
        lambda m, x: (m.left(x[:, :16]) * m.right(x[:, 16:])).sum(1),
        left=make_mlp(16, 64, 16),
        right=make_mlp(16, 64, 16),
    )


def make_recommender():
    return Lambda(
        lambda m, x: m.mlp(torch.cat([m.users(x[:, 0]), m.items(x[:, 1])], 1)),
        users=nn.Embedding(100, 16),
        items=nn.Embedding(100, 16),
        mlp=make_mlp(32, 64, 1),
    )


def make_two_heads(in_features, first_size, second_size):
    return Lambda(
        lambda m, x: (m.first(features := m.backbone(x)), m.second(features)),
        backbone=make_mlp(in_features, 64, 64, 1)[:-1],
        first=nn.Linear(64, first_size),
        second=nn.Linear(64, second_size),
    )


def make_variational_autoencoder():
    return nn.ModuleDict({"encoder": make_two_heads(196, 8, 8), "decoder": make_mlp(8, 64, 196)})


def make_bag_of_words():
    return nn.Sequential(nn.EmbeddingBag(data.VOCABULARY_SIZE, 16, padding_idx=0), nn.Linear(16, 2))


def apply_he_initialization(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def compute_focal_loss(logits, labels):
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def compute_quantile_loss(output, target):
    levels = torch.tensor([0.1, 0.5, 0.9])
    return torch.maximum(levels * (target - output), (levels - 1) * (target - output)).mean()


def compute_gaussian_loss(outputs, target):
    variance = functional.softplus(outputs[1]) + 1e-3
    return functional.gaussian_nll_loss(outputs[0], target, variance, full=True)


def compute_multitask_loss(outputs, target):
    classes = torch.bucketize(target[:, 0].contiguous(), torch.tensor([-0.5, 0.5]))
    return functional.cross_entropy(outputs[0], classes) + functional.mse_loss(outputs[1], target)


def compute_contrastive_loss(model, batch):
    X = batch[0][: len(batch[0]) // 32 * 32] if len(batch[0]) > 32 else batch[0]
    group_size = min(len(X), 32)
    first, second = (
        functional.normalize(model(X + torch.randn_like(X))).unflatten(0, (-1, group_size))
        for _ in range(2)
    )
    return -(first @ second.mT / 0.2).log_softmax(2).diagonal(dim1=1, dim2=2).mean()


def compute_poisson_equation_loss(model, batch):
    points = batch[0].detach().requires_grad_()
    with torch.enable_grad():
        (slopes,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        laplacian = sum(
            torch.autograd.grad(slopes[:, axis].sum(), points, create_graph=True)[0][:, axis]
            for axis in range(2)
        )
    source = 2 * math.pi**2 * torch.sin(math.pi * batch[0]).prod(1)
    x, y = batch[0].detach().T
    boundary = torch.cat([torch.stack([x.round(), y], 1), torch.stack([x, y.round()], 1)])
    return (laplacian + source).square().mean() + 100 * model(boundary).square().mean()


def compute_evidence_bound(model, batch):
    X = batch[0].flatten(1)
    mean, log_variance = model["encoder"](X)
    latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
    divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1) / 2
    return ((model["decoder"](latent) - X).square().sum(1) + divergence).mean()


def compute_diffusion_loss(model, batch):
    X = batch[0]
    time = torch.rand(len(X), 1)
    noise = torch.randn_like(X)
    noisy = (1 - time).sqrt() * X + time.sqrt() * noise
    return functional.mse_loss(model(torch.cat([noisy, time], 1)), noise)


def compute_mixup_loss(model, batch):
    X, y = batch
    order = torch.randperm(len(X))
    logits = model(0.8 * X + 0.2 * X[order])
    return 0.8 * cross_entropy(logits, y) + 0.2 * cross_entropy(logits, y[order])


def load(name):
    """Return a loader of the standardized table `name`."""
    return partial(data.load_encoded_table, name)


def mlp(*sizes, **options):
    """Return a factory for `make_mlp` with `sizes` and `options`."""
    return partial(make_mlp, *sizes, **options)


cross_entropy = functional.cross_entropy
mse = functional.mse_loss
poisson = nn.PoissonNLLLoss(full=True)
WithLoss = partial(Setup, passes_loss=True)
Step = partial(Setup, passes_loss=True, is_step=True)
load_flat_images = transform_data(load_small_images, lambda X: X.reshape(len(X), -1))
load_counts = transform_data(load("friedman"), targets=sources.sample_counts)

DEVELOPMENT_SETUPS = {
    "MLP, SGD": Setup(load("letter"), mlp(16, 128, 128, 26), "sgd", cross_entropy),
    "regression MLP, SGD": Setup(load("friedman"), mlp(10, 128, 128, 1), "sgd", mse),
    "deep MLP, SGD, no warmup": Setup(
        load("satimage"), mlp(36, *[48] * 5, 6), "sgd", cross_entropy, has_warmup=False
    ),
    "tanh regression, plain SGD": Setup(
        load("california"), mlp(8, 64, 64, 1, activation=nn.Tanh), "plain sgd", mse
    ),
    "residual MLP, SGD": Setup(load("diamonds"), partial(make_residual_mlp, 26, 1), "sgd", mse),
    "BatchNorm, dropout, Adam": Setup(
        load("letter"), mlp(16, 96, 96, 26, norm=nn.BatchNorm1d, dropout=0.1), "adam", cross_entropy
    ),
    "small table, AdamW": Setup(load("digits"), mlp(64, 64, 10), "adamw", cross_entropy),
    "CNN, SGD": Setup(load_small_images, make_cnn, "sgd", cross_entropy),
    "transformer, AdamW": Setup(load_small_images, make_transformer, "adamw", cross_entropy),
    "GRU, SGD": Setup(
        sources.make_forecasts, partial(models.RecurrentClassifier, nn.GRU, 1, 16, 1), "sgd", mse
    ),
    "plain RNN, SGD": Setup(
        transform_data(load_small_images, lambda X: X[:, 0]),
        partial(models.RecurrentClassifier, nn.RNN, 14, 32, 10),
        "sgd",
        cross_entropy,
    ),
    "embeddings, Adam": Setup(sources.make_ratings, make_recommender, "adam", mse),
    "raw features, Adam": Setup(
        partial(load_raw_table, "california"), mlp(8, 64, 64, 1), "adam", mse
    ),
    "raw pixels, SGD": Setup(
        partial(load_raw_table, "satimage"), mlp(36, 64, 64, 6), "sgd", cross_entropy
    ),
    "raw targets, Adam": Setup(
        transform_data(load("friedman"), targets=lambda y: 300 * y + 1000),
        mlp(10, 64, 64, 1),
        "adam",
        mse,
    ),
    "nearly zero columns, AdamW": Setup(
        sources.make_basis_expansion, mlp(25, 64, 64, 1), "adamw", mse
    ),
    "target outliers, Huber not passed": Setup(
        transform_data(load("friedman"), training_targets=sources.add_outliers),
        mlp(10, 64, 64, 1),
        "adamw",
        nn.HuberLoss(),
    ),
    "sine network, Adam": Setup(sources.make_image_coordinates, make_sine_network, "adam", mse),
    "Poisson, SGD": WithLoss(load_counts, mlp(10, 64, 64, 1), "sgd", poisson),
    "quantiles, Adam": WithLoss(
        load("california"), mlp(8, 64, 64, 3), "adam", compute_quantile_loss
    ),
    "class weights, SGD": WithLoss(
        load("satimage"),
        mlp(36, 64, 64, 6, activation=nn.GELU),
        "sgd",
        nn.CrossEntropyLoss(torch.tensor([1.0, 1, 5, 1, 3, 1])),
    ),
    "two heads, AdamW": WithLoss(
        load("california"), partial(make_two_heads, 8, 3, 1), "adamw", compute_multitask_loss
    ),
    "two towers, Adam": WithLoss(
        sources.load_letter_pairs, make_two_towers, "adam", nn.BCEWithLogitsLoss()
    ),
    "contrastive, SGD": Step(load("digits"), mlp(64, 96, 16), "sgd", compute_contrastive_loss),
    "physics-informed, Adam": Step(
        sources.make_unit_square,
        mlp(2, 32, 32, 1, activation=nn.Tanh),
        "adam",
        compute_poisson_equation_loss,
    ),
}
# These were not run until the defaults had been tuned on the others.
HELD_OUT_SETUPS = {
    "He-initialized MLP, Nesterov": Setup(
        load_flat_images,
        lambda: apply_he_initialization(make_mlp(196, 128, 64, 10)),
        "nesterov",
        cross_entropy,
    ),
    "SiLU regression, SGD, no warmup": Setup(
        load("diamonds"), mlp(26, 64, 64, 64, 1, activation=nn.SiLU), "sgd", mse, has_warmup=False
    ),
    "BatchNorm CNN, Nesterov": Setup(
        load_small_images, partial(make_cnn, nn.BatchNorm2d), "nesterov", cross_entropy
    ),
    "denoiser, L1, Adam": WithLoss(
        sources.load_denoising_pairs, make_denoiser, "adam", nn.L1Loss()
    ),
    "LSTM, RMSprop": Setup(
        transform_data(load_small_images, lambda X: X[:, 0]),
        partial(models.RecurrentClassifier, nn.LSTM, 14, 32, 10),
        "rmsprop",
        cross_entropy,
    ),
    "bag of words, Adam": Setup(data.load_sms_token_ids, make_bag_of_words, "adam", cross_entropy),
    "feature outliers, Adam": Setup(
        transform_data(load("letter"), partial(sources.add_outliers, fraction=0.001)),
        mlp(16, 96, 96, 26, norm=nn.LayerNorm),
        "adam",
        cross_entropy,
    ),
    "Gaussian activation, Adam": Setup(
        sources.make_image_coordinates, make_gaussian_network, "adam", mse
    ),
    "counts, Poisson not passed": Setup(load_counts, mlp(10, 96, 1), "adam", poisson),
    "focal loss, SGD": WithLoss(load("segment"), mlp(19, 64, 64, 7), "sgd", compute_focal_loss),
    "pos_weight, AdamW": WithLoss(
        transform_data(
            load("letter"), targets=lambda y: (y[:, None] == np.arange(4)).astype(np.float32)
        ),
        partial(make_residual_mlp, 16, 4),
        "adamw",
        nn.BCEWithLogitsLoss(pos_weight=torch.tensor(10.0)),
    ),
    "mean and variance, Adam": WithLoss(
        load("california"), partial(make_two_heads, 8, 1, 1), "adam", compute_gaussian_loss
    ),
    "variational autoencoder, Adam": Step(
        load_small_images, make_variational_autoencoder, "adam", compute_evidence_bound
    ),
    "diffusion, AdamW": Step(
        load("satimage"), mlp(37, 96, 96, 36, activation=nn.SiLU), "adamw", compute_diffusion_loss
    ),
    "mixup, SGD": Step(load_flat_images, mlp(196, 96, 10, dropout=0.1), "sgd", compute_mixup_loss),
}
SETUPS = DEVELOPMENT_SETUPS | HELD_OUT_SETUPS
