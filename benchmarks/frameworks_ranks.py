"""Run a function on several processes in one gloo process group, over the loopback interface."""

import multiprocessing
import os
import sys
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
COLLECTIVE_TIMEOUT = timedelta(seconds=60)

# Ranks fork from a server process that has already imported these modules.
multiprocessing.set_forkserver_preload(["headstart.torch", "torch._dynamo", "sklearn.datasets"])


def run_on_ranks(world_size, function, *args):
    """Call `function(rank, *args)` in `world_size` processes, and return the results by rank.

    A collective call that not all ranks join fails after `COLLECTIVE_TIMEOUT`.
    """
    with TemporaryDirectory() as directory:
        torch.multiprocessing.start_processes(
            _run_rank,
            (world_size, Path(directory), function, args),
            nprocs=world_size,
            start_method="forkserver",
        )
        return [torch.load(f"{directory}/{rank}", weights_only=False) for rank in range(world_size)]


def _run_rank(rank, world_size, directory, function, args):
    """Join the process group, and save the result of `function` in `directory`."""
    os.environ.update(LOOPBACK_ENVIRONMENT)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    store_uri = (directory / "store").as_uri()
    dist.init_process_group("gloo", store_uri, COLLECTIVE_TIMEOUT, world_size, rank)
    torch.save(function(rank, *args), directory / str(rank))
    dist.barrier()
    dist.destroy_process_group()
