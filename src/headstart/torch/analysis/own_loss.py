"""Compare the loss that a model returns with the loss that its targets imply."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headstart.core.losses import Task
from headstart.torch.analysis.layout import IGNORE_INDEX
from headstart.torch.analysis.outputs import OutputSpec, skip_reshapes
from headstart.torch.analysis.trace import Trace
from headstart.torch.data.batch import Batch
from headstart.torch.data.conversion import iter_tensors
from headstart.torch.execution import ModelRunner

_TASKS_BY_OP: dict[str, Task] = {
    "cross_entropy": "classification",
    "binary_cross_entropy_with_logits": "multilabel",
    "mse_loss": "regression",
}
# A few rows may not show the effect of these options, so they are compared with their defaults.
_DEFAULT_OPTIONS = {
    "weight": None,
    "pos_weight": None,
    "ignore_index": IGNORE_INDEX,
    "label_smoothing": 0.0,
}
# Allows for a loss that was computed in half precision.
_RELATIVE_TOLERANCE = 1e-2


def find_own_loss(result: Any) -> Tensor | None:
    """Return the loss in a model's return value, or `None`.

    Args:
        result: Its "loss" entry or attribute is the loss; in a tuple, its first scalar.
    """
    named = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    candidates = iter_tensors(result if isinstance(result, Tensor | tuple | list) else named)
    return next((x for x in candidates if x.is_floating_point() and not x.ndim), None)


def select_own_loss(result: Any, targets: Any) -> Any:
    """The `loss_fn` of a model that returns its own loss in `result`. `targets` is not used."""
    return find_own_loss(result)


def match_own_loss(
    output: OutputSpec, trace: Trace, runner: ModelRunner, batch: Batch
) -> OutputSpec | None:
    """Test whether the model's own loss is the default loss of its prediction.

    Args:
        output: The prediction.
        trace: A pass in which the model returned its loss.
        runner: Passes the labels to the model.
        batch: The traced batch.

    Returns:
        `output` with the label shift that reproduces the loss, or `None` if it is another loss.
    """
    result = trace.result
    own_loss = find_own_loss(result)
    assert own_loss is not None
    node = skip_reshapes(trace.get_node(own_loss))
    task = _TASKS_BY_OP.get(node.op)
    options = ((node.options.get(name, value), value) for name, value in _DEFAULT_OPTIONS.items())
    if task is None or any(
        isinstance(value, Tensor) or value != default for value, default in options
    ):
        return None
    layouts = [output.layout]
    if output.layout.has_class_indices and batch.y.ndim > 1:
        layouts.append(replace(output.layout, shifts_labels=True))
        # Random labels distinguish the two alignments even if the real labels repeat.
        generator = torch.Generator("cpu").manual_seed(0)
        labels = torch.randint(output.layout.out_features, batch.y.shape, generator=generator)
        batch = batch.map_targets(labels.to)
        result = runner.run_batch(batch)
        own_loss = find_own_loss(result)
        assert own_loss is not None
    elif output.layout.has_class_indices != (task == "classification"):
        return None
    prediction = output.flatten_prediction(result)
    differences = {}
    for layout in layouts:
        targets, is_labeled = layout.encode_targets(batch.y, task, prediction)
        default_loss = targets[is_labeled].compute_loss(prediction[is_labeled])
        differences[layout] = abs(float(default_loss / own_loss) - 1)
    layout = min(layouts, key=differences.__getitem__)
    return replace(output, layout=layout) if differences[layout] < _RELATIVE_TOLERANCE else None
