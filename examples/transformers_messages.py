"""Fine-tune a pretrained text encoder to classify spam, with `HeadstartCallback`.

    python examples/transformers_messages.py sms_spam.csv

The file has the columns "label" (ham or spam) and "text". It is made from the SMS Spam Collection
of Almeida and Gómez Hidalgo, in the UCI Machine Learning Repository (CC BY 4.0).
"""

import argparse

import pandas as pd
from sklearn.model_selection import train_test_split
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from headstart.integrations.transformers import HeadstartCallback
from headstart.methods import Auto

MAX_TOKEN_COUNT = 48
VALIDATION_SIZE = 256


def compute_metrics(evaluation):
    return {"accuracy": (evaluation.predictions.argmax(1) == evaluation.label_ids).mean()}


def main():
    parser = argparse.ArgumentParser(description="Fine-tune a text encoder on SMS messages.")
    parser.add_argument("messages", help="a CSV file with the columns label and text")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()
    set_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    samples = [
        {
            **tokenizer(row.text, truncation=True, max_length=MAX_TOKEN_COUNT),
            "label": int(row.label == "spam"),
        }
        for row in pd.read_csv(arguments.messages).itertuples()
    ]
    train_samples, validation_samples = train_test_split(
        samples, test_size=VALIDATION_SIZE, random_state=0
    )

    # AdamW at a fine-tuning rate needs no curvature bound, and the head is more accurate without.
    callback = HeadstartCallback(method=Auto(stable=False))
    trainer = Trainer(
        AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=2),
        TrainingArguments(
            output_dir="spam",
            max_steps=arguments.steps,
            learning_rate=2e-5,
            save_strategy="no",
            report_to=[],
        ),
        train_dataset=train_samples,
        eval_dataset=validation_samples,
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        callbacks=[callback],
    )
    trainer.train()
    print(callback.report)
    print(f"accuracy {trainer.evaluate()['eval_accuracy']:.3f} after {arguments.steps} steps")


if __name__ == "__main__":
    main()
