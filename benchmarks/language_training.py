"""Initialize, train and evaluate one language model."""

import time
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import headstart
from benchmarks.language_architectures import Size, apply_baseline, make_model
from benchmarks.language_data import load_corpus

ADAMW_BETAS = (0.9, 0.99)
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 1.0
WARMUP_FRACTION = 0.1
EVALUATION_BATCH_SIZE = 32


class Case(NamedTuple):
    """What both sides of a comparison share."""

    architecture: str
    corpus: str
    optimizer: str = "adamw"
    size: Size = Size()

    def load_corpus(self):
        """Return the `Corpus`."""
        return load_corpus(self.corpus, self.size.vocab_size, self.size.context_length)


def compute_logits(model, token_ids):
    """Return the logits for all but the first of `token_ids`, shape (predictions, vocab_size)."""
    output = model(token_ids)
    return getattr(output, "logits", output)[:, :-1].flatten(0, 1)


def create_model(case, initializer, seed):
    """Return a model with the `initializer` "auto" or a baseline's, and the seconds that took."""
    torch.manual_seed(seed)
    model = make_model(case.architecture, case.size)
    train = case.load_corpus().train
    start_time = time.perf_counter()
    if initializer != "auto":
        apply_baseline(model, initializer)
    elif case.architecture == "nanogpt":
        headstart.initialize(model, train[:, :-1], train[:, 1:], seed=seed)
    else:
        headstart.initialize(model, {"input_ids": train, "labels": train}, seed=seed)
    return model, time.perf_counter() - start_time


def make_optimizers(model, name, lr):
    """Return AdamW or, for the `name` "muon", Muon on the blocks' matrices and AdamW elsewhere."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    vocab_size = max(map(len, embeddings))
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    hidden = [m for m in matrices if m not in embeddings and len(m) != vocab_size]
    hidden = hidden if name == "muon" else []
    groups = [
        {"params": [matrix for matrix in matrices if matrix not in set(hidden)]},
        {"params": vectors, "weight_decay": 0.0},
    ]
    optimizers = [torch.optim.AdamW(groups, lr, ADAMW_BETAS, weight_decay=WEIGHT_DECAY, fused=True)]
    if hidden:
        muon = torch.optim.Muon(hidden, lr, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
        optimizers.append(muon)
    return optimizers


def sample_batches(case, step_count, seed):
    """Return shuffled epochs of training rows, shape (step_count, batch_size, context_length)."""
    train = case.load_corpus().train
    row_count = step_count * case.size.batch_size
    generator = torch.Generator().manual_seed(seed)
    epoch_count = row_count // len(train) + 1
    order = torch.cat([torch.randperm(len(train), generator=generator) for _ in range(epoch_count)])
    return train[order[:row_count]].unflatten(0, (step_count, -1))


def train_model(model, case, step_count, lr, seed):
    """Train with linear warmup and decay, and return the seconds that took."""
    batches = sample_batches(case, step_count, seed).to(next(model.parameters()).device)
    optimizers = make_optimizers(model, case.optimizer, lr)
    model.train()
    start_time = time.perf_counter()
    for step, token_ids in enumerate(batches):
        logits = compute_logits(model, token_ids)
        functional.cross_entropy(logits, token_ids[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        warmup = (step + 1) / WARMUP_FRACTION
        decay = (step_count - step) / (1 - WARMUP_FRACTION)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * min(warmup, decay) / step_count
            optimizer.step()
            optimizer.zero_grad()
    return time.perf_counter() - start_time


@torch.no_grad()
def evaluate_model(model, rows):
    """Return the mean loss and the error rate on `rows` of token ids."""
    model.eval()
    totals = torch.zeros(2)
    for token_ids in rows.to(next(model.parameters()).device).split(EVALUATION_BATCH_SIZE):
        logits = compute_logits(model, token_ids)
        targets = token_ids[:, 1:].flatten()
        loss = functional.cross_entropy(logits, targets, reduction="sum")
        totals += torch.stack([loss, (logits.argmax(1) != targets).sum()]).cpu()
    return (totals / rows[:, 1:].numel()).tolist()
