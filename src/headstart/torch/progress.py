"""Progress bars for the slow stages."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

# Most calls finish within this time and print nothing.
_DELAY_SECONDS = 1.0


def create_progress_bar(
    description: str, items: Iterable[T] | None = None, total: int | None = None
) -> "tqdm[T]":
    """Create a bar that appears only on a terminal, and only after a delay.

    Args:
        description: The text before the bar.
        items: The iterable to wrap, or `None` to advance the bar with `update`.
        total: The expected number of updates, if known.
    """
    return tqdm(
        items, f"headstart: {description}", total, leave=False, disable=None, delay=_DELAY_SECONDS
    )
