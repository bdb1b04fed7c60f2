"""Train a convolutional digit classifier with Lightning, with and without `HeadstartCallback`."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from headstart.integrations.lightning import HeadstartCallback

MAX_PIXEL_VALUE = 16
EPOCHS = 2


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 10),
        )

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch, _):
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def validation_step(self, batch, _):
        images, labels = batch
        self.log("accuracy", (self(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main():
    lightning.seed_everything(0)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / MAX_PIXEL_VALUE, dtype=torch.float32)
    dataset = TensorDataset(images, torch.tensor(digits.target))
    train_dataset, validation_dataset = random_split(dataset, [0.75, 0.25])
    train_loader = DataLoader(train_dataset, batch_size=64, shuffle=True)
    validation_loader = DataLoader(validation_dataset, batch_size=512)

    for name, callbacks in (("default initialization", []), ("headstart", [HeadstartCallback()])):
        trainer = lightning.Trainer(
            max_epochs=EPOCHS,
            devices=1,
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
        )
        trainer.fit(Classifier(), train_loader, validation_loader)
        print(f"{name}: accuracy {trainer.callback_metrics['accuracy']:.3f} after {EPOCHS} epochs")


if __name__ == "__main__":
    main()
