"""Test that calls from several threads behave like the same calls made one after another."""

import copy
import multiprocessing
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.utils.data import DataLoader, Dataset

import headstart
from headstart.torch.global_state import draw_seed, preserve_rng_state
from tests.models import make_mlp
from tests.support import assert_state_equal, clone_state, make_blobs

X, y = make_blobs(60)
THREAD_COUNT = 4
TIMEOUT_SECONDS = 60


class AugmentedDataset(Dataset):
    """Draws from all three global generators, and lets other threads run between rows."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        time.sleep(1e-4)
        noise = torch.randn(6) + random.random() + np.random.random()
        return X[index] + noise / 10, y[index]


def make_model():
    return nn.Sequential(
        nn.Linear(6, 16),
        nn.Dropout(0.2),
        nn.Unflatten(1, (2, 8)),
        nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


def initialize_model(model, seed):
    headstart.initialize(model, DataLoader(AugmentedDataset(), 20, shuffle=True), seed=seed)


def get_global_state():
    return {
        "torch": torch.get_rng_state().tolist(),
        "python": random.getstate(),
        "numpy": np.random.get_state()[1].tolist(),
        "numpy_position": np.random.get_state()[2:],
        "attention_fast_path": torch.backends.mha.get_fastpath_enabled(),
        "compiler_stance": eval_frame._stance.stance,
        "warning_filters": list(warnings.filters),
    }


def run_in_threads(function, *argument_lists):
    """Call `function` once in each of `THREAD_COUNT` threads, all beginning together."""
    barrier = threading.Barrier(THREAD_COUNT, timeout=TIMEOUT_SECONDS)

    def wait_and_call(*arguments):
        barrier.wait()
        return function(*arguments)

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(wait_and_call, *argument_lists))


def test_seeded_calls_match_sequential_calls_and_preserve_global_state():
    models = [make_model() for _ in range(THREAD_COUNT)]
    expected_models = copy.deepcopy(models)
    for seed, model in enumerate(expected_models):
        initialize_model(model, seed)
    expected_state = get_global_state()
    run_in_threads(initialize_model, models, range(THREAD_COUNT))
    assert get_global_state() == expected_state
    for model, expected_model in zip(models, expected_models, strict=True):
        assert_state_equal(model, clone_state(expected_model))


def test_unseeded_calls_each_draw_one_seed():
    model = make_model()
    models = [copy.deepcopy(model) for _ in range(THREAD_COUNT)]
    with preserve_rng_state():
        for _ in models:
            draw_seed()
        expected_rng_state = torch.get_rng_state()
    run_in_threads(initialize_model, models, [None] * THREAD_COUNT)
    assert torch.equal(torch.get_rng_state(), expected_rng_state)
    assert len({model[0].weight.sum().item() for model in models}) == THREAD_COUNT


def test_failed_calls_preserve_global_state():
    def initialize_with_invalid_labels(model):
        with pytest.raises(ValueError, match="label"):
            headstart.initialize(model, X.numpy(), y + 5, task="classification", seed=0)

    models = [make_model() for _ in range(THREAD_COUNT)]
    expected_state = get_global_state()
    run_in_threads(initialize_with_invalid_labels, models)
    assert get_global_state() == expected_state


def test_comparisons_match_sequential_comparisons_and_preserve_global_state():
    def compute_losses(seed):
        result = headstart.compare(
            lambda: make_mlp(6, 8, 3), (X, y), (X, y), ["default"], steps=5, repeats=2, seed=seed
        )
        return result.to_frame()["loss"].tolist()

    expected_losses = [compute_losses(seed) for seed in range(THREAD_COUNT)]
    expected_state = get_global_state()
    assert run_in_threads(compute_losses, range(THREAD_COUNT)) == expected_losses
    assert get_global_state() == expected_state


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_process_forked_during_call_of_another_thread_does_not_deadlock():
    child = multiprocessing.get_context("fork").Process(target=draw_seed, daemon=True)
    with preserve_rng_state():
        forking_thread = threading.Thread(target=child.start)
        forking_thread.start()
        forking_thread.join()
    child.join(TIMEOUT_SECONDS)
    assert child.exitcode == 0
