"""Run a command, and convert any exception to a single-line message and an exit status."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from headstart.cli.arguments import UsageError, parse_arguments
from headstart.cli.console import print_to_stderr

_EXIT_SUCCESS = 0
_EXIT_FAILURE = 1
_EXIT_USAGE = 2
_EXIT_INTERRUPTED = 130  # 128 + SIGINT, as shells report it
_EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE
_EXIT_SIGNAL_OFFSET = 128


class _Terminated(BaseException):
    """The process received `signal_number`."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def _raise_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into an exception, so that temporary files are deleted."""

    def raise_terminated(signal_number: int, frame: Any) -> None:
        raise _Terminated(signal_number)

    signals = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    if threading.current_thread() is not threading.main_thread():
        signals = []
    # A signal that is ignored, as under `nohup`, or that has a handler stays so.
    signals = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in signals:
            signal.signal(number, raise_terminated)
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `headstart` command.

    Args:
        argv: The arguments after the program name, or None for `sys.argv[1:]`.

    Returns:
        The process's exit status.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parse_arguments(argv)
        # Commands are imported lazily, so that --help and usage errors do not import NumPy.
        command = import_module(f"headstart.cli.commands.{arguments.command}")
        with _raise_on_termination():
            command.run_command(arguments)
        sys.stdout.flush()
    except UsageError as error:
        print_to_stderr(f"error: {error}")
        return _EXIT_USAGE
    except KeyboardInterrupt:
        print_to_stderr("interrupted")
        return _EXIT_INTERRUPTED
    except _Terminated as termination:
        print_to_stderr("terminated")
        return _EXIT_SIGNAL_OFFSET + termination.signal_number
    except BrokenPipeError:
        # As with `| head`. Python flushes standard output at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except Exception as error:
        print_to_stderr(f"error: {_format_error(error)}")
        return _EXIT_FAILURE
    return _EXIT_SUCCESS


def _format_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory; use fewer rows or columns, or smaller --layers"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, ValueError | OSError | ImportError):
        return str(error)
    return f"internal error in headstart, please report it: {error!r}"
