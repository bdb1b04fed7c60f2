"""The `headstart` command."""

from headstart.cli.entry import main

__all__ = ["main"]
