"""The report that `initialize` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

Status: TypeAlias = Literal["fitted", "kept", "skipped"]


@dataclass(frozen=True)
class LayerReport:
    """The result for one module.

    Attributes:
        name: The qualified name in `model.named_modules()`; empty for the model itself.
        kind: The module's class name.
        status: "fitted" (new values), "kept" (intentionally unchanged) or "skipped" (unsupported).
        reason: What was fitted, or why the module is unchanged.
    """

    name: str
    kind: str
    status: Status
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """The result of one call of `initialize`.

    Attributes:
        layers: One entry for each module that has parameters, in execution order.
        loss_before: The loss on a sample of the rows, which "auto" holds out from fitting. It is
            NaN if there are neither targets nor a loss.
        loss_after: The loss on the same sample after initialization.
        seconds: The wall time of the call.
        method: The name of the initialization method.
        task: "classification", "multilabel" or "regression"; "custom" for any other loss.
        loss_name: The name under which the loss is printed.
    """

    layers: list[LayerReport]
    loss_before: float
    loss_after: float
    seconds: float
    method: str
    task: str
    loss_name: str = "loss"

    def __repr__(self) -> str:
        rows = [("layer", "type", "status", "reason")]
        for layer in self.layers:
            rows.append((layer.name or "(model)", layer.kind, layer.status, layer.reason))
        return (
            f"{format_table(rows)}\n\n{self.method}, {self.task}: {self.loss_name} "
            f"{self.loss_before:.4g} -> {self.loss_after:.4g} in {self.seconds:.2f} s"
        )


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format a plain-text table with left-aligned columns.

    Args:
        rows: The header, then the data rows, all with the same number of cells.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], tuple("-" * width for width in widths), *rows[1:]]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
