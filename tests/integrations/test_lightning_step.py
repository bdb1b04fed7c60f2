"""Test that the Lightning callback fits the loss of `training_step`, without its side effects."""

import copy
import logging
from collections import deque

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from headstart.integrations.lightning import HeadstartCallback
from tests.integrations.lightning_support import (
    RecordingClassifier,
    X,
    make_loader,
    make_trainer,
    y,
)
from tests.integrations.support import compute_state_accuracy, make_network
from tests.support import assert_state_equal, clone_state, compute_accuracy, get_layer_statuses

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
global_batch_indices = []


def fit_module(module, loader=None, *callbacks, **options):
    """Train for one step with the callback, and return its report."""
    callback = HeadstartCallback(seed=0, **options)
    make_trainer(callback, *callbacks, max_steps=1).fit(module, loader or make_loader())
    return callback.report


def test_follows_standardization_of_targets():
    class Regressor(RecordingClassifier):
        def training_step(self, batch, _):
            return {"loss": functional.mse_loss(self.net(batch[0]), (batch[1] - 1e5) / 5e4)}

    standardized = X[:, :3] / X[:, :3].std()
    module = Regressor()
    fit_module(module, make_loader(X, 5e4 * standardized + 1e5))
    assert functional.mse_loss(module.net(X), standardized) < 0.2


class TransferHookClassifier(RecordingClassifier):
    def on_after_batch_transfer(self, batch, _):
        return (-batch[0] if self.training else batch[0]), batch[1]


class BatchStartClassifier(RecordingClassifier):
    def on_train_batch_start(self, batch, _):
        batch[0].neg_()


class EpochStartClassifier(RecordingClassifier):
    sign = 1

    def on_train_epoch_start(self):
        self.sign = -1

    def unpack_batch(self, batch):
        return self.sign * batch[0], batch[1]


@pytest.mark.parametrize(
    ("module_class", "options"),
    [
        (TransferHookClassifier, {}),
        (TransferHookClassifier, {"unpack": tuple}),
        (BatchStartClassifier, {}),
        (EpochStartClassifier, {}),
    ],
)
def test_follows_hooks_that_precede_step(module_class, options):
    module = module_class()
    fit_module(module, make_loader(-X, y), **options)
    assert compute_state_accuracy(module.initial_state) > 0.95


