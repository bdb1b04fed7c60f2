"""Launch a function in a gloo process group on the loopback interface."""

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


def run_on_ranks(world_size, worker_fn, *args):
    """Call `worker_fn(rank, *args)` in `world_size` processes; return the results by rank."""
    # The fork server imports these modules once, for all ranks of all tests.
    multiprocessing.set_forkserver_preload(["headstart.torch", "torch._dynamo", "sklearn.datasets"])
    with TemporaryDirectory() as directory:
        result_paths = [Path(directory, f"rank-{rank}.pt") for rank in range(world_size)]
        store_uri = Path(directory, "store").as_uri()
        torch.multiprocessing.start_processes(
            _run_worker,
            args=(store_uri, result_paths, worker_fn, args),
            nprocs=world_size,
            start_method="forkserver",
        )
        return [torch.load(path, weights_only=False) for path in result_paths]


def _run_worker(rank, store_uri, result_paths, worker_fn, args):
    os.environ.update(LOOPBACK_ENVIRONMENT)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group(
        "gloo", store_uri, COLLECTIVE_TIMEOUT, world_size=len(result_paths), rank=rank
    )
    torch.save(worker_fn(rank, *args), result_paths[rank])
    dist.barrier()
    dist.destroy_process_group()
