"""Test the Lightning callback with Lightning's own Trainer."""

import copy

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelPruning
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import headstart
from headstart.integrations.lightning import HeadstartCallback
from tests.integrations.lightning_support import (
    BATCH_SIZE,
    RecordingClassifier,
    X,
    make_loader,
    make_trainer,
    y,
)
from tests.integrations.support import (
    SingleUseDataset,
    compute_state_accuracy,
    make_network,
    run_script,
)
from tests.support import (
    assert_state_equal,
    clone_state,
    compute_accuracy,
    get_layer_statuses,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class ClassifierWithoutForward(RecordingClassifier):
    forward = lightning.LightningModule.forward


def test_matches_direct_call_and_ignores_validation_data():
    module = RecordingClassifier()
    expected_network = copy.deepcopy(module.net)

    def compute_loss(network, batch):
        return nn.functional.cross_entropy(network(batch[0]), batch[1])

    headstart.initialize(expected_network, make_loader(), compute_loss=compute_loss, seed=1)
    mislabeled_loader = make_loader(X, (y + 1) % 3)
    make_trainer(HeadstartCallback(seed=1)).fit(module, make_loader(), mislabeled_loader)
    assert_state_equal(expected_network, module.initial_state)
    assert compute_state_accuracy(module.initial_state) > 0.95


@pytest.mark.parametrize(
    "preprocess",
    [lambda x: x / 255, lambda x: x - 50, torch.neg],
    ids=["rescale", "shift", "negate"],
)
@pytest.mark.parametrize("uses_unpack", [False, True])
def test_follows_preprocessing_in_training_step(preprocess, uses_unpack):
    def unpack_batch(batch):
        return preprocess(batch[0]), batch[1]

    module = RecordingClassifier()
    module.unpack_batch = unpack_batch
    callback = HeadstartCallback(unpack=unpack_batch if uses_unpack else None)
    make_trainer(callback, max_steps=1).fit(module, make_loader())
    module.net.load_state_dict(module.initial_state)
    assert compute_accuracy(module.net(preprocess(X)), y) > 0.95
    assert not any(submodule._forward_pre_hooks for submodule in module.modules())


LOADER_FACTORIES = {
    "shuffled": lambda: make_loader(shuffle=True),
    "seeded": lambda: make_loader(shuffle=True, generator=torch.Generator().manual_seed(3)),
    "batch_sampler": lambda: DataLoader(
        TensorDataset(X, y), batch_sampler=torch.arange(len(X)).view(-1, BATCH_SIZE).tolist()
    ),
    "stream": lambda: DataLoader(SingleUseDataset(zip(X, y, strict=True)), BATCH_SIZE),
    # Lightning would interpret a bare list of batches as several loaders.
    "prebatched": lambda: DataLoader(list(make_loader()), batch_size=None),
    "iterator": lambda: iter(make_loader()),
}


@pytest.mark.parametrize("loader_name", LOADER_FACTORIES)
def test_training_batches_are_unchanged(loader_name):
    def train_module(*callbacks):
        torch.manual_seed(0)
        module = RecordingClassifier()
        make_trainer(*callbacks).fit(module, LOADER_FACTORIES[loader_name]())
        return module

    expected_inputs = train_module().training_inputs
    module = train_module(HeadstartCallback(max_rows=120))
    assert len(expected_inputs) >= 6
    assert module.training_inputs == expected_inputs
    assert compute_state_accuracy(module.initial_state) > 0.9


def test_initializes_each_new_module_once():
    callback = HeadstartCallback(method="ideal")
    module = RecordingClassifier()
    make_trainer(callback).fit(module, make_loader())
    first_report = callback.report
    trained_state = clone_state(module.net)

    module.initial_state = None
    make_trainer(callback).fit(module, make_loader())
    assert callback.report is first_report
    torch.testing.assert_close(module.initial_state, trained_state, rtol=0, atol=0)

    make_trainer(callback).fit(RecordingClassifier(), make_loader())
    assert callback.report is not first_report


def test_initializes_only_replaced_layer_of_trained_module():
    module = RecordingClassifier()
    make_trainer(HeadstartCallback(method="ideal")).fit(module, make_loader())
    module.net[2] = nn.Linear(16, 3)
    callback = HeadstartCallback()
    make_trainer(callback).fit(module, make_loader())
    assert get_layer_statuses(callback.report) == {"net.0": "kept", "net.2": "fitted"}


def test_checkpoint_weights_are_preserved(tmp_path):
    checkpoint_path = tmp_path / "last.ckpt"
    saved_module = RecordingClassifier()
    trainer = make_trainer(max_epochs=20)
    trainer.fit(saved_module, make_loader())
    trainer.save_checkpoint(checkpoint_path)

    resumed_module = RecordingClassifier()
    callback = HeadstartCallback(overwrite=True)
    trainer = make_trainer(callback, max_epochs=21)
    trainer.fit(resumed_module, make_loader(), ckpt_path=checkpoint_path)
    assert callback.report is None
    assert_state_equal(saved_module.net, resumed_module.initial_state)

    # Here the trainer has no record of earlier training, so only pretrained detection applies.
    loaded_module = RecordingClassifier.load_from_checkpoint(checkpoint_path)
    make_trainer(HeadstartCallback()).fit(loaded_module, make_loader())
    assert_state_equal(saved_module.net, loaded_module.initial_state)


@pytest.mark.parametrize("max_steps", [-1, 3], ids=["max_epochs", "max_steps"])
@pytest.mark.parametrize("uses_tuner", [True, False], ids=["tuner", "callback"])
def test_initializes_after_lr_find(tmp_path, uses_tuner, max_steps):
    module = RecordingClassifier()
    callback = HeadstartCallback()
    finder = LearningRateFinder(num_training_steps=3, update_attr=False)
    callbacks = [callback] if uses_tuner else [finder, callback]
    trainer = make_trainer(*callbacks, default_root_dir=tmp_path, max_steps=max_steps)
    if uses_tuner:
        Tuner(trainer).lr_find(module, make_loader(), num_training=3, update_attr=False)
    trainer.fit(module, make_loader())
    assert set(get_layer_statuses(callback.report).values()) == {"fitted"}
    assert compute_accuracy(module.net(X), y) > 0.95


def test_pruning_rewinds_to_new_initial_weights():
    module = RecordingClassifier()
    pruning = ModelPruning("l1_unstructured", amount=0.1, make_pruning_permanent=False)
    make_trainer(pruning, HeadstartCallback(), max_epochs=1).fit(module, make_loader())
    assert compute_state_accuracy(module.initial_state) > 0.95
    for index in (0, 2):
        # Older versions rewind `weight`, and newer ones `weight_orig`.
        weights = (module.net[index].weight, module.net[index].weight_orig)
        assert any(map(module.initial_state[f"{index}.weight"].equal, weights))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "ideal"},
        {"method": "head"},
        {"task": "classification", "head": "net.2"},
        {"forward": "net"},
        {"unpack": tuple},
        {"loss": nn.CrossEntropyLoss()},
        {
            "compute_loss": lambda module, batch: nn.CrossEntropyLoss()(
                module.net(batch[0]), batch[1]
            )
        },
    ],
    ids=lambda options: "-".join(options),
)
def test_initializes_module_without_forward(options):
    module = ClassifierWithoutForward()
    make_trainer(HeadstartCallback(**options), max_steps=1).fit(module, make_loader())
    assert compute_state_accuracy(module.initial_state) > 0.95