def test_step_may_depend_on_hook_of_later_callback():
    class SignSetter(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.sign = -1

    class Module(RecordingClassifier):
        unpack_batch = EpochStartClassifier.unpack_batch

    module = Module()
    fit_module(module, make_loader(-X, y), SignSetter())
    assert compute_state_accuracy(module.initial_state) > 0.95


def test_later_callback_copies_new_weights_when_training_starts():
    class WeightCopier(lightning.Callback):
        def on_train_start(self, trainer, module):
            self.state = clone_state(module.net)

    copier = WeightCopier()
    fit_module(RecordingClassifier(), None, copier)
    assert compute_state_accuracy(copier.state) > 0.95


def test_error_in_step_is_raised_and_restores_module():
    class Module(RecordingClassifier):
        def training_step(self, batch, batch_index):
            super().training_step(batch, batch_index)
            raise ValueError("invalid batch")

    module = Module()
    expected_state = clone_state(module)
    with pytest.raises(ValueError, match="invalid batch"):
        fit_module(module)
    assert_state_equal(module, expected_state)
    assert module.training_inputs == []
    assert "log" not in vars(module)


@pytest.mark.parametrize("is_skipped_by_loader", [False, True])
def test_supports_skipped_batches(is_skipped_by_loader):
    class Module(RecordingClassifier):
        def training_step(self, batch, batch_index):
            return super().training_step(batch, batch_index) if batch[1][0] == 0 else None

    # Some of the batches begin with class 0, and all differ in size, so none are merged.
    batches = list(zip(X.split([*range(19, 31), 6]), y.split([*range(19, 31), 6]), strict=True))
    if is_skipped_by_loader:
        batches = [batch if batch[1][0] == 0 else None for batch in batches]
    module = Module()
    fit_module(module, DataLoader(batches, batch_size=None))
    assert compute_state_accuracy(module.initial_state) > 0.9


@pytest.mark.parametrize("batches_per_step", [1, 2])
def test_supports_dataloader_iter(batches_per_step):
    class Module(RecordingClassifier):
        def training_step(self, dataloader_iter):
            batches = [next(dataloader_iter)[0] for _ in range(batches_per_step)]
            return super().training_step(
                [torch.cat(parts) for parts in zip(*batches, strict=True)], 0
            )

    module = Module()
    make_trainer(HeadstartCallback(), max_epochs=1).fit(module, make_loader())
    assert compute_state_accuracy(module.initial_state) > 0.95
    assert [row for batch in module.training_inputs for row in batch] == X.tolist()


class ManualClassifier(RecordingClassifier):
    """Calls `update_weights(module, compute_loss)` in each step."""

    def __init__(self, update_weights):
        super().__init__()
        self.automatic_optimization = False
        self.update_weights = update_weights

    def training_step(self, batch, batch_index):
        self.update_weights(
            self, lambda: RecordingClassifier.training_step(self, batch, batch_index)
        )
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def update_with_clipping(module, compute_loss):
    optimizer = module.optimizers()
    optimizer.zero_grad()
    module.manual_backward(compute_loss())
    module.clip_gradients(optimizer, 1.0)
    optimizer.step()
    module.net[0].weight.data.clamp_(-10, 10)


def update_with_closure(module, compute_loss):
    module.optimizers().step(closure=lambda: module.manual_backward(compute_loss()))


def update_with_raw_optimizer(module, compute_loss):
    compute_loss().backward()
    module.optimizers(use_pl_optimizer=False).step()


def update_with_perturbed_weights(module, compute_loss):
    module.manual_backward(compute_loss())
    with torch.no_grad():
        module.net[2].bias += 1
        module.net[0].weight += 1e-3 * module.net[0].weight.grad
    module.manual_backward(compute_loss())
    module.optimizers().step()


def update_with_accumulation(module, compute_loss):
    for _ in range(3):
        module.manual_backward(compute_loss())
    module.optimizers().step()


@pytest.mark.parametrize(
    "update_weights",
    [
        update_with_clipping,
        update_with_closure,
        update_with_raw_optimizer,
        update_with_perturbed_weights,
        update_with_accumulation,
    ],
)
def test_manual_optimization_gives_same_weights_as_automatic(update_weights):
    module = ManualClassifier(update_weights)
    expected_module = RecordingClassifier()
    expected_module.load_state_dict(module.state_dict())
    fit_module(expected_module)
    make_trainer(HeadstartCallback(seed=0), max_epochs=1).fit(module, make_loader())
    torch.testing.assert_close(module.initial_state, expected_module.initial_state)
    assert compute_state_accuracy(module.initial_state) > 0.95
    assert module.lr_schedulers().last_epoch == 6
    assert {float(state["step"]) for state in module.optimizers().state.values()} == {6}


class TwoOptimizerModule(lightning.LightningModule):
    def __init__(self, first, second, compute_losses):
        super().__init__()
        self.automatic_optimization = False
        self.networks = nn.ModuleList([first, second])
        self.compute_losses = compute_losses

    def training_step(self, batch):
        losses = self.compute_losses(*self.networks, *batch)
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            self.manual_backward(next(losses))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(network.parameters(), 0.0) for network in self.networks]


def test_fits_independent_networks_with_their_own_optimizers():
    def compute_losses(first, second, inputs, labels):
        yield functional.cross_entropy(first(inputs), labels)
        yield functional.cross_entropy(second(-inputs), labels)

    first, second = make_network(), make_network()
    fit_module(TwoOptimizerModule(first, second, compute_losses))
    assert compute_accuracy(first(X), y) > 0.95
    assert compute_accuracy(second(-X), y) > 0.95


def test_keeps_adversarial_networks_and_warns():
    def compute_losses(generator, critic, inputs, _):
        yield -critic(generator(torch.randn_like(inputs))).mean()
        yield critic(generator(torch.randn_like(inputs)).detach()).mean() - critic(inputs).mean()

    networks = make_network(out_features=6), make_network(out_features=1)
    module = TwoOptimizerModule(*networks, compute_losses)
    expected_state = clone_state(module)
    with pytest.raises(ValueError, match="adversarial"):
        fit_module(module, strict=True)
    with pytest.warns(UserWarning, match="adversarial.*compute_loss="):
        assert fit_module(module) is None
    assert_state_equal(module, expected_state)


