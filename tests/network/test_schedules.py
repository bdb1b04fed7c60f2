"""Learning rate schedules."""

import numpy as np
import pytest

from headstart.network.schedules import make_inverse_sqrt_schedule, make_warmup_decay_schedule


@pytest.mark.parametrize(("total_steps", "warmup_steps"), [(1, 1), (16, 3), (1000, 10)])
def test_warmup_is_followed_by_linear_decay_to_zero(total_steps, warmup_steps):
    multipliers = make_warmup_decay_schedule(total_steps)(np.arange(total_steps + 1))
    decay = np.linspace(1, 0, total_steps + 1)
    assert multipliers[0] == pytest.approx(1 / warmup_steps)
    assert (multipliers[: warmup_steps - 1] < decay[: warmup_steps - 1]).all()
    np.testing.assert_allclose(multipliers[warmup_steps - 1 :], decay[warmup_steps - 1 :])


def test_inverse_sqrt_schedule_warms_up_and_decays_to_floor():
    first, second, early, late, last = make_inverse_sqrt_schedule()(
        np.array([0, 1, 49, 199, 10**6])
    )
    assert second == pytest.approx(2 * first)
    assert late == pytest.approx(early / 2)
    assert last == 0.12
