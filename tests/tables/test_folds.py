"""The choice of validation rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headstart.tables.folds import encode_groups, iter_folds


@given(
    labels=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 8)), min_size=2, max_size=60),
    count=st.integers(1, 30),
    uses_groups=st.booleans(),
)
def test_folds_are_disjoint_and_keep_groups_whole(labels, count, uses_groups):
    Y, groups = np.array(labels).T
    row_indices = np.arange(1, len(Y))
    rng = np.random.default_rng(0)
    folds = list(iter_folds(Y, row_indices, groups if uses_groups else None, count, rng))
    validated = [index for fold in folds for index in fold]
    assert len(set(validated)) == len(validated)
    assert set(validated) < set(row_indices)
    for fold in folds:
        train_indices = np.setdiff1d(row_indices, fold)
        if uses_groups:
            assert not set(groups[fold]) & set(groups[train_indices])
        else:
            assert set(Y[train_indices]) == set(Y[row_indices])


@pytest.mark.parametrize(
    ("groups", "message"),
    [([1, 2], "one group per row"), (["a", None, "b"], "1 missing"), ([7] * 3, "only one value")],
)
def test_invalid_groups_are_rejected(groups, message):
    with pytest.raises(ValueError, match=message):
        encode_groups(groups, 3)