@pytest.mark.parametrize("assigns_data", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_moving_average_of_weights_is_unchanged(assigns_data, is_frozen):
    class Module(RecordingClassifier):
        def __init__(self):
            super().__init__()
            self.net = make_network(hidden_features=64)
            self.teacher = copy.deepcopy(self.net).requires_grad_(not is_frozen)

        def training_step(self, batch, batch_index):
            self.initial_teacher_state = clone_state(self.teacher)
            pairs = zip(self.teacher.parameters(), self.net.parameters(), strict=True)
            for average, parameter in pairs:
                if assigns_data:
                    average.data = 0.9 * average.data + 0.1 * parameter.data
                else:
                    average.data.lerp_(parameter.data, 0.1)
            with torch.no_grad():
                self.teacher(batch[0])
            return super().training_step(batch, batch_index)

    module = Module()
    expected_state = clone_state(module.teacher)
    statuses = get_layer_statuses(fit_module(module))
    torch.testing.assert_close(module.initial_teacher_state, expected_state, rtol=0, atol=0)
    assert statuses["net.2"] == "fitted"
    assert statuses["teacher.2"] != "fitted"


def test_views_of_weights_do_not_undo_initialization():
    module = RecordingClassifier()
    module.views = [module.state_dict(), module.net[2].weight.detach().numpy()[:2]]
    fit_module(module)
    assert compute_state_accuracy(module.initial_state) > 0.95


def test_fits_batch_norm_statistics_and_lazy_layers():
    module = RecordingClassifier()
    module.initial_state = "not recorded, because lazy parameters cannot be copied"
    module.net = nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d(), nn.ReLU(), nn.Linear(16, 3))
    fit_module(module, make_loader(X + 20, y))
    assert module.net[0].in_features == 6
    assert compute_accuracy(module.net.eval()(X + 20), y) > 0.95


class Meter:
    def __init__(self):
        self.total = 0
        self.recent_values = deque(maxlen=4)


class StatefulClassifier(RecordingClassifier):
    """Changes every kind of state in its step. None of it depends on the weights."""

    def __init__(self):
        super().__init__()
        self.step_count = 0
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.metrics = torchmetrics.MetricCollection({"labels": torchmetrics.CatMetric()})
        self.meters = {"labels": Meter()}
        self.class_counts = np.zeros(3)
        self.label_sum = torch.zeros(())
        self.seen_indices = set()
        self.generator = torch.Generator().manual_seed(0)
        self.register_buffer("queue", torch.zeros(100_000))

    def on_train_epoch_start(self):
        self.noise = []

    def training_step(self, batch, batch_index):
        labels = batch[1]
        self.step_count += 1
        self.accuracy(labels.roll(batch_index), labels)
        self.metrics.update(labels)
        self.meters["labels"].total += len(labels)
        self.meters["labels"].recent_values.append(batch_index)
        self.class_counts += np.bincount(labels, minlength=3)
        self.label_sum += labels.sum()
        self.seen_indices.add(self.step_count)
        self.noise.append(torch.rand(2, generator=self.generator).tolist() + torch.rand(2).tolist())
        self.queue[self.step_count] += 1
        global_batch_indices.append(batch_index)
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log_dict({"step_count": float(self.step_count)}, on_epoch=True)
        self.logger.log_metrics({"direct": batch_index}, self.global_step)
        print("printed", batch_index)
        logging.getLogger(__name__).info("logged")
        return super().training_step(batch, batch_index)


def test_step_has_no_side_effects(tmp_path, capsys, caplog):
    caplog.set_level(logging.INFO, __name__)

    def record_training(*callbacks):
        torch.manual_seed(0)
        global_batch_indices.clear()
        caplog.clear()
        module = StatefulClassifier()
        logger = CSVLogger(tmp_path, flush_logs_every_n_steps=1000)
        logger.save = logger.finalize = lambda *_: None
        trainer = make_trainer(*callbacks, logger=logger, max_epochs=1, log_every_n_steps=1)
        trainer.fit(module, make_loader(shuffle=True))
        return {
            "attributes": sorted(vars(module)),
            "logs": [row for row in logger.experiment.metrics if "headstart/seconds" not in row],
            "callback_metrics": {key: float(v) for key, v in trainer.callback_metrics.items()},
            "labels": module.metrics.compute()["labels"].tolist(),
            "meter": vars(module.meters["labels"]),
            "counts": [module.step_count, *module.class_counts, float(module.label_sum)],
            "seen_indices": module.seen_indices,
            "noise": module.noise,
            "queue": module.queue[:100].tolist(),
            "global_list": global_batch_indices.copy(),
            "lr": trainer.optimizers[0].param_groups[0]["lr"],
            "printed_count": capsys.readouterr().out.count("printed"),
            "logged_count": caplog.messages.count("logged"),
        }

    expected = record_training()
    callback = HeadstartCallback()
    assert record_training(callback) == expected
    assert expected["printed_count"] == expected["logged_count"] == 6
    assert callback.report.loss_after < 0.5 * callback.report.loss_before
