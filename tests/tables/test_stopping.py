"""The stopping policies."""

import pytest

from headstart.tables import Settings
from headstart.tables.stopping import CycleOutcome, EpochStopping


def run_policy(losses, incremental=False, **settings):
    """Return the learning rate multiplier of each epoch that the policy allows."""
    policy = EpochStopping.from_settings(Settings(**settings), incremental)
    multipliers = []
    for loss in losses:
        multipliers.append(policy.lr_multiplier)
        policy.record_loss(loss)
        if policy.should_stop:
            break
    return multipliers


def test_only_improvement_above_tol_resets_stalled_epochs():
    losses = [1.0, 0.95, 0.9, 0.5, 0.45, 0.4, 0.35, 0.0]
    assert run_policy(losses, optimizer="adam", tol=0.1, max_stalled_epochs=2) == [1.0] * 7


def test_adaptive_schedule_divides_rate_before_stopping():
    multipliers = run_policy([1.0] * 50, optimizer="sgd", schedule="adaptive", max_stalled_epochs=1)
    assert multipliers == pytest.approx(
        [1.0] + [5.0**-power for power in range(6) for _ in range(2)]
    )


def test_default_schedule_decays_on_plateau_only_in_fit():
    assert run_policy([1.0] * 50, max_stalled_epochs=3) == pytest.approx([1, 1, 1, 0.7, 0.49])
    assert run_policy([1.0] * 50, incremental=True, max_stalled_epochs=3) == [1.0] * 5


@pytest.mark.parametrize(
    ("outcome", "is_accepted", "should_stop"),
    [
        (CycleOutcome(0.2, 0.01, 0.5, True), True, False),
        (CycleOutcome(0.03, 0.01, 0.5, True), True, True),
        (CycleOutcome(-0.03, 0.05, 0.5, False), True, False),
        (CycleOutcome(-0.03, 0.01, 0.5, False), False, True),
        (CycleOutcome(-0.03, 0.01, 0.99, False), False, False),
        (CycleOutcome(-0.03, 0.05, 0.99, False, logit_scale=0.2), False, False),
    ],
    ids=[
        "large-gain",
        "small-gain",
        "insignificant-loss",
        "significant-loss",
        "initial-plateau",
        "overfit",
    ],
)
def test_cycle_outcome(outcome, is_accepted, should_stop):
    assert (outcome.is_accepted, outcome.should_stop) == (is_accepted, should_stop)
