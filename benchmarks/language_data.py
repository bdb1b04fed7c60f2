"""The text corpora, tokenized with a byte-level BPE that is trained on their training part."""

import os
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.protocol import CACHE_DIRECTORY

CORPORA = ("python", "manual", "plays")
PYTHON_PACKAGES = ("matplotlib", "numpy", "pandas", "scipy", "sklearn", "torch")
PYTHON_FILE_COUNT = 2000
# Keeps generated files from dominating the Python corpus.
MAX_PYTHON_CHARACTERS = 8000
# Debian's python3.11-doc installs the manual's sources here.
DEFAULT_MANUAL_DIRECTORY = "/usr/share/doc/python3.11/html/_sources"
PLAY_SECTION_CHARACTERS = 10_000
# One document in this many goes to the validation part, and one to the test part.
HOLDOUT_DIVISOR = 10
TOKENIZER_DOCUMENT_COUNT = 200
EVALUATION_TOKENS = 16_384


class Corpus(NamedTuple):
    """Token ids of shape (rows, context_length). No document is in two parts."""

    train: torch.Tensor
    validation: torch.Tensor
    test: torch.Tensor


def read_documents(name):
    """Return the documents of the corpus `name` as strings, in a fixed random order."""
    rng = np.random.default_rng(0)
    if name == "python":
        root = Path(sysconfig.get_paths()["purelib"])
        paths = sorted(path for name in PYTHON_PACKAGES for path in (root / name).rglob("*.py"))
        rng.shuffle(paths)
        texts = (path.read_text(errors="ignore") for path in paths[:PYTHON_FILE_COUNT])
        return [text[:MAX_PYTHON_CHARACTERS] for text in texts]
    if name == "manual":
        root = Path(os.environ.get("PYTHON_MANUAL", DEFAULT_MANUAL_DIRECTORY))
        documents = [path.read_text() for path in sorted(root.rglob("*.rst.txt"))]
    else:
        text = (Path(os.environ["HEADSTART_DATA"]) / "text" / "shakespeare.txt").read_text()
        starts = range(0, len(text), PLAY_SECTION_CHARACTERS)
        documents = [text[start : start + PLAY_SECTION_CHARACTERS] for start in starts]
    rng.shuffle(documents)
    return documents


def tokenize_corpus(name, vocab_size):
    """Return the token ids of the training, validation and test documents, as three vectors."""
    from tokenizers import ByteLevelBPETokenizer

    documents = read_documents(name)
    count = len(documents) // HOLDOUT_DIVISOR
    parts = documents[2 * count :], documents[count : 2 * count], documents[:count]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        parts[0][:TOKENIZER_DOCUMENT_COUNT], vocab_size=vocab_size, show_progress=False
    )
    return [
        np.concatenate([np.array(text.ids, np.uint16) for text in tokenizer.encode_batch(part)])
        for part in parts
    ]


@cache
def load_corpus(name, vocab_size, context_length):
    """Return the `Corpus` called `name`. Its token ids are cached on disk."""
    path = CACHE_DIRECTORY / f"{name}-{vocab_size}.npz"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        np.savez_compressed(path, *tokenize_corpus(name, vocab_size))
    train, *held_out = (
        torch.from_numpy(ids.astype(np.int64)).unfold(0, context_length, context_length)
        for ids in np.load(path).values()
    )
    row_count = EVALUATION_TOKENS // context_length
    return Corpus(
        train, *(rows[:: max(len(rows) // row_count, 1)][:row_count] for rows in held_out)
    )