def test_unpack_requires_forward_option_for_several_submodules_without_forward():
    module = ClassifierWithoutForward()
    module.critic = nn.Linear(3, 1)
    with pytest.raises(ValueError, match='forward="net"'):
        make_trainer(HeadstartCallback(unpack=tuple)).fit(module, make_loader())
    make_trainer(HeadstartCallback(unpack=tuple, forward="net")).fit(module, make_loader())
    assert compute_state_accuracy(module.initial_state) > 0.95


@pytest.mark.parametrize("uses_unpack", [False, True])
@pytest.mark.parametrize("batch_source", ["dict_samples", "dict_of_loaders"])
def test_supports_dict_batches_without_labels_key(batch_source, uses_unpack):
    if batch_source == "dict_samples":
        samples = [{"image": x, "target": label} for x, label in zip(X, y, strict=True)]
        loader = DataLoader(samples, BATCH_SIZE)
    else:
        loader = {"image": DataLoader(X, BATCH_SIZE), "target": DataLoader(y, BATCH_SIZE)}
    module = RecordingClassifier()
    module.unpack_batch = lambda batch: (batch["image"], batch["target"])
    callback = HeadstartCallback(unpack=module.unpack_batch if uses_unpack else None)
    make_trainer(callback).fit(module, loader)
    assert compute_state_accuracy(module.initial_state) > 0.95
    assert len(module.training_inputs) == 12


