"""Test the skorch callback with skorch's own estimators."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Callback, Checkpoint, Freezer, LoadInitState
from skorch.dataset import Dataset
from skorch.helper import predefined_split
from skorch.hf import AccelerateMixin
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import headstart
from headstart.integrations.skorch import HeadstartCallback
from tests.integrations.support import SingleUseDataset, compute_state_accuracy, make_network
from tests.models import LambdaModule, make_mlp
from tests.support import assert_state_equal, clone_state, get_layer_statuses, make_blobs

X, y = (tensor.numpy() for tensor in make_blobs())
BINARY_TARGETS = (y == 0).astype(np.float32)
BATCH_SIZE = 50
EVENT_KEY = "event_headstart"


class ScaledInputModule(nn.Module):
    def __init__(self, hidden_features=16):
        super().__init__()
        self.net = make_network(hidden_features)

    def forward(self, x, scale=1):
        return self.net(scale * x)


class RecordingClassifier(NeuralNetClassifier):
    """Records the targets of each training step, and the weights at the first step."""

    initial_state_ = None

    def train_step(self, batch, **fit_params):
        self.initial_state_ = self.initial_state_ or clone_state(self.module_.net)
        vars(self).setdefault("training_targets_", []).append(batch[1].tolist())
        return super().train_step(batch, **fit_params)


def make_classifier(*callbacks, **options):
    defaults = {"criterion": nn.CrossEntropyLoss, "max_epochs": 2, "verbose": 0}
    return RecordingClassifier(
        ScaledInputModule, callbacks=list(callbacks), batch_size=BATCH_SIZE, **defaults | options
    )


def make_initialize_only_net(net_class, module):
    """Return a net whose weights after `fit` are those that the callback set."""
    return net_class(module, callbacks=[HeadstartCallback()], lr=0.0, max_epochs=1)


def test_matches_direct_call_and_ignores_predefined_validation_data():
    mislabeled_split = predefined_split(Dataset(X, (y + 1) % 3))
    torch.manual_seed(0)
    net = make_classifier(HeadstartCallback(seed=1), train_split=mislabeled_split).fit(X, y)
    torch.manual_seed(0)
    expected_network = make_network()

    def compute_loss(network, batch):
        return nn.functional.cross_entropy(network(batch[0]), batch[1])

    loader = DataLoader(Dataset(X, y), BATCH_SIZE)
    headstart.initialize(expected_network, loader, compute_loss=compute_loss, seed=1)
    assert_state_equal(expected_network, net.initial_state_)


def test_ignores_rows_of_validation_split():
    def split_dataset(dataset, *_, **__):
        return Subset(dataset, range(100, 300)), Subset(dataset, range(100))

    X_with_nan = np.concatenate([X[:100] * np.nan, X[100:]])
    net = make_classifier(HeadstartCallback(), train_split=split_dataset).fit(X_with_nan, y)
    assert compute_state_accuracy(net.initial_state_) > 0.95


# Each factory returns the first argument of `fit` and the net's options.
INPUT_FACTORIES = {
    "array": lambda: (X, {"iterator_train__shuffle": True}),
    "dict": lambda: ({"x": X}, {}),
    "dataset": lambda: (TensorDataset(*make_blobs()), {"iterator_train__shuffle": True}),
    "stream": lambda: (
        SingleUseDataset(zip(X, y, strict=True)),
        {"train_split": None, "max_epochs": 1},
    ),
}


@pytest.mark.parametrize("input_name", INPUT_FACTORIES)
def test_training_batches_are_unchanged(input_name):
    def train_net(*callbacks):
        torch.manual_seed(0)
        inputs, options = INPUT_FACTORIES[input_name]()
        return make_classifier(*callbacks, **options).fit(inputs, y)

    expected_targets = train_net().training_targets_
    net = train_net(HeadstartCallback(max_rows=120))
    assert len(expected_targets) >= 6
    assert net.training_targets_ == expected_targets
    assert compute_state_accuracy(net.initial_state_) > 0.9


def test_initializes_each_new_module_once():
    net = make_classifier(HeadstartCallback()).fit(X, y).partial_fit(X, y)
    assert net.history[:, EVENT_KEY] == [True, False, False, False]

    net = pickle.loads(pickle.dumps(net)).partial_fit(X, y, epochs=1)
    assert not net.history[-1, EVENT_KEY]

    net.set_params(module__hidden_features=8).partial_fit(X, y)
    assert net.history[-2, EVENT_KEY]

    net.fit(X, y)
    assert net.history[:, EVENT_KEY] == [True, False]

    net.set_params(warm_start=True).fit(X, y)
    assert net.history[2:, EVENT_KEY] == [False, False]


def test_checkpoint_weights_are_preserved(tmp_path):
    checkpoint = Checkpoint(monitor=None, dirname=tmp_path)
    saved_net = make_classifier(checkpoint).fit(X, y)
    callback = HeadstartCallback(overwrite=True)
    resumed_net = make_classifier(callback, LoadInitState(checkpoint)).fit(X, y)
    assert callback.report is None
    assert_state_equal(saved_net.module_.net, resumed_net.initial_state_)


def test_keeps_layers_frozen_by_later_callback():
    callback = HeadstartCallback()
    make_classifier(callback, Freezer("net.0.*")).fit(X, y)
    assert get_layer_statuses(callback.report) == {"net.0": "kept", "net.2": "fitted"}


def test_passes_fit_params_to_module():
    net = make_classifier(HeadstartCallback(), train_split=None).fit(-X, y, scale=-1)
    assert compute_state_accuracy(net.initial_state_) > 0.95


def test_grid_search_sets_callback_options():
    net = make_classifier(("init", HeadstartCallback()), lr=0.0, max_epochs=1)
    search = GridSearchCV(net, {"callbacks__init__method": ["he", "auto"]}, cv=2).fit(X, y)
    assert search.best_params_ == {"callbacks__init__method": "auto"}
    assert search.best_score_ > 0.95


def test_initializes_softmax_classifier_and_prints_report(capsys):
    module = nn.Sequential(make_network(), nn.Softmax(-1))
    net = make_initialize_only_net(NeuralNetClassifier, module).fit(X, y)
    assert net.score(X, y) > 0.95
    assert str(net.callbacks[0].report) in capsys.readouterr().out


def test_initializes_binary_classifier():
    net = make_initialize_only_net(NeuralNetBinaryClassifier, make_network(out_features=1))
    assert net.fit(X, BINARY_TARGETS).score(X, BINARY_TARGETS) > 0.95


def test_regression_criterion_makes_binary_targets_continuous():
    net = make_initialize_only_net(NeuralNetRegressor, make_network(out_features=1))
    assert net.fit(X, BINARY_TARGETS[:, None]).score(X, BINARY_TARGETS) > 0.7


def test_fits_poisson_criterion():
    rates = np.exp(3 + X[:, :1] / 5)
    counts = np.random.default_rng(0).poisson(rates).astype(np.float32)
    net = make_initialize_only_net(
        partial(NeuralNet, criterion=nn.PoissonNLLLoss), make_network(out_features=1)
    )
    log_rate_errors = net.fit(X, counts).predict(X) - np.log(rates)
    assert log_rate_errors.std() < 0.5 * np.log(rates).std()
    assert abs(log_rate_errors.mean()) < 0.1


def test_follows_get_loss_of_module_with_auxiliary_output():
    def predict_and_reconstruct(module, x):
        hidden = module.encoder(x).relu()
        return module.head(hidden).softmax(-1), module.decoder(hidden)

    class Net(NeuralNetClassifier):
        def get_loss(self, outputs, targets, **options):
            return super().get_loss(outputs[0], targets, **options)

    layers = {"encoder": nn.Linear(6, 16), "head": nn.Linear(16, 3), "decoder": make_mlp(16, 8, 6)}
    net = make_initialize_only_net(Net, LambdaModule(predict_and_reconstruct, **layers))
    assert net.fit(X, y).score(X, y) > 0.95


def test_follows_overridden_train_step_single():
    class Net(RecordingClassifier):
        def train_step_single(self, batch, **fit_params):
            return super().train_step_single((-batch[0], batch[1]), **fit_params)

    net = Net(ScaledInputModule, criterion=nn.CrossEntropyLoss, callbacks=[HeadstartCallback()])
    assert compute_state_accuracy(net.fit(-X, y, epochs=1).initial_state_) > 0.95


def test_fits_autoencoder_without_targets():
    class Autoencoder(NeuralNet):
        def get_loss(self, reconstruction, _, X, training):
            return self.criterion_(reconstruction, X)

    net_class = partial(Autoencoder, criterion=nn.MSELoss)
    net = make_initialize_only_net(net_class, make_network(out_features=6)).fit(X)
    assert net.history[0, "valid_loss"] < 0.3 * X.var()


def test_step_has_no_side_effects():
    class GradientCounter(Callback):
        count = 0

        def on_grad_computed(self, net, **kwargs):
            self.count += 1

    class Net(RecordingClassifier):
        def initialize_module(self):
            self.monitor_ = nn.BatchNorm1d(6)
            return super().initialize_module()

        def get_loss(self, predictions, targets, X, training):
            self.monitor_(X)
            self.history.record_batch("target_sum", int(targets.sum()))
            vars(self).setdefault("row_counts_", []).append(len(targets))
            return super().get_loss(predictions, targets)

    def record_training(*callbacks):
        counter = GradientCounter()
        net = Net(
            ScaledInputModule,
            criterion=nn.CrossEntropyLoss,
            optimizer=torch.optim.Adam,
            callbacks=[counter, *callbacks],
        ).fit(X, y, epochs=1)
        return {
            "batches": [batch["target_sum"] for batch in net.history[0, "batches"]],
            "row_counts": net.row_counts_,
            "gradient_count": counter.count,
            "running_mean": net.monitor_.running_mean.tolist(),
            "optimizer_steps": [float(state["step"]) for state in net.optimizer_.state.values()],
        }

    assert record_training(HeadstartCallback()) == record_training()


def test_supports_accelerate():
    class Net(AccelerateMixin, RecordingClassifier):
        pass

    net = Net(
        ScaledInputModule,
        criterion=nn.CrossEntropyLoss,
        accelerator=Accelerator(cpu=True, gradient_accumulation_steps=3),
        callbacks=[HeadstartCallback()],
    ).fit(X, y, epochs=1)
    assert compute_state_accuracy(net.initial_state_) > 0.95
    assert net.accelerator.step == len(net.training_targets_) % 3


def test_threads_give_same_weights_as_sequential_fits():
    def fit_net(module):
        net = NeuralNetRegressor(module, callbacks=[HeadstartCallback(seed=0)], lr=0.0, verbose=0)
        return clone_state(net.set_params(train_split=None).fit(X, X[:, :3], epochs=1).module_)

    original_print = print
    modules = [make_network() for _ in range(4)]
    expected_states = list(map(fit_net, copy.deepcopy(modules)))
    with ThreadPoolExecutor(len(modules)) as pool:
        torch.testing.assert_close(list(pool.map(fit_net, modules)), expected_states)
    assert print is original_print
