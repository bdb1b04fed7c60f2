"""Read a model's structure, outputs and training state, without changing it."""
