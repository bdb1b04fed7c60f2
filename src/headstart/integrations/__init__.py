"""Callbacks for training frameworks: `lightning`, `transformers` and `skorch`.

`base` holds the options and the initialization logic that the three callbacks share, and `loaders`
reads a framework's training data without changing the batches that training receives. `step` runs
the framework's training step as the loss: `overrides` prevents the side effects that cannot be
undone, and `snapshot` undoes the others.
"""
