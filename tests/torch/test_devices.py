"""Non-default dtypes, a simulated device without float64, and a GPU if one is available."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, TensorDataset

import headstart
from tests import models
from tests.support import compute_accuracy, load_digit_tensors, make_blobs, make_sequences

MPS = torch.device("mps")
SYNCHRONIZING_OPS = {"item", "tolist", "cpu", "__float__", "__int__", "__bool__"}


def load_images():
    X, y = load_digit_tensors()
    return nn.functional.interpolate(X[:300].view(-1, 1, 8, 8), 28), y[:300]


def make_documents():
    y = torch.arange(200) % 3
    return (1 + 5 * y[:, None] + torch.randint(5, (200, 6))) * (torch.arange(6) < 3 + y[:, None]), y


ARCHITECTURES = {
    "dense": (lambda: models.make_mlp(6, 32, 32, 3), make_blobs),
    "wide": (lambda: models.make_mlp(6, 600, 3), make_blobs),
    "convolution": (models.make_resnet, load_images),
    "attention": (lambda: models.VisionTransformer(depth=1), load_images),
    "recurrent": (lambda: models.RecurrentClassifier(nn.LSTM, 6, 16, 3), make_sequences),
    "embedding": (
        lambda: models.RecurrentClassifier(nn.GRU, 8, 16, 3, vocabulary_size=16),
        make_documents,
    ),
}


class SimulatedDevice(TorchFunctionMode):
    """Make CPU tensors report the MPS device, and fail on operations that MPS would reject.

    It detects mixed devices and float64 results, and counts host-device synchronizations. It does
    not model which kernels a real device implements.
    """

    sync_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        # These operations take and return sequence lengths on the CPU.
        is_packing_op = name in ("_pack_padded_sequence", "_pad_packed_sequence")
        is_on_device = any(map(self.is_device_tensor, tensors))
        if name in ("device", "is_cpu") and is_on_device:
            return MPS if name == "device" else False
        assert not (is_on_device and name in ("numpy", "__array__")), "NumPy read a device tensor"
        self.sync_count += is_on_device and name in SYNCHRONIZING_OPS
        device_types = [
            argument.type
            for argument in (*args, kwargs.get("device"))
            if isinstance(argument, torch.device)
        ]
        if name == "cpu" or device_types:
            is_on_device = device_types == ["mps"]
        elif name == "to" and len(tensors) > 1:
            is_on_device = self.is_device_tensor(tensors[1])
        elif name in ("__getitem__", "__setitem__", "copy_"):
            assert name == "copy_" or self.is_device_tensor(tensors[0]) or not is_on_device, (
                "device index into a CPU tensor"
            )
            is_on_device = self.is_device_tensor(tensors[0])
        elif is_on_device and not is_packing_op and name not in ("gru", "lstm"):
            assert all(self.is_device_tensor(tensor) or not tensor.ndim for tensor in tensors), (
                f"{name} mixes devices"
            )
        args, kwargs = tree_map(
            lambda argument: "cpu" if self.is_mps_device(argument) else argument, (args, kwargs)
        )
        result = func(*args, **kwargs)
        if tensors and result is tensors[0] and self.is_device_tensor(result) != is_on_device:
            result = result.clone()
        outputs = tree_leaves(result[:1] if is_packing_op else result)
        for output in outputs if is_on_device else ():
            if isinstance(output, Tensor):
                assert output.dtype != torch.float64, f"{name} gives float64 on the device"
                output.on_device = True
        return result

    @staticmethod
    def is_device_tensor(tensor):
        return "on_device" in vars(tensor)

    @staticmethod
    def is_mps_device(argument):
        return isinstance(argument, torch.device) and argument.type == "mps"


@contextmanager
def simulate_device(model):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.on_device = True
    with (
        mock.patch("torch.random.fork_rng", lambda *_, **__: nullcontext()),
        SimulatedDevice() as mode,
    ):
        yield mode


def assert_initialization_reduces_loss(model, X, y):
    """Initialize `model` from a CPU `DataLoader`, and assert that the loss falls by 10%."""
    report = headstart.initialize(model, DataLoader(TensorDataset(X, y), 50))
    assert report.loss_after < 0.9 * report.loss_before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_non_default_dtypes(architecture, dtype):
    make_model, load_data = ARCHITECTURES[architecture]
    model = make_model().to(dtype)
    assert_initialization_reduces_loss(model, *load_data())
    assert all(p.dtype == dtype and p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_simulated_device_without_float64(architecture):
    make_model, load_data = ARCHITECTURES[architecture]
    model, data = make_model(), load_data()
    with simulate_device(model):
        assert_initialization_reduces_loss(model, *data)


@pytest.mark.parametrize("method", ["ideal", "swim", "lsuv", "he", "head"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_other_methods_on_simulated_device(method, task):
    model, (X, y) = models.make_mlp(6, 16, 3), make_blobs()
    initial_weight = model[2].weight.clone()
    with simulate_device(model):
        headstart.initialize(model, X, y if task == "classification" else X[:, :3], method=method)
    assert not torch.equal(model[2].weight, initial_weight)


def test_simulated_device_rejects_mixed_devices_and_float64():
    with simulate_device(model := nn.Linear(2, 2)):
        with pytest.raises(AssertionError, match="mixes devices"):
            model(torch.ones(1, 2))
        with pytest.raises(AssertionError, match="float64"):
            model.weight.double()


@pytest.mark.parametrize("method", ["auto", "ideal", "swim", "lsuv"])
def test_host_synchronizations_do_not_grow_with_layer_width(method):
    sync_counts = []
    for hidden_size in (24, 192):
        model, data = models.make_mlp(6, hidden_size, hidden_size, 3), make_blobs(1000)
        with simulate_device(model) as device:
            headstart.initialize(model, *data, method=method)
        sync_counts.append(device.sync_count)
    assert 0 < sync_counts[1] <= sync_counts[0] + 10


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gpu(architecture, dtype):
    make_model, load_data = ARCHITECTURES[architecture]
    device = torch.accelerator.current_accelerator()
    model, (X, y) = make_model().to(device, dtype), load_data()
    assert_initialization_reduces_loss(model, X, y)
    assert all(p.device.type == device.type and p.dtype == dtype for p in model.parameters())
    X = X.to(device, dtype if X.is_floating_point() else X.dtype)
    assert compute_accuracy(model.eval()(X).cpu(), y) > 0.6
