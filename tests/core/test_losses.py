"""Each loss against PyTorch's, and its constant baseline against numerical minimization."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch.nn import functional

from headstart.core.targets import Targets

ROW_COUNT = 40
CASES = {
    "multiclass": ("classification", 3, functional.cross_entropy),
    "binary": ("classification", 1, functional.binary_cross_entropy_with_logits),
    "multilabel": ("multilabel", 3, functional.binary_cross_entropy_with_logits),
    "regression": ("regression", 2, functional.mse_loss),
}


def make_targets(case, rng):
    """Return our targets, and the same values in the form that PyTorch's loss takes."""
    task, out_features, _ = CASES[case]
    if task == "classification":
        values = rng.permutation(ROW_COUNT) ** 2 % 7 % max(out_features, 2)
        reference = values if out_features > 1 else values[:, None].astype(float)
    elif task == "multilabel":
        values = reference = (rng.random((ROW_COUNT, out_features)) < 0.4).astype(float)
    else:
        values = reference = rng.normal(3, 2, (ROW_COUNT, out_features))
    return Targets(task, values, out_features), torch.tensor(reference)


@pytest.mark.parametrize("case", CASES)
@given(seed=st.integers(0, 2**32), logit_std=st.sampled_from([0.1, 3, 1000]))
def test_loss_matches_pytorch(case, seed, logit_std):
    rng = np.random.default_rng(seed)
    targets, reference = make_targets(case, rng)
    logits = rng.normal(0, logit_std, (ROW_COUNT, targets.out_features))
    expected = CASES[case][2](torch.tensor(logits), reference).item()
    assert targets.compute_loss(logits) == pytest.approx(expected)


@pytest.mark.parametrize("case", CASES)
def test_baseline_loss_is_the_minimum_over_constant_logits(case):
    targets, reference = make_targets(case, np.random.default_rng(0))
    result = minimize(
        lambda constant: CASES[case][2](torch.tensor(constant).expand(ROW_COUNT, -1), reference),
        np.zeros(targets.out_features),
    )
    assert targets.compute_baseline_loss(np.zeros(1)) == pytest.approx(float(result.fun), rel=1e-5)
