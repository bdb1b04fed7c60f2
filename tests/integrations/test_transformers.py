"""Test the Hugging Face callback with the library's own Trainer."""

import gc
import math
import os
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import SequentialSampler
from transformers import (
    BertConfig,
    BertForMultipleChoice,
    BertForQuestionAnswering,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)

from headstart.integrations.transformers import HeadstartCallback
from tests.integrations.support import (
    SingleUseDataset,
    compute_state_accuracy,
    make_network,
    run_script,
)
from tests.support import assert_state_equal, clone_state, compute_accuracy, make_blobs

X, y = make_blobs()
SAMPLES = [{"x": x, "label": int(label)} for x, label in zip(X, y, strict=True)]
SAMPLING_MODES = ("shuffled", "sequential", "stream")


class RecordingModel(nn.Module):
    """Records the inputs of each training step, and the weights at the first step."""

    def __init__(self):
        super().__init__()
        self.net = make_network()
        self.training_inputs = []
        self.initial_state = None

    def forward(self, x, labels=None):
        if self.training:
            self.training_inputs.append(x.tolist())
            self.initial_state = self.initial_state or clone_state(self.net)
        logits = self.net(x)
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return {"loss": loss, "logits": logits}


class SequentialTrainer(Trainer):
    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)

    def compute_loss(self, model, inputs, **options):
        # On several ranks, this is a collective call.
        labels = self.accelerator.gather(inputs["labels"])
        assert len(labels) == self.args.world_size * len(inputs["labels"])
        return super().compute_loss(model, inputs, **options)


