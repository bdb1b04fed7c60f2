"""Batches, and the sources that sample them from arrays and loaders."""
