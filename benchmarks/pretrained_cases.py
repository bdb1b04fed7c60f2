"""Pretrained checkpoints with a new classification head, and their data sets."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import transformers
from torch import nn

from benchmarks import data

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DINOV2 = "facebook/dinov2-small"
RESNET = "microsoft/resnet-18"

TRAIN_IMAGE_COUNT = 2560
TEST_IMAGE_COUNT = 2000
MAX_TOKEN_COUNT = 32


@dataclass(frozen=True)
class PretrainedCase:
    """One checkpoint on one data set.

    Attributes:
        checkpoint: The model's name on the Hugging Face Hub.
        load_data: Returns `(X_train, X_test, y_train, y_test)`. Each `X` is a dict of tensors.
        class_count: The number of outputs of the new head.
    """

    checkpoint: str
    load_data: Callable
    class_count: int

    def make_model(self):
        """Return a copy of the checkpoint whose head is reinitialized by the model's own rule."""
        model = copy.deepcopy(_load_checkpoint(self.checkpoint, self.class_count))
        head = get_head(model)
        if self.checkpoint == RESNET:
            head.reset_parameters()
        else:
            nn.init.normal_(head.weight, std=model.config.initializer_range)
        return model


def get_head(model):
    """Return the final `nn.Linear` of a Transformers classification model."""
    return model.classifier if isinstance(model.classifier, nn.Linear) else model.classifier[-1]


@cache
def _load_checkpoint(checkpoint, class_count):
    if checkpoint in (DINOV2, RESNET):
        model_class = transformers.AutoModelForImageClassification
    else:
        model_class = transformers.AutoModelForSequenceClassification
    return model_class.from_pretrained(
        checkpoint, num_labels=class_count, ignore_mismatched_sizes=True
    )


def load_resized_fashion_mnist(image_size):
    """Load Fashion-MNIST as `pixel_values` of shape `(count, 3, image_size, image_size)`."""
    X_train, X_test, y_train, y_test = data.load_images(
        train_count=TRAIN_IMAGE_COUNT, test_count=TEST_IMAGE_COUNT
    )

    def make_inputs(images):
        resized = nn.functional.interpolate(torch.tensor(images), image_size, mode="bilinear")
        return {"pixel_values": resized.expand(-1, 3, -1, -1)}

    return make_inputs(X_train), make_inputs(X_test), torch.tensor(y_train), torch.tensor(y_test)


def load_tokenized_sms(checkpoint):
    """Load the SMS messages, encoded by the tokenizer of `checkpoint`."""
    train_texts, test_texts, y_train, y_test = data.load_sms_texts()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    options = {"padding": True, "truncation": True, "max_length": MAX_TOKEN_COUNT}
    X_train = dict(tokenizer(train_texts, return_tensors="pt", **options))
    X_test = dict(tokenizer(test_texts, return_tensors="pt", **options))
    return X_train, X_test, torch.tensor(y_train), torch.tensor(y_test)


CASES = {
    "dinov2": PretrainedCase(DINOV2, partial(load_resized_fashion_mnist, 56), class_count=10),
    "resnet": PretrainedCase(RESNET, partial(load_resized_fashion_mnist, 64), class_count=10),
    "minilm": PretrainedCase(MINILM, partial(load_tokenized_sms, MINILM), class_count=2),
    "bert-tiny": PretrainedCase(BERT_TINY, partial(load_tokenized_sms, BERT_TINY), class_count=2),
}
