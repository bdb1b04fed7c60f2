"""`headstart demo`."""

from argparse import Namespace
from pathlib import Path

from headstart.cli.paths import check_plot_path


def run_command(arguments: Namespace) -> None:
    """Compare data-driven and random initialization, and save the plot.

    Args:
        arguments: The parsed flags of `demo`.
    """
    check_plot_path(arguments.plot, {})
    # Imported after the check, because importing PyTorch takes seconds.
    from headstart.comparison.demo import run_demo
    from headstart.comparison.text_demo import run_text_demo

    (run_text_demo if arguments.text else run_demo)(Path(arguments.plot))