def test_applies_batch_transfer_hooks_of_data_module():
    class DataModule(lightning.LightningDataModule):
        def train_dataloader(self):
            return make_loader(100 - X, y)

        def on_after_batch_transfer(self, batch, _):
            return 100 - batch[0], batch[1]

    module = RecordingClassifier()
    make_trainer(HeadstartCallback()).fit(module, DataModule())
    assert compute_state_accuracy(module.initial_state) > 0.95


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_supports_precision(precision):
    module = RecordingClassifier()
    make_trainer(HeadstartCallback(), precision=precision).fit(module, make_loader())
    assert compute_state_accuracy(module.initial_state) > 0.95


def test_logs_report_metrics(tmp_path):
    callback = HeadstartCallback()
    logger = CSVLogger(tmp_path, name="", version="")
    make_trainer(callback, logger=logger).fit(RecordingClassifier(), make_loader())
    metrics_text = (tmp_path / "metrics.csv").read_text()
    assert "headstart/loss_after" in metrics_text
    assert str(callback.report.loss_after) in metrics_text


def test_supports_pytorch_lightning_package():
    class Module(pytorch_lightning.LightningModule):
        def training_step(self, batch, _):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    module = Module()
    module.net = make_network()
    trainer = pytorch_lightning.Trainer(
        accelerator="cpu", max_steps=1, barebones=True, callbacks=[HeadstartCallback()]
    )
    trainer.fit(module, make_loader())
    assert compute_accuracy(module.net(X), y) > 0.95


@pytest.mark.slow
def test_ddp_ranks_have_identical_weights(tmp_path):
    run_script(__file__, working_directory=tmp_path)
    rank_0_states = torch.load(tmp_path / "0.pt")
    rank_1_states = torch.load(tmp_path / "1.pt")
    torch.testing.assert_close(rank_0_states, rank_1_states, rtol=0, atol=0)
    assert compute_state_accuracy(rank_0_states["initial"]) > 0.95


class CommunicatingClassifier(RecordingClassifier):
    """Has collective calls in its step, which would wait forever on a single rank."""

    def unpack_batch(self, batch):
        self.log("row_count", float(len(batch[0])), sync_dist=True)
        assert torch.equal(self.all_gather(batch[1])[self.global_rank], batch[1])
        torch.distributed.barrier()
        return batch


def run_ddp_worker():
    """Train on this rank's shard, and save the initial and final weights as `<rank>.pt`."""
    # In this order, rank 0 receives only classes 0 and 1, and rank 1 only classes 1 and 2.
    row_indices = y.argsort().view(2, -1).T.flatten()
    module = CommunicatingClassifier()
    trainer = make_trainer(
        HeadstartCallback(), strategy="ddp", devices=2, use_distributed_sampler=False
    )
    sampler = range(trainer.global_rank, len(X), 2)
    trainer.fit(module, make_loader(X[row_indices], y[row_indices], sampler=sampler))
    states = {"initial": module.initial_state, "final": clone_state(module.net)}
    torch.save(states, f"{trainer.global_rank}.pt")


if __name__ == "__main__":
    run_ddp_worker()
