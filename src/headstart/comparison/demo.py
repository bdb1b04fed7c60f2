"""`headstart demo`: compare four initialization methods on scikit-learn's handwritten digits."""

from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from headstart.comparison import compare

# Properties of the dataset: 8 x 8 images with pixel values from 0 to 16.
_PIXEL_COUNT = 64
_MAX_PIXEL_VALUE = 16
_CLASS_COUNT = 10
# Deep enough for the initialization to matter, and small enough to run in seconds on a CPU.
_HIDDEN_LAYER_COUNT = 6
_HIDDEN_FEATURES = 128
_STEP_COUNT = 200
_REPEAT_COUNT = 5
_METHODS = ("default", "he", "ideal", "auto")


def run_demo(plot_path: Path) -> None:
    """Run the comparison, print its summary and save its plot.

    Args:
        plot_path: The image file to write. Its suffix selects the format.
    """
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(
        X / _MAX_PIXEL_VALUE, y, random_state=0, stratify=y
    )
    print(
        f"Handwritten digits: {len(y_train)} training rows, {len(y_test)} test rows. "
        f"{_HIDDEN_LAYER_COUNT} hidden layers of {_HIDDEN_FEATURES} units.\n",
        flush=True,
    )
    comparison = compare(
        _make_model,
        train=(X_train, y_train),
        test=(X_test, y_test),
        methods=_METHODS,
        steps=_STEP_COUNT,
        repeats=_REPEAT_COUNT,
    )
    print(comparison)
    comparison.plot(plot_path)
    print(f"Saved the plot to {plot_path}.")


def _make_model() -> nn.Module:
    layers: list[nn.Module] = []
    in_features = _PIXEL_COUNT
    for _ in range(_HIDDEN_LAYER_COUNT):
        layers += [nn.Linear(in_features, _HIDDEN_FEATURES), nn.ReLU()]
        in_features = _HIDDEN_FEATURES
    return nn.Sequential(*layers, nn.Linear(in_features, _CLASS_COUNT))
