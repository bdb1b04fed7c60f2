"""The module, trainer and loader that the Lightning tests share."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.integrations.support import make_network
from tests.support import clone_state, make_blobs

X, y = make_blobs()
BATCH_SIZE = 50


class RecordingClassifier(lightning.LightningModule):
    """Records the inputs of each training step, and the weights at the first step."""

    def __init__(self):
        super().__init__()
        self.net = make_network()
        self.training_inputs = []
        self.initial_state = None

    def forward(self, x):
        return self.net(x)

    def unpack_batch(self, batch):
        return batch

    def training_step(self, batch, _):
        inputs, targets = self.unpack_batch(batch)
        self.training_inputs.append(inputs.tolist())
        self.initial_state = self.initial_state or clone_state(self.net)
        return nn.functional.cross_entropy(self.net(inputs), targets)

    def validation_step(self, batch, _):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def make_trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(callbacks=list(callbacks), **defaults | options)


def make_loader(inputs=X, targets=y, **options):
    return DataLoader(TensorDataset(inputs, targets), BATCH_SIZE, **options)
