"""Train a small Llama from scratch with the `Trainer` and `HeadstartCallback`.

    python examples/transformers_llama.py

The text is the source of Python's standard library, so nothing is downloaded. Add
`--no-headstart` to train from Hugging Face's own initialization instead.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

from headstart.integrations.transformers import HeadstartCallback

VOCAB_SIZE = 1024
CONTEXT_LENGTH = 128
MAX_FILE_CHARACTERS = 10_000
VALIDATION_FILE_COUNT = 4


def make_samples(tokenizer, texts):
    """Concatenate the tokens of `texts`, and cut them into samples of `CONTEXT_LENGTH`."""
    ids = torch.tensor([token for text in tokenizer.encode_batch(texts) for token in text.ids])
    rows = ids.unfold(0, CONTEXT_LENGTH, CONTEXT_LENGTH)
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    parser = argparse.ArgumentParser(description="Train a small Llama on Python source.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--no-headstart", action="store_true")
    arguments = parser.parse_args()
    set_seed(0)

    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [path.read_text("utf-8")[:MAX_FILE_CHARACTERS] for path in paths]
    train_texts = texts[:-VALIDATION_FILE_COUNT]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(train_texts, vocab_size=VOCAB_SIZE, show_progress=False)

    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=128,
        intermediate_size=344,
        num_hidden_layers=3,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    callback = HeadstartCallback()
    trainer = Trainer(
        LlamaForCausalLM(config),
        TrainingArguments(
            output_dir="llama",
            max_steps=arguments.steps,
            learning_rate=4e-3,
            warmup_steps=arguments.steps // 10,
            save_strategy="no",
            report_to=[],
        ),
        train_dataset=make_samples(tokenizer, train_texts),
        eval_dataset=make_samples(tokenizer, texts[-VALIDATION_FILE_COUNT:]),
        callbacks=[] if arguments.no_headstart else [callback],
    )
    trainer.train()
    if not arguments.no_headstart:
        print(callback.report)
    print(f"validation loss {trainer.evaluate()['eval_loss']:.3f} after {arguments.steps} steps")


if __name__ == "__main__":
    main()
