"""Run the scripts in examples/ that need a framework or a launcher."""

import os
import re
from pathlib import Path

import pytest

from tests.integrations.support import run_script

pytestmark = pytest.mark.slow


def parse_accuracies(output):
    return [float(value) for value in re.findall(r"accuracy (\d\.\d+)", output)]


def test_lightning_example_beats_default_initialization(tmp_path):
    output = run_script("examples/lightning_images.py", working_directory=tmp_path)
    default_accuracy, headstart_accuracy = parse_accuracies(output)
    assert headstart_accuracy > max(default_accuracy, 0.93)


def test_torchrun_example_prints_same_results_on_both_ranks(tmp_path):
    output = run_script(
        "examples/torchrun_digits.py", working_directory=tmp_path, use_torchrun=True
    )
    rank_0_lines = re.findall("rank 0 (.*)", output)
    assert len(rank_0_lines) == 2
    assert re.findall("rank 1 (.*)", output) == rank_0_lines
    assert min(parse_accuracies(output)) > 0.9


def test_llama_example_writes_the_circuit_and_predicts_before_training(tmp_path):
    output = run_script("examples/transformers_llama.py", "--steps=1", working_directory=tmp_path)
    assert "induction circuit: copies" in output
    # Predicting all 1,024 tokens equally has a loss of 6.9.
    assert float(re.findall(r"validation loss (\S+)", output)[0]) < 5.5


@pytest.mark.skipif(
    not (os.environ.get("HEADSTART_CHECKPOINTS") and os.environ.get("HEADSTART_DATA")),
    reason="downloads a checkpoint and reads the SMS spam dataset",
)
def test_transformers_example_is_accurate_at_step_zero(tmp_path):
    data_path = Path(os.environ["HEADSTART_DATA"]).resolve() / "sms_spam.csv"
    output = run_script(
        "examples/transformers_messages.py", data_path, "--steps=5", working_directory=tmp_path
    )
    assert parse_accuracies(output)[0] > 0.94
