"""`headstart demo --text`: train a small GPT on the source of Python's standard library."""

import re
import sysconfig
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from headstart.comparison import compare
from headstart.comparison.gpt import GPT

# Small enough to train both sides in under a minute on two cores.
_VOCAB_SIZE = 512
_CONTEXT_LENGTH = 64
_WIDTH = 64
_DEPTH = 3
_HEAD_COUNT = 2
_BATCH_SIZE = 8
_STEP_COUNT = 500
# The best for each side in the benchmark of GPT-2 at this size.
_LEARNING_RATES = {"default": 4e-3, "auto": 8e-3}
_TEST_ROWS = 64
_MAX_FILE_CHARACTERS = 20_000
# One file in this many is for testing.
_TEST_FILE_INTERVAL = 10
# A baseline with embeddings this many times GPT-2's trains sooner than with GPT-2's own.
_EMBEDDING_SCALE = 4
# A word with its leading space, a line break with its indentation, or any other character.
_PIECE_PATTERN = re.compile(r" ?[A-Za-z]+|\n *|.")
_ASCII_SIZE = 128


def run_text_demo(plot_path: Path, step_count: int = _STEP_COUNT) -> None:
    """Run the comparison, print its summary and save its plot.

    Args:
        plot_path: The image file to write. Its suffix selects the format.
        step_count: The length of each training run.
    """
    train, test = _load_rows()
    print(
        f"Python's standard library: {train[:, 1:].numel():,} training tokens. A GPT of {_DEPTH} "
        f"blocks and width {_WIDTH}.\n",
        flush=True,
    )
    comparison = compare(
        _make_model,
        train=(train[:, :-1], train[:, 1:]),
        test=(test[:, :-1], test[:, 1:]),
        methods=("default", "auto"),
        steps=step_count,
        repeats=1,
        lr=_LEARNING_RATES,
        batch_size=_BATCH_SIZE,
        loss=lambda logits, y: functional.cross_entropy(logits.flatten(0, 1), y.flatten()),
    )
    print(comparison)
    comparison.plot(plot_path)
    print(f"Saved the plot to {plot_path}.\n")


def _load_rows() -> tuple[Tensor, Tensor]:
    """Return training and test token ids, each of shape (rows, _CONTEXT_LENGTH + 1).

    A token is one of the most frequent pieces of the training files, or else an ASCII character.
    """
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    train_pieces: list[str] = []
    test_pieces: list[str] = []
    for index, path in enumerate(paths):
        text = path.read_text("ascii", errors="ignore")[:_MAX_FILE_CHARACTERS]
        pieces = train_pieces if index % _TEST_FILE_INTERVAL else test_pieces
        pieces += _PIECE_PATTERN.findall(text)
    counts = Counter(piece for piece in train_pieces if len(piece) > 1)
    frequent = counts.most_common(_VOCAB_SIZE - _ASCII_SIZE)
    vocabulary = {piece: [index] for index, (piece, _) in enumerate(frequent, _ASCII_SIZE)}

    def encode_rows(pieces: list[str]) -> Tensor:
        ids = [token for piece in pieces for token in vocabulary.get(piece) or piece.encode()]
        return torch.tensor(ids).unfold(0, _CONTEXT_LENGTH + 1, _CONTEXT_LENGTH)

    test = encode_rows(test_pieces)
    return encode_rows(train_pieces), test[:: len(test) // _TEST_ROWS]


def _make_model() -> nn.Module:
    model = GPT(_VOCAB_SIZE, _CONTEXT_LENGTH, _WIDTH, _DEPTH, _HEAD_COUNT)
    with torch.no_grad():
        model.tokens.weight *= _EMBEDDING_SCALE
        model.positions.weight *= _EMBEDDING_SCALE
    return model
