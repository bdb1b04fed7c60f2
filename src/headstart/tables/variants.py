"""How many networks an ensemble has, and how they differ.

Member `index` has variant `index % len(VARIANTS)`. Each run of that many members shares one
validation fold, so that the variants are compared on the same rows.
"""

import math
from dataclasses import dataclass

from headstart.tables.preprocessing.rules import RuleOptions
from headstart.tables.settings import Settings

_DEFAULT_MEMBER_COUNT = 6
# With fewer rows, the validation rows cannot tell the variants apart.
_MIN_ENSEMBLE_ROWS = 100
# From either size, one fold has enough rows, and a second round of members is not worth its time.
_LARGE_TABLE_ROWS = 100_000
_LARGE_NETWORK_PARAMETERS = 200_000
# Beyond this, several networks take too much memory to be the default.
_MAX_ENSEMBLE_PARAMETERS = 2_000_000


@dataclass(frozen=True)
class Variant:
    """A kind of member.

    Attributes:
        rule_options: The features that it adds to the preprocessed ones, if any.
        is_narrow: Whether its default first hidden layer is only as wide as its second.
        activation: Replaces the first network's, unless the user chose that.
        tests_noise: Whether it repeats a cycle without input noise, to see if the noise harms.
        step_fraction: Its default training length, relative to that of a single network.
        input_shrinkage: As in `OptimizerConfig`.
    """

    rule_options: RuleOptions | None = None
    is_narrow: bool = False
    activation: str | None = None
    tests_noise: bool = True
    step_fraction: float = 1.0
    input_shrinkage: float = 0.0


# Rules do part of a network's work, so those members are smaller and train for less time.
VARIANTS = (
    Variant(),
    Variant(
        RuleOptions(30, 48, 0, softness=0.3), is_narrow=True, tests_noise=False, step_fraction=0.6
    ),
    Variant(
        RuleOptions(40, 32, 48, softness=0.1),
        is_narrow=True,
        activation="relu",
        tests_noise=False,
        step_fraction=0.5,
        input_shrinkage=8.0,
    ),
)
_FURTHER_PLAIN_VARIANT = Variant(is_narrow=True, step_fraction=0.7)


def get_variant(member_index: int) -> Variant:
    """Return the kind of a member. Only the first of all is as large as a single network."""
    variant_index = member_index % len(VARIANTS)
    return _FURTHER_PLAIN_VARIANT if member_index and not variant_index else VARIANTS[variant_index]


def get_fold_index(member_index: int, fold_count: int) -> int:
    """Return the fold that validates a member. If there are too few folds, they are reused."""
    return member_index // len(VARIANTS) % max(fold_count, 1)


def count_folds(member_count: int) -> int:
    """Return the number of folds that `member_count` members can use."""
    return math.ceil(member_count / len(VARIANTS))


def choose_member_count(settings: Settings, row_count: int, parameter_count: int) -> int:
    """Return the default size of the ensemble.

    Args:
        settings: A user who sets the architecture or the optimizer gets that one network.
        row_count: The number of rows with nonzero weight.
        parameter_count: That of the first network.
    """
    specifies_network = (
        settings.layers is not None
        or settings.hidden_sizes is not None
        or settings.activation != "auto"
        or settings.optimizer != "auto"
        or settings.steps is not None
    )
    if (
        specifies_network
        or row_count < _MIN_ENSEMBLE_ROWS
        or parameter_count > _MAX_ENSEMBLE_PARAMETERS
    ):
        return 1
    if row_count >= _LARGE_TABLE_ROWS or parameter_count >= _LARGE_NETWORK_PARAMETERS:
        return len(VARIANTS)
    return _DEFAULT_MEMBER_COUNT
