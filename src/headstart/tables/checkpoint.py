"""The stored form of `partial_fit`'s state, in pickles. See `format` for the key maps' role."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

from headstart.network import Network
from headstart.network.format import decode_fields, encode_fields
from headstart.network.model_file import Record
from headstart.network.optimizers import OptimizerConfig, OptimizerState
from headstart.network.trainer import TrainerState
from headstart.tables.fit_loop import FitLoop
from headstart.tables.incremental import IncrementalState
from headstart.tables.model import TableModel
from headstart.tables.stopping import EpochStopping
from headstart.tables.validation import ValidationResult

# The keys of the optimizer config and of the best result date from the pickles of release 0.1.0.
CONFIG_KEYS = {
    "optimizer": "optimizer",
    "batch_size": "batch_size",
    "learning_rate": "rate",
    "l2_penalty": "penalty",
    "momentum": "momentum",
    "nesterov": "nesterov",
    "beta_2": "beta_2",
    "epsilon": "epsilon",
    "shuffle": "shuffle",
    "dropout": "dropout",
    "label_smoothing": "smoothing",
    "total_weight_decay": "forgetting",
    "input_shrinkage": "input_shrinkage",
}
OPTIMIZER_KEYS = {
    "velocity": "velocity",
    "step_count": "step_count",
    "squared_gradients": "squared_gradients",
    "covariances": "covariances",
    "inverses": "inverses",
}
RESULT_KEYS = {
    "theta": "theta",
    "logit_scale": "sharpness",
    "logit_bias": "bias",
    "row_losses": "costs",
    "score": "score",
}
_TRAINER_KEYS = {
    "theta": "theta",
    "checkpoint": "checkpoint",
    "average": "average",
    "lr_backoff": "lr_backoff",
    "first_loss": "first_loss",
}
_STOPPING_KEYS = {
    "best_loss": "best_loss",
    "stalled_epochs": "stalled_epochs",
    "lr_multiplier": "lr_multiplier",
}


def encode_incremental_state(state: IncrementalState, model: TableModel) -> Record:
    """Return what `state` holds besides `model`, whose settings, log and history it shares."""
    records = [_encode_fit_loop(fit_loop) for fit_loop in state.get_resumable_loops(model)]
    return {
        "buffered_rows": state.buffered_rows,
        "validation_batches": state.validation_pool.batches,
        "fit_loop": records[0] if records else None,
        "further_fit_loops": records[1:],
    }


def decode_incremental_state(record: Record, model: TableModel) -> IncrementalState:
    """Invert `encode_incremental_state`, for the decoded `model`."""
    state = IncrementalState(buffered_rows=record["buffered_rows"])
    for X, Y, sample_weight in record["validation_batches"]:
        state.validation_pool.add_batch(X, Y, sample_weight, replace_all=False)
    if record["fit_loop"] is not None:
        # Training writes to the arrays, which may be shared or memory-mapped.
        records = deepcopy([record["fit_loop"], *record.get("further_fit_loops", [])])
        state.fit_loops = [
            _decode_fit_loop(loop_record, model, member.network)
            for loop_record, member in zip(records, model.members, strict=True)
        ]
        state.record_exported_weights(model)
    return state


def _encode_fit_loop(fit_loop: FitLoop) -> Record:
    trainer = fit_loop.trainer
    return {
        "config": encode_fields(trainer.config, CONFIG_KEYS),
        "trainer": encode_fields(trainer.state, _TRAINER_KEYS),
        "optimizer": encode_fields(trainer.state.optimizer, OPTIMIZER_KEYS),
        "stopping": encode_fields(fit_loop.stopping, _STOPPING_KEYS),
        "best": fit_loop.best and encode_fields(fit_loop.best, RESULT_KEYS),
        "step_count": fit_loop.incremental_step_count,
    }


def _decode_fit_loop(record: Record, model: TableModel, network: Network) -> FitLoop:
    config = decode_fields(OptimizerConfig, record["config"], CONFIG_KEYS)
    optimizer = decode_fields(OptimizerState, record["optimizer"], OPTIMIZER_KEYS)
    state = decode_fields(TrainerState, record["trainer"], _TRAINER_KEYS, optimizer=optimizer)
    stopping = EpochStopping.from_settings(model.settings, incremental=True)
    log = deepcopy(model.log)
    return FitLoop(
        trainer=network.create_trainer(config, log, state),
        settings=model.settings,
        target=model.target,
        log=log,
        stopping=decode_fields(partial(replace, stopping), record["stopping"], _STOPPING_KEYS),
        best=record["best"] and decode_fields(ValidationResult, record["best"], RESULT_KEYS),
        incremental_step_count=record["step_count"],
    )