def make_arguments(output_directory, **options):
    defaults = {
        "max_steps": 6,
        "per_device_train_batch_size": 50,
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    return TrainingArguments(str(output_directory), **defaults | options)


def make_trainer(arguments, *callbacks, sampling_mode="shuffled", **options):
    """Return a trainer of a new `RecordingModel` on `SAMPLES`; `options` go to `Trainer`."""
    trainer_class = SequentialTrainer if sampling_mode == "sequential" else Trainer
    dataset = SingleUseDataset(SAMPLES) if sampling_mode == "stream" else SAMPLES
    defaults = {"model": RecordingModel(), "train_dataset": dataset}
    return trainer_class(args=arguments, callbacks=list(callbacks), **defaults | options)


def test_initializes_from_training_data_and_logs_losses(tmp_path):
    mislabeled_samples = [sample | {"label": (sample["label"] + 1) % 3} for sample in SAMPLES]
    callback = HeadstartCallback()
    arguments = make_arguments(tmp_path, eval_on_start=True)
    trainer = make_trainer(arguments, callback, eval_dataset=mislabeled_samples)
    trainer.train()
    assert compute_state_accuracy(trainer.model.initial_state) > 0.95
    initialization_log, evaluation_log = trainer.state.log_history[:2]
    assert initialization_log["headstart/loss_after"] == callback.report.loss_after < 0.5
    assert evaluation_log["eval_loss"] > 1.5


@pytest.mark.parametrize(("sampling_mode", "step_count"), [("shuffled", 12), ("stream", 6)])
def test_training_batches_are_unchanged(tmp_path, sampling_mode, step_count):
    def train_model(*callbacks):
        arguments = make_arguments(tmp_path, max_steps=step_count)
        trainer = make_trainer(arguments, *callbacks, sampling_mode=sampling_mode)
        trainer.train()
        return trainer.model

    expected_inputs = train_model().training_inputs
    model = train_model(HeadstartCallback(max_rows=120))
    assert len(expected_inputs) == step_count
    assert model.training_inputs == expected_inputs
    assert compute_state_accuracy(model.initial_state) > 0.9


def test_initializes_each_new_model_once(tmp_path):
    callback = HeadstartCallback(overwrite=True)
    trainer = make_trainer(make_arguments(tmp_path), callback)
    trainer.train()
    previous_report = callback.report
    trainer.train()
    assert callback.report is previous_report

    trainer = make_trainer(
        make_arguments(tmp_path), callback, model=None, model_init=RecordingModel
    )
    for _ in range(2):
        trainer.train()
        assert callback.report is not previous_report
        assert compute_state_accuracy(trainer.model.initial_state) > 0.95
        previous_report = callback.report


def test_checkpoint_weights_are_preserved(tmp_path):
    saved_trainer = make_trainer(make_arguments(tmp_path, save_strategy="steps", save_steps=6))
    saved_trainer.train()
    callback = HeadstartCallback(overwrite=True)
    resumed_trainer = make_trainer(make_arguments(tmp_path, max_steps=8), callback)
    resumed_trainer.train(resume_from_checkpoint=True)
    assert callback.report is None
    assert_state_equal(saved_trainer.model.net, resumed_trainer.model.initial_state)


def test_supports_mixed_precision(tmp_path):
    trainer = make_trainer(make_arguments(tmp_path, bf16=True), HeadstartCallback())
    trainer.train()
    assert compute_state_accuracy(trainer.model.initial_state) > 0.95


def make_bert_config(**options):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return BertConfig(vocab_size=12, num_hidden_layers=1, **sizes, **options)


def initialize_with_trainer(model, samples, output_directory, **options):
    """Train for one step at a learning rate of 0. Return the report and the model's own loss."""
    callback = HeadstartCallback(seed=0)
    arguments = make_arguments(output_directory, learning_rate=0.0, max_steps=1, **options)
    trainer = make_trainer(arguments, callback, model=model, train_dataset=samples)
    trainer.train()
    with torch.no_grad():
        return callback.report, float(model.eval()(**trainer.data_collator(samples))["loss"])


def test_single_label_output_is_regression_as_in_model_loss(tmp_path):
    samples = [{"input_ids": [1 + i % 2, 3 + i % 5], "label": float(i % 2)} for i in range(100)]
    model = BertForSequenceClassification(make_bert_config(num_labels=1))
    report, loss = initialize_with_trainer(model, samples, tmp_path)
    assert report.task == "regression"
    # The constant baseline has 0.25, and the curvature bound keeps the head from fitting exactly.
    assert loss < 0.08


def test_fits_question_answering_model(tmp_path):
    samples = []
    for start in torch.randint(6, (300,)).tolist():
        token_ids = torch.randint(3, 12, (8,))
        token_ids[[start, start + 2]] = torch.tensor([1, 2])
        samples.append(
            {"input_ids": token_ids, "start_positions": start, "end_positions": start + 2}
        )
    model = BertForQuestionAnswering(make_bert_config())
    _, loss = initialize_with_trainer(model, samples, tmp_path)
    assert loss < 0.5 * math.log(8)


def test_fits_multiple_choice_model(tmp_path):
    samples = []
    for label in torch.randint(4, (300,)).tolist():
        token_ids = torch.randint(3, 12, (4, 3))
        token_ids[label, 0] = 1
        samples.append({"input_ids": token_ids, "label": label})
    _, loss = initialize_with_trainer(BertForMultipleChoice(make_bert_config()), samples, tmp_path)
    assert loss < 0.5 * math.log(4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_smoothing_factor": 0.1},
        {"gradient_checkpointing": True, "gradient_accumulation_steps": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_fits_causal_language_model_to_next_token(tmp_path, options):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=12, num_hidden_layers=1, **sizes))
    sequences = (torch.arange(200)[:, None] + torch.arange(6)) % 12
    samples = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]
    report, loss = initialize_with_trainer(model, samples, tmp_path, **options)
    # Older versions divide by 6 tokens for each row, although 5 are predicted.
    assert report.loss_before == pytest.approx(math.log(12), rel=0.2)
    assert loss < 0.5 * math.log(12)
    assert model.is_gradient_checkpointing == ("gradient_checkpointing" in options)


def test_language_model_with_tied_head_is_no_worse(tmp_path):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=12, n_embd=32, n_layer=1, n_head=2))
    sequences = (torch.arange(200)[:, None] + torch.arange(6)) % 3
    samples = [{"input_ids": sequence, "labels": sequence} for sequence in sequences]
    loss_before = model.eval()(sequences, labels=sequences).loss.item()
    assert initialize_with_trainer(model, samples, tmp_path)[1] <= loss_before


def test_supports_label_names(tmp_path):
    class Model(RecordingModel):
        def forward(self, x, target):
            return super().forward(x, target)

    samples = [{"x": sample["x"], "target": sample["label"]} for sample in SAMPLES]
    model = Model()
    initialize_with_trainer(model, samples, tmp_path, label_names=["target"])
    assert compute_accuracy(model.net(X), y) > 0.95


def compute_shifted_loss(outputs, labels, num_items_in_batch):
    loss = nn.functional.cross_entropy(outputs["logits"], (labels + 1) % 3, reduction="sum")
    return loss / num_items_in_batch


class ShiftedLossTrainer(Trainer):
    def compute_loss(self, model, inputs, **options):
        labels = inputs.pop("labels")
        return compute_shifted_loss(model(**inputs), labels, len(labels))


