"""The models and data sets of the time-to-target benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from benchmarks import data, models
from benchmarks.table_data import DEVELOPMENT_TABLES, REGRESSION_LOADERS


@dataclass(frozen=True)
class Case:
    """One model on one data set.

    Attributes:
        family: The group under which the case is summarized.
        load_data: Returns `(X_train, X_test, y_train, y_test)`.
        make_model: Returns a new model.
        max_steps: The largest training budget, B, in optimizer steps.
        is_held_out: Whether the architecture or the data set was excluded from tuning.
    """

    family: str
    load_data: Callable
    make_model: Callable
    max_steps: int
    is_held_out: bool = False


def make_table_mlp(table_name, hidden_sizes):
    """Build an MLP with `hidden_sizes` whose input and output sizes suit the table `table_name`."""
    X_train, _, y_train, _ = data.load_encoded_table(table_name)
    out_features = 1 if table_name in REGRESSION_LOADERS else int(y_train.max()) + 1
    return models.make_mlp(X_train.shape[1], *hidden_sizes, out_features)


_MAX_STEPS_BY_TABLE = {
    "letter": 1024,
    "satimage": 512,
    "california": 1024,
    "diamonds": 1024,
    "optdigits": 256,
    "segment": 512,
    "friedman": 512,
}

CASES = {
    **{
        f"{table_name} {architecture}": Case(
            family,
            partial(data.load_encoded_table, table_name),
            partial(make_table_mlp, table_name, hidden_sizes),
            max_steps,
            is_held_out=table_name not in DEVELOPMENT_TABLES,
        )
        for family, architecture, hidden_sizes in (
            ("shallow", "256-256", [256] * 2),
            ("deep", "10x96", [96] * 10),
        )
        for table_name, max_steps in _MAX_STEPS_BY_TABLE.items()
    },
    "fashion cnn": Case("images", data.load_images, models.make_cnn, max_steps=384),
    "fashion resnet": Case("images", data.load_images, models.make_resnet, max_steps=384),
    "fashion vit": Case("images", data.load_images, models.VisionTransformer, max_steps=384),
    "fashion separable": Case(
        "images", data.load_images, models.make_separable_cnn, max_steps=384, is_held_out=True
    ),
    "digits cnn": Case(
        "images",
        data.load_digit_images,
        partial(models.make_cnn, image_size=8),
        max_steps=192,
        is_held_out=True,
    ),
    "fashion rnn": Case(
        "sequences",
        data.load_image_sequences,
        partial(models.RecurrentClassifier, nn.RNN, 28, 64, 10),
        max_steps=512,
    ),
    "mnist1d gru": Case(
        "sequences",
        data.load_mnist1d,
        partial(models.RecurrentClassifier, nn.GRU, 1, 32, 10),
        max_steps=384,
    ),
    "fashion lstm": Case(
        "sequences",
        data.load_image_sequences,
        partial(models.RecurrentClassifier, nn.LSTM, 28, 64, 10),
        max_steps=384,
    ),
    "mnist1d stacked lstm": Case(
        "sequences",
        data.load_mnist1d,
        partial(models.RecurrentClassifier, nn.LSTM, 1, 32, 10, num_layers=2),
        max_steps=384,
        is_held_out=True,
    ),
    "sms gru": Case(
        "sequences",
        data.load_sms_token_ids,
        partial(models.RecurrentClassifier, nn.GRU, 32, 32, 2, data.VOCABULARY_SIZE),
        max_steps=128,
        is_held_out=True,
    ),
}
