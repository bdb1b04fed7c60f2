"""The status of each layer, as the stages decide it."""

from typing import NamedTuple, TypeAlias

from headstart.torch.layers import LayerHandler
from headstart.torch.report import Status


class LayerStatus(NamedTuple):
    """The last two fields of a `LayerReport`."""

    status: Status
    reason: str


LayerStatuses: TypeAlias = dict[LayerHandler, LayerStatus]

NEEDS_NO_FITTING = LayerStatus("kept", "needs no fitting")


def check_strict(statuses: LayerStatuses, strict: bool) -> None:
    """Raise `ValueError` for skipped layers under `strict=True`.

    Args:
        statuses: The statuses decided so far.
        strict: The user's `strict=`.
    """
    skipped = [
        f"{layer.name or 'the model'} ({layer.kind}: {reason})"
        for layer, (status, reason) in statuses.items()
        if status == "skipped"
    ]
    if strict and skipped:
        raise ValueError(
            f"These layers would be skipped: {'; '.join(skipped)}. "
            "Name them in keep=, or pass strict=False."
        )
