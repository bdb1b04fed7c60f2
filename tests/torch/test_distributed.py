"""Collective `initialize` calls in real gloo process groups."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import headstart
from headstart.methods import METHODS
from tests.distributed import run_on_ranks
from tests.models import LambdaModule, RecurrentClassifier, make_mlp
from tests.support import (
    assert_state_equal,
    clone_state,
    compute_accuracy,
    load_digit_tensors,
    make_blobs,
)


def make_batch_norm_mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))


def initialize_collectively(model, *data, **options):
    return headstart.initialize(model, *data, group=dist.group.WORLD, **options)


def assert_states_identical(states):
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)


def initialize_each_sharding(rank):
    X, y = make_blobs(600)
    row_indices = torch.arange(600)
    shards = {
        "even": row_indices[rank::3],
        "uneven": row_indices.split([1, 19, 580])[rank],
        "first is empty": row_indices.split([0, 300, 300])[rank],
        "only the last has rows": row_indices.split([0, 0, 600])[rank],
        "one class per rank": row_indices[y == rank],
    }
    results = {}
    for name, shard in shards.items():
        loader = DataLoader(TensorDataset(X[shard], y[shard]), 32)
        for format_name, data in {"arrays": (X[shard], y[shard]), "loader": (loader,)}.items():
            model = make_batch_norm_mlp()
            report = initialize_collectively(model, *data)
            results[name, format_name] = (
                clone_state(model),
                report.layers,
                compute_accuracy(model.eval()(X), y),
            )
    return results


def test_ranks_are_identical_for_every_sharding():
    rank_results = run_on_ranks(3, initialize_each_sharding)
    for case, (_, layers, accuracy) in rank_results[0].items():
        assert_states_identical([rank[case][0] for rank in rank_results])
        assert all(rank[case][1] == layers for rank in rank_results)
        assert accuracy > 0.95, case


def initialize_each_model_and_method(rank):
    X, y = make_blobs(600)
    X, y = X[rank::2], y[rank::2]

    def count_and_forward(self, x):
        self.calls += 1
        return self.backbone(x)

    counting_model = LambdaModule(count_and_forward, backbone=make_mlp(6, 8, 3))
    counting_model.register_buffer("calls", torch.zeros(()))
    # Each rank has a different sequence length.
    tokens = 1 + 5 * y[:, None] + torch.randint(5, (300, 4 + rank))
    cases = [
        (nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(3)), X),
        (nn.Sequential(nn.Conv1d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3)), X[:, None]),
        (nn.Sequential(make_mlp(6, 32).requires_grad_(False), nn.Linear(32, 3)), X),
        (nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), X),
        (make_mlp(6, 16, 3).bfloat16(), X.bfloat16()),
        (make_mlp(6, 1024, 3), X),
        (RecurrentClassifier(nn.GRU, 8, 8, 3, vocabulary_size=16), tokens),
        (counting_model, X),
    ]
    states = []
    for model, inputs in cases:
        initialize_collectively(model, inputs, y)
        states.append(clone_state(model))
        assert compute_accuracy(model(inputs), y) > 0.85, model
    assert states[-1]["calls"] == 0
    for method in METHODS:
        initialize_collectively(model := make_batch_norm_mlp(), X, y, method=method)
        states.append(clone_state(model))
    return states


def test_ranks_are_identical_for_every_model_and_method():
    assert_states_identical(run_on_ranks(2, initialize_each_model_and_method))


def make_sorted_regression_data():
    generator = torch.Generator().manual_seed(0)
    X = torch.randn(3000, 5, generator=generator)
    y = X @ torch.randn(5, 2, generator=generator) + torch.randn(3000, 2, generator=generator)
    order = y[:, 0].argsort()
    return X[order], y[order]


def solve_from_shards(rank):
    X, y = (part.split([100, 2000, 0, 400, 500])[rank] for part in make_sorted_regression_data())
    initialize_collectively(model := nn.Linear(5, 2), X, y, method="head")
    return clone_state(model)


def test_five_rank_head_matches_single_process():
    headstart.initialize(model := nn.Linear(5, 2), *make_sorted_regression_data(), method="head")
    for state in run_on_ranks(5, solve_from_shards):
        torch.testing.assert_close(state, clone_state(model), rtol=0, atol=1e-4)


def compute_mean_digits_accuracy(rank=None):
    X, y = load_digit_tensors()
    row_indices = torch.arange(600)
    row_indices = row_indices if rank is None else row_indices[y[:600] // 5 == rank]
    accuracies = []
    for seed in range(6):
        model, group = make_mlp(64, 64, 10), None if rank is None else dist.group.WORLD
        headstart.initialize(model, X[row_indices], y[row_indices], seed=seed, group=group)
        accuracies.append(compute_accuracy(model(X[600:]), y[600:]))
    return sum(accuracies) / len(accuracies)


def test_class_disjoint_shards_match_single_process_accuracy():
    assert run_on_ranks(2, compute_mean_digits_accuracy)[0] == pytest.approx(
        compute_mean_digits_accuracy(), abs=0.025
    )


def fail_at_every_call(rank, error_class):
    (X, y), original = make_blobs(), make_batch_norm_mlp()
    failure_count = 0
    for failing_rank in range(2):
        for failing_call in range(100):
            model, countdown = copy.deepcopy(original), iter(range(failing_call, -1, -1))

            def inject_failure(*_, countdown=countdown):
                if not next(countdown, 0):
                    raise error_class("injected")

            if rank == failing_rank:
                model[0].register_forward_pre_hook(inject_failure)
            try:
                initialize_collectively(model, X, y)
                break
            except error_class as raised:
                assert "injected" in str(raised)
                assert rank == failing_rank or f"rank {failing_rank}" in str(raised)
                assert_state_equal(model, clone_state(original))
                failure_count += 1
    return failure_count


@pytest.mark.parametrize("error_class", [RuntimeError, KeyboardInterrupt])
def test_failure_at_any_call_raises_on_all_ranks_and_rolls_back(error_class):
    first, second = run_on_ranks(2, fail_at_every_call, error_class)
    assert first == second >= 6


def pass_invalid_input_on_rank_one(rank):
    X, y = make_blobs()
    cases = {
        "NaN": {"X": X * torch.nan},
        "label 9": {"y": y + 7},
        "not a module": {"keep": "nowhere"},
        "one column for each output": {"task": "regression"},
        "different models": {"model": make_mlp(6, 5, 3)},
    }
    for message, overrides in cases.items():
        arguments = {"model": make_mlp(6, 8, 3), "X": X, "y": y} | (overrides if rank else {})
        initial_state = clone_state(arguments["model"])
        with pytest.raises(ValueError, match=message):
            headstart.initialize(**arguments, group=dist.group.WORLD)
        assert_state_equal(arguments["model"], initial_state)
    with pytest.raises(ValueError, match="no rows"):
        initialize_collectively(make_batch_norm_mlp(), X[:0], y[:0])


def test_invalid_input_on_one_rank_raises_on_all_ranks():
    run_on_ranks(2, pass_invalid_input_on_rank_one)


def initialize_in_subgroup(rank):
    model, (X, y) = make_mlp(6, 8, 3), make_blobs()
    group = dist.new_group([1, 2])
    # Rank 0 is outside the group; its call with group=None must not block.
    headstart.initialize(model, X[y != rank], y[y != rank], group=group if rank else None)
    return clone_state(model), compute_accuracy(model(X), y)


def test_only_group_members_participate():
    non_member, first, second = run_on_ranks(3, initialize_in_subgroup)
    assert_states_identical([first[0], second[0]])
    assert non_member[1] < 0.7 < 0.95 < first[1]


def train_with_ddp(rank):
    X, y = make_blobs(600)
    model = DistributedDataParallel(make_mlp(6, 16, 16, 3))
    headstart.initialize(model, X[y != rank], y[y != rank])
    initial_state = clone_state(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(45):
        row_indices = torch.randint(600, (32 + rank,))
        nn.functional.cross_entropy(model(X[row_indices]), y[row_indices]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return initial_state, clone_state(model), compute_accuracy(model(X), y)


def test_ddp_model_needs_no_group_and_ranks_stay_identical():
    initial_states, trained_states, accuracies = zip(*run_on_ranks(2, train_with_ddp), strict=True)
    assert_states_identical(initial_states)
    assert_states_identical(trained_states)
    assert not any(
        torch.equal(initial_states[0][key], trained_states[0][key]) for key in initial_states[0]
    )
    assert min(accuracies) > 0.95


def initialize_and_shard(rank):
    from torch.distributed.fsdp import fully_shard

    model, (X, y) = make_mlp(6, 8, 3), make_blobs()
    initialize_collectively(model, X[rank::2], y[rank::2])
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(TypeError, match="before wrapping"):
        initialize_collectively(model, X, y)
    return compute_accuracy(model(X), y)


def test_fsdp_model_raises_with_advice_to_initialize_before_wrapping():
    assert min(run_on_ranks(2, initialize_and_shard)) > 0.95


def count_sent_bytes(rank, row_count):
    X, y = make_blobs(row_count, seed=rank)
    names = "all_gather_object", "broadcast_object_list", "send_object_list", "broadcast"
    spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in names}
    with mock.patch.multiple(dist, **spies):
        initialize_collectively(make_mlp(6, 16, 3), X, y)
    return sum(
        len(pickle.dumps(call.args[0])) for spy in spies.values() for call in spy.call_args_list
    )


def test_communication_volume_does_not_grow_with_row_count():
    small_byte_count, large_byte_count = (
        sum(run_on_ranks(2, count_sent_bytes, row_count)) for row_count in (40_000, 400_000)
    )
    assert 10_000 < large_byte_count < 1.02 * small_byte_count
