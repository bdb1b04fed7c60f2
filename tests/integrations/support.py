"""Datasets, checks and the script launcher shared by the callback tests."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from torch.utils.data import IterableDataset

from tests.distributed import LOOPBACK_ENVIRONMENT
from tests.models import make_mlp
from tests.support import compute_accuracy, make_blobs

PROJECT_DIRECTORY = Path(__file__).parents[2]
LOOPBACK_ADDRESS = "127.0.0.1"
SCRIPT_TIMEOUT_SECONDS = 600


class SingleUseDataset(IterableDataset):
    """A stream that yields each sample once, however often it is iterated."""

    def __init__(self, samples):
        self.iterator = iter(samples)

    def __iter__(self):
        return self.iterator


def make_network(hidden_features=16, out_features=3):
    """Return a network with one hidden layer for the 6 features of `make_blobs()`."""
    return make_mlp(6, hidden_features, out_features)


def compute_state_accuracy(state):
    """Return the accuracy on `make_blobs()` of `make_network()` with the given state dict."""
    X, y = make_blobs()
    network = make_network()
    network.load_state_dict(state)
    return compute_accuracy(network(X), y)


def run_script(script, *arguments, working_directory, use_torchrun=False):
    """Run a Python script in a subprocess, and return its standard output.

    Args:
        script: The script's path, absolute or relative to the project directory.
        *arguments: Its command-line arguments.
        working_directory: Where it runs and writes its files.
        use_torchrun: Launch two ranks, which communicate on the loopback interface.
    """
    port = _find_free_port()
    command = [sys.executable]
    if use_torchrun:
        command += ["-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += [f"--master-addr={LOOPBACK_ADDRESS}", f"--master-port={port}"]
    import_paths = [str(PROJECT_DIRECTORY / "src"), str(PROJECT_DIRECTORY)]
    environment = {
        **os.environ,
        **LOOPBACK_ENVIRONMENT,
        "MASTER_ADDR": LOOPBACK_ADDRESS,
        "MASTER_PORT": str(port),
        "PYTHONPATH": os.pathsep.join(import_paths),
    }
    process = subprocess.run(
        [*command, PROJECT_DIRECTORY / script, *arguments],
        cwd=working_directory,
        env=environment,
        capture_output=True,
        text=True,
        timeout=SCRIPT_TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr[-5000:]
    return process.stdout


def _find_free_port():
    with socket.socket() as listener:
        listener.bind((LOOPBACK_ADDRESS, 0))
        return listener.getsockname()[1]
