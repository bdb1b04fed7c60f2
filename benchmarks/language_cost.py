"""The time and the peak memory of `initialize` on large language models, with synthetic tokens."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader, Dataset

import headstart
from benchmarks.language_architectures import Size, make_model

CONTEXT_LENGTH = 1024
CLASS_COUNT = 64
GPT2_BATCH_SIZE = 2
LARGE_VOCABULARY_SIZE = 150_000


class ZipfRows(Dataset):
    """Rows that are generated on demand: Zipf frequencies, and classes that mostly cycle."""

    def __init__(self, vocab_size, token_count):
        self.member_count = vocab_size // CLASS_COUNT
        self.row_count = token_count // CONTEXT_LENGTH

    def __len__(self):
        return self.row_count

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        members = (self.member_count ** rng.random(CONTEXT_LENGTH)).astype(np.int64) - 1
        classes = rng.integers(1, 4, CONTEXT_LENGTH).cumsum() % CLASS_COUNT
        token_ids = torch.from_numpy(members * CLASS_COUNT + classes)
        return {"input_ids": token_ids, "labels": token_ids}


def measure_task(task, token_count):
    """Return the seconds of `task`, and the peak memory of this process in GB."""
    torch.manual_seed(0)
    if task == "large vocabulary":
        model = make_model("llama", Size(64, 2, LARGE_VOCABULARY_SIZE, CONTEXT_LENGTH))
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    loader = DataLoader(ZipfRows(model.config.vocab_size, token_count), GPT2_BATCH_SIZE)
    if task == "GPT-2 step":
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        # The first step also allocates the optimizer's state.
        for _, batch in zip(range(2), loader, strict=False):
            start_time = time.perf_counter()
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        seconds = time.perf_counter() - start_time
    else:
        report = headstart.initialize(model, loader, seed=0)
        print(
            report.layers[0].reason, f"; loss {report.loss_before:.2f} -> {report.loss_after:.2f}"
        )
        seconds = report.seconds
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["GPT-2 step", "GPT-2", "large vocabulary"])
    parser.add_argument("--tokens", type=int, default=50_000_000)
    arguments = parser.parse_args()
    for task in arguments.tasks:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, gigabytes = pool.submit(measure_task, task, arguments.tokens).result()
        print(f"{task}: {seconds:.1f} s, {gigabytes:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
