"""The preconditioner against dense linear algebra."""

import numpy as np
import pytest
import scipy.linalg

from headstart.network.preconditioner import (
    compute_damped_inverse,
    compute_output_change_rms,
    precondition_gradient,
    update_covariance,
)


def make_correlated_inputs(row_count, in_features, seed=0):
    rng = np.random.default_rng(seed)
    return np.maximum(rng.normal(size=(row_count, 8)) @ rng.normal(size=(8, in_features)) + 1, 0)


def compute_covariance(inputs, max_block_size=1024):
    return update_covariance(None, inputs, 0.0, max_block_size)


def add_damping(covariance, damping):
    return covariance + damping * np.linalg.eigvalsh(covariance).mean() * np.eye(len(covariance))


@pytest.mark.parametrize(("in_features", "max_block_size"), [(1, 8), (7, 8), (201, 512), (201, 64)])
def test_direction_solves_damped_system(in_features, max_block_size):
    inputs = make_correlated_inputs(300, in_features)
    gradient = make_correlated_inputs(5, in_features, seed=1)
    blocks = compute_covariance(inputs, max_block_size)
    direction = precondition_gradient(gradient, compute_damped_inverse(blocks, 0.03))

    assert max(len(block) for block in blocks) <= max_block_size
    mask = scipy.linalg.block_diag(*(np.ones(block.shape) for block in blocks))
    system = add_damping(inputs.T @ inputs / 300 * mask, 0.03)
    np.testing.assert_allclose(direction, np.linalg.solve(system, gradient.T).T, atol=1e-8)


@pytest.mark.parametrize(("row_count", "in_features"), [(2000, 257), (32, 257), (128, 1024)])
def test_float32_stays_accurate_on_nearly_singular_inputs(row_count, in_features):
    inputs = make_correlated_inputs(row_count, in_features)
    inputs_float32 = inputs.astype(np.float32)
    (inverse,) = compute_damped_inverse(compute_covariance(inputs_float32), 0.01)
    expected = np.linalg.inv(add_damping(inputs.T @ inputs / row_count, 0.01))
    assert inverse.dtype == inputs_float32.dtype
    assert np.linalg.norm(inverse - expected, 2) < 0.02 * np.linalg.norm(expected, 2)


def test_covariance_is_exponential_moving_average():
    old = make_correlated_inputs(50, 4)
    new = make_correlated_inputs(70, 4, seed=1)
    (average,) = update_covariance(compute_covariance(old), new, decay=0.9, max_block_size=1024)
    np.testing.assert_allclose(average, 0.9 * old.T @ old / 50 + 0.1 * new.T @ new / 70)


def test_output_change_rms_matches_direct_computation():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(400, 6)) * np.arange(1, 7)
    gradient = rng.normal(size=(3, 6))
    direction = precondition_gradient(
        gradient, compute_damped_inverse(compute_covariance(inputs), 1e-9)
    )
    expected = np.sqrt(np.mean((inputs @ direction.T) ** 2))
    assert compute_output_change_rms(gradient, direction) == pytest.approx(expected)


def test_zero_inputs_have_finite_inverse():
    (inverse,) = compute_damped_inverse(compute_covariance(np.zeros((5, 3), "float32")), 0.03)
    assert np.isfinite(inverse).all()
