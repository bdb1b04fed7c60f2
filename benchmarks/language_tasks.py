"""Test loss after equal numbers of steps, for masked and encoder-decoder models."""

import argparse
from functools import cache, partial

import torch
import transformers

import headstart
from benchmarks.language_architectures import Size
from benchmarks.language_data import load_corpus
from benchmarks.language_training import MAX_GRADIENT_NORM, WARMUP_FRACTION, make_optimizers
from benchmarks.reporting import print_header, print_row

SIZE = Size(depth=2)
MASK_ID = SIZE.vocab_size
PAD_ID = SIZE.vocab_size + 1
MASK_FRACTION = 0.15
BASE_LR = 4e-3
TASKS = ("bert", "t5", "bart")


def make_task_model(task):
    """Return a model of `SIZE` for one of `TASKS`, with its own initialization."""
    hidden_size = 4 * SIZE.width
    shared = {"vocab_size": PAD_ID + 1, "pad_token_id": PAD_ID, "hidden_size": SIZE.width}
    shared |= {"num_hidden_layers": SIZE.depth, "num_attention_heads": 2}
    if task == "bert":
        config = transformers.BertConfig(intermediate_size=hidden_size, **shared)
        return transformers.BertForMaskedLM(config)
    if task == "t5":
        settings = {"d_kv": 32, "d_ff": hidden_size, "num_decoder_layers": SIZE.depth}
    else:
        settings = {"encoder_ffn_dim": hidden_size, "decoder_ffn_dim": hidden_size}
        settings |= {"decoder_layers": SIZE.depth, "decoder_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        task, decoder_start_token_id=PAD_ID, **shared, **settings
    )
    return transformers.AutoModelForSeq2SeqLM.from_config(config)


@cache
def load_task_data(task, part):
    """Return the "train", "validation" or "test" `part` as a dict of tensors.

    BERT fills in masked tokens, and T5 and BART continue a text.
    """
    rows = getattr(load_corpus("manual", SIZE.vocab_size, SIZE.context_length), part)
    if task == "bert":
        is_masked = (
            torch.rand(rows.shape, generator=torch.Generator().manual_seed(0)) < MASK_FRACTION
        )
        return {"input_ids": rows.where(~is_masked, MASK_ID), "labels": rows.where(is_masked, -100)}
    source, continuation = rows.chunk(2, dim=1)
    return {"input_ids": source.contiguous(), "labels": continuation.contiguous()}


@cache
def compute_losses(task, uses_headstart, step_count, lr_exponent):
    """Train once, and return the validation loss and the test loss."""
    torch.manual_seed(0)
    model = make_task_model(task)
    train = load_task_data(task, "train")
    if uses_headstart:
        headstart.initialize(model, train, seed=0)
    (optimizer,) = make_optimizers(model, "adamw", BASE_LR * 2**lr_exponent)
    warmup_steps = int(WARMUP_FRACTION * step_count)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, warmup_steps, step_count)
    generator = torch.Generator().manual_seed(0)
    shape = step_count, SIZE.batch_size
    for indices in torch.randint(len(train["labels"]), shape, generator=generator):
        model(**{name: values[indices] for name, values in train.items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    model.eval()
    with torch.no_grad():
        return [model(**load_task_data(task, part)).loss.item() for part in ("validation", "test")]


def tune_test_loss(task, uses_headstart, step_count):
    """Return the test loss at the learning rate that minimizes the validation loss."""
    get_losses = partial(compute_losses, task, uses_headstart, step_count)
    exponent = 0
    for direction in (1, -1):
        while get_losses(exponent + direction) < get_losses(exponent):
            exponent += direction
    return get_losses(exponent)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    print_header("Model", "Own initialization", "`auto`")
    for task in arguments.tasks:
        print_row(task, *(tune_test_loss(task, flag, arguments.steps) for flag in (False, True)))


if __name__ == "__main__":
    main()
