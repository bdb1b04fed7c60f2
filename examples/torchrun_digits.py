"""Initialize and train one model on several processes, each with its own shard of the data.

torchrun --nproc-per-node 2 examples/torchrun_digits.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import headstart

MAX_PIXEL_VALUE = 16
BATCH_SIZE = 64
STEPS = 50


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    torch.manual_seed(rank)
    X, y = map(torch.tensor, load_digits(return_X_y=True))
    X_train, X_test, y_train, y_test = train_test_split(
        X.float() / MAX_PIXEL_VALUE, y, random_state=0
    )
    X_shard = X_train[rank::world_size]
    y_shard = y_train[rank::world_size]

    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = DistributedDataParallel(network)

    def print_metrics(step):
        accuracy = (network(X_test).argmax(1) == y_test).float().mean()
        checksum = sum(parameter.sum().item() for parameter in network.parameters())
        # The newline is part of a single write, so that the ranks' lines do not interleave.
        print(f"rank {rank} at step {step}: accuracy {accuracy:.3f}, checksum {checksum}\n", end="")

    headstart.initialize(model, X_shard, y_shard)  # a collective call: every rank makes it
    print_metrics(step=0)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(STEPS):
        row_indices = torch.randint(len(y_shard), (BATCH_SIZE,))
        nn.functional.cross_entropy(model(X_shard[row_indices]), y_shard[row_indices]).backward()
        optimizer.step()
        optimizer.zero_grad()
    print_metrics(step=STEPS)


if __name__ == "__main__":
    main()
    # After `main` has released the DDP model, whose destructor can deadlock if it runs later.
    dist.destroy_process_group()