class ShiftedStepTrainer(Trainer):
    def training_step(self, model, inputs, *arguments):
        inputs["labels"].add_(1).remainder_(3)
        return super().training_step(model, inputs, *arguments)


@pytest.mark.parametrize(
    "create_trainer",
    [
        ShiftedLossTrainer,
        ShiftedStepTrainer,
        partial(Trainer, compute_loss_func=compute_shifted_loss),
    ],
    ids=["compute_loss", "training_step", "compute_loss_func"],
)
def test_follows_custom_loss(tmp_path, create_trainer):
    model = RecordingModel()
    samples = [sample | {"label": (sample["label"] - 1) % 3} for sample in SAMPLES]
    callbacks = [HeadstartCallback()]
    create_trainer(
        model, make_arguments(tmp_path), train_dataset=samples, callbacks=callbacks
    ).train()
    assert compute_state_accuracy(model.initial_state) > 0.95


def test_report_has_smoothed_loss(tmp_path):
    model = RecordingModel()
    model.config = make_bert_config()
    report, _ = initialize_with_trainer(model, SAMPLES, tmp_path, label_smoothing_factor=0.5)
    expected_loss = nn.functional.cross_entropy(model.net(X), y, label_smoothing=0.5).item()
    assert report.loss_after == pytest.approx(expected_loss, rel=0.05)


def test_unpack_converts_batches_without_labels_key(tmp_path):
    callback = HeadstartCallback(unpack=lambda batch: (batch["x"], batch["labels"]), forward="net")
    trainer = make_trainer(make_arguments(tmp_path), callback)
    trainer.train()
    assert compute_state_accuracy(trainer.model.initial_state) > 0.95


def test_step_has_no_side_effects(tmp_path):
    class LoggingTrainer(Trainer):
        call_count = 0

        def compute_loss(self, model, inputs, **options):
            self.call_count += 1
            self.label_sums["train"].append(int(inputs["labels"].sum()))
            self.log({"call_count": self.call_count})
            return super().compute_loss(model, inputs, **options)

    def record_training(*callbacks):
        arguments = make_arguments(tmp_path, gradient_accumulation_steps=2, max_steps=2)
        trainer = LoggingTrainer(
            RecordingModel(), arguments, train_dataset=SAMPLES, callbacks=list(callbacks)
        )
        trainer.label_sums = defaultdict(list)
        trainer.train()
        return {
            "logs": [log for log in trainer.state.log_history if "call_count" in log],
            "label_sums": trainer.label_sums,
            "inputs": trainer.model.training_inputs,
            "scheduler": trainer.lr_scheduler.state_dict(),
            "optimizer_steps": [float(state["step"]) for state in trainer.optimizer.state.values()],
        }

    expected = record_training()
    assert len(expected["logs"]) == 4
    assert record_training(HeadstartCallback()) == expected


@pytest.mark.slow
def test_torchrun_ranks_have_identical_weights_and_train_on_every_row(tmp_path):
    run_script(__file__, working_directory=tmp_path, use_torchrun=True)
    for sampling_mode in SAMPLING_MODES:
        rank_0 = torch.load(tmp_path / f"{sampling_mode}-0.pt")
        rank_1 = torch.load(tmp_path / f"{sampling_mode}-1.pt")
        torch.testing.assert_close(rank_0["states"], rank_1["states"], rtol=0, atol=0)
        assert compute_state_accuracy(rank_0["states"]["initial"]) > 0.95
        assert sorted(rank_0["inputs"] + rank_1["inputs"]) == sorted(X.tolist())


def run_torchrun_worker():
    """Train one epoch in each sampling mode, and save the results as `<mode>-<rank>.pt`."""
    for sampling_mode in SAMPLING_MODES:
        arguments = make_arguments("output", max_steps=3, ddp_backend="gloo")
        trainer = make_trainer(arguments, HeadstartCallback(), sampling_mode=sampling_mode)
        trainer.train()
        model = trainer.model
        result = {
            "states": {"initial": model.initial_state, "final": clone_state(model.net)},
            "inputs": [row for batch in model.training_inputs for row in batch],
        }
        torch.save(result, f"{sampling_mode}-{os.environ['RANK']}.pt")


if __name__ == "__main__":
    run_torchrun_worker()
    # If DDP held the group's last reference, its destructor would wait for gloo's threads while
    # holding the GIL, which they may need. So the models are released first.
    gc.collect()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
