"""The stored form of a table model, in model files and in pickles.

A key map goes from field names, which may change, to stored keys, which never do. A field that is
not in its class's map is not stored.
"""

from copy import deepcopy
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from headstart.methods import METHODS, resolve_method
from headstart.network.format import (
    KeyMap,
    create_pickle_state,
    decode_fields,
    decode_method,
    encode_fields,
    encode_method,
)
from headstart.network.model_file import Arrays, Record
from headstart.tables import ensemble_format
from headstart.tables.backtest_format import decode_backtest, encode_backtest
from headstart.tables.fit_loop import TrainingLog
from headstart.tables.labels import decode_labels, encode_labels
from headstart.tables.migration import migrate_column_formats
from headstart.tables.parsing.formats import ColumnFormat
from headstart.tables.preprocessing import Preprocessor, SparsePreprocessor, TablePreprocessor
from headstart.tables.preprocessing.categorical import CategoricalColumn
from headstart.tables.preprocessing.column import Column, DroppedColumn
from headstart.tables.preprocessing.datetime import DatetimeColumn, TimeColumn
from headstart.tables.preprocessing.drift import TrainingProfile
from headstart.tables.preprocessing.numeric import NumericColumn
from headstart.tables.preprocessing.piecewise_linear import PiecewiseLinearEncoder
from headstart.tables.preprocessing.scaling import RobustScaler
from headstart.tables.preprocessing.schema import Schema
from headstart.tables.preprocessing.target import (
    TARGET_ENCODERS,
    ClassEncoder,
    ContinuousEncoder,
    MultilabelEncoder,
    TargetEncoder,
)
from headstart.tables.preprocessing.text import TextColumn
from headstart.tables.settings import Settings
from headstart.tables.validation import Score

if TYPE_CHECKING:
    from headstart.tables.model import TableModel

ModelT = TypeVar("ModelT", bound="TableModel")

SETTINGS_KEYS = {
    "task": "task",
    "loss": "loss",
    "n_estimators": "n_estimators",
    "layers": "layers",
    "hidden_sizes": "hidden",
    "activation": "activation",
    "init": "init",
    "l2": "l2",
    "batch_l2": "batch_l2",
    "dropout": "dropout",
    "optimizer": "optimizer",
    "learning_rate": "learning_rate",
    "schedule": "schedule",
    "invscaling_power": "power",
    "batch_size": "batch_size",
    "shuffle": "shuffle",
    "momentum": "momentum",
    "nesterov": "nesterov",
    "beta_2": "beta_2",
    "epsilon": "epsilon",
    "steps": "steps",
    "max_epochs": "epochs",
    "max_evaluations": "max_evaluations",
    "early_stopping": "early_stopping",
    "validation_fraction": "held_out",
    "max_stalled_epochs": "patience",
    "tol": "tol",
    "allow_constant": "allow_constant",
    "seed": "seed",
    "progress": "progress",
}
SCORE_KEYS = {
    "metric": "metric",
    "value": "value",
    "baseline": "baseline",
    "row_count": "rows",
    "is_validation": "held_out",
}
LOG_KEYS = {
    "epoch_losses": "epoch_costs",
    "validation_scores": "scores",
    "samples_seen": "rows_seen",
    "reached_limit": "cut_short",
}

_BASE_COLUMN_KEYS = {"name": "name", "detail": "detail"}
_SCALAR_COLUMN_KEYS = {"has_missing_indicator": "has_holes", "tokens": "tokens"}
_TOKEN_COLUMN_KEYS = _BASE_COLUMN_KEYS | {"scores": "scores"}
COLUMN_KEYS: dict[type[Column], KeyMap] = {
    DroppedColumn: _BASE_COLUMN_KEYS,
    NumericColumn: _BASE_COLUMN_KEYS | _SCALAR_COLUMN_KEYS,
    DatetimeColumn: _BASE_COLUMN_KEYS | _SCALAR_COLUMN_KEYS | {"periods": "cycles"},
    TimeColumn: _BASE_COLUMN_KEYS | _SCALAR_COLUMN_KEYS | {"periods": "cycles"},
    CategoricalColumn: _TOKEN_COLUMN_KEYS | {"categories": "words", "hash_bucket_count": "spare"},
    TextColumn: _TOKEN_COLUMN_KEYS | {"vocabulary": "words"},
}
_COLUMN_TYPES = {column_type.kind: column_type for column_type in COLUMN_KEYS}

_TARGET_KEYS = {"name": "name", "out_features": "units"}

# The keys of these maps name arrays.
SCALER_KEYS = {
    "center": "scaling.centre",
    "gain": "scaling.gain",
    "lower_bound": "scaling.low",
    "upper_bound": "scaling.high",
    "heavy_tail_indices": "scaling.tails",
    "softsign_scale": "scaling.knees",
}
PIECEWISE_KEYS = {
    "source_indices": "ramps.source",
    "bin_centers": "ramps.middle",
    "slopes": "ramps.slope",
}
PROFILE_KEYS = {
    "minimum": "profile.minimum",
    "maximum": "profile.maximum",
    "lower_quantile": "profile.lower_quantile",
    "upper_quantile": "profile.upper_quantile",
    "atypical_fraction": "profile.atypical_fraction",
    "missing_fraction": "profile.missing_fraction",
}
_SPARSE_KEYS = {"gain": "gain"}
_CONTINUOUS_TARGET_KEYS = {"center": "target.centre", "scale": "target.scale"}
_CONTINUOUS_TARGET_OPTION_KEYS = {"loss_name": "loss", "non_negative_indices": "non_negative"}


def _encode_preprocessor(preprocessor: Preprocessor) -> tuple[Record, Arrays]:
    if isinstance(preprocessor, SparsePreprocessor):
        return {"sparse": True}, encode_fields(preprocessor, _SPARSE_KEYS)
    columns = [
        {"kind": column.kind} | encode_fields(column, COLUMN_KEYS[type(column)])
        for column in preprocessor.columns
    ]
    arrays = {"flag_means": preprocessor.binary_means}
    arrays |= encode_fields(preprocessor.scaler, SCALER_KEYS)
    arrays |= encode_fields(preprocessor.piecewise_encoder, PIECEWISE_KEYS)
    schema = preprocessor.schema
    if schema.profile is not None:
        arrays |= encode_fields(schema.profile, PROFILE_KEYS)
    description = {
        "columns": columns,
        "named": preprocessor.has_names,
        "formats": [column_format.to_record() for column_format in schema.formats],
        "integer_labels": schema.has_integer_labels,
    }
    return description, arrays


def _decode_schema(description: Record, arrays: Arrays, metadata: Record) -> Schema:
    if "formats" not in description:
        return Schema(migrate_column_formats(description["columns"], metadata))
    has_profile = PROFILE_KEYS["minimum"] in arrays
    return Schema(
        formats=[ColumnFormat.from_record(record) for record in description["formats"]],
        has_integer_labels=description["integer_labels"],
        profile=decode_fields(TrainingProfile, arrays, PROFILE_KEYS) if has_profile else None,
    )


def _decode_preprocessor(description: Record, arrays: Arrays, metadata: Record) -> Preprocessor:
    if "sparse" in description:
        return decode_fields(SparsePreprocessor, arrays, _SPARSE_KEYS)
    columns = []
    for record in description["columns"]:
        column_type = _COLUMN_TYPES[record["kind"]]
        columns.append(decode_fields(column_type, record, COLUMN_KEYS[column_type]))
    return TablePreprocessor(
        columns=columns,
        has_names=description["named"],
        schema=_decode_schema(description, arrays, metadata),
        scaler=decode_fields(RobustScaler, arrays, SCALER_KEYS),
        piecewise_encoder=decode_fields(PiecewiseLinearEncoder, arrays, PIECEWISE_KEYS),
        binary_means=arrays["flag_means"],
    )


def _encode_target(target: TargetEncoder) -> tuple[Record, Arrays]:
    description = {"task": target.task} | encode_fields(target, _TARGET_KEYS)
    if isinstance(target, ClassEncoder):
        description |= encode_labels(target.classes)
    if isinstance(target, ContinuousEncoder):
        description |= encode_fields(target, _CONTINUOUS_TARGET_OPTION_KEYS)
        return description, encode_fields(target, _CONTINUOUS_TARGET_KEYS)
    # Format 1 stores these arrays for every task.
    return description, {key: np.zeros(0) for key in _CONTINUOUS_TARGET_KEYS.values()}


def _decode_target(description: Record, arrays: Arrays) -> TargetEncoder:
    encoder_type = TARGET_ENCODERS[description["task"]]
    if encoder_type is ClassEncoder:
        classes = decode_labels(description)
        return decode_fields(ClassEncoder, description, _TARGET_KEYS, classes=classes)
    if encoder_type is ContinuousEncoder:
        keys = _TARGET_KEYS | _CONTINUOUS_TARGET_KEYS | _CONTINUOUS_TARGET_OPTION_KEYS
        return decode_fields(ContinuousEncoder, description | arrays, keys)
    return decode_fields(MultilabelEncoder, description, _TARGET_KEYS)


def has_preprocessor(description: Record) -> bool:
    """Return whether `description` is of a fitted table model, rather than of a bare network."""
    return "preparation" in description


def encode_model(model: "TableModel") -> tuple[Record, Arrays]:
    """Return the description of `model` and its arrays by name, as a model file stores them."""
    settings = encode_fields(model.settings, SETTINGS_KEYS)
    settings["init"] = resolve_method(model.settings.init).name
    description: Record = {
        "settings": settings,
        "notes": model.metadata,
        "log": encode_fields(model.log, LOG_KEYS),
        "score": model.score and encode_fields(model.score, SCORE_KEYS),
    }
    if not hasattr(model, "members"):
        return description, {}
    description["rows"] = model.row_count
    member_records, arrays = ensemble_format.encode_members(model.members)
    description |= member_records
    arrays |= ensemble_format.encode_intervals(model.intervals)
    if model.feature_importances is not None:
        arrays["importances"] = model.feature_importances
    if model.backtest is not None:
        description["backtest"], backtest_arrays = encode_backtest(model.backtest, SCORE_KEYS)
        arrays |= backtest_arrays
    description["preparation"], preprocessor_arrays = _encode_preprocessor(model.preprocessor)
    description["target"], target_arrays = _encode_target(model.target)
    return description, arrays | preprocessor_arrays | target_arrays


def decode_model(model_class: type[ModelT], description: Record, arrays: Arrays) -> ModelT:
    """Invert `encode_model`, as an instance of `model_class`."""
    init = decode_method(description["settings"]["init"])
    if isinstance(init, str) and init.lower() not in METHODS:
        init = "auto"  # A file has only the name of a user's own initializer.
    model = model_class(decode_fields(Settings, description["settings"], SETTINGS_KEYS, init=init))
    model.metadata = dict(description["notes"])
    model.log = decode_fields(TrainingLog, deepcopy(description["log"]), LOG_KEYS)
    model.score = description["score"] and decode_fields(Score, description["score"], SCORE_KEYS)
    if has_preprocessor(description):
        model.row_count = description["rows"]
        model.members = ensemble_format.decode_members(
            description, arrays, seed=model.rng, init=init
        )
        model.member_count = len(model.members)
        model.intervals = ensemble_format.decode_intervals(arrays)
        model.feature_importances = arrays.get("importances")
        if record := description.get("backtest"):
            model.backtest = decode_backtest(record, arrays, SCORE_KEYS, seed=model.rng, init=init)
        model.preprocessor = _decode_preprocessor(
            description["preparation"], arrays, model.metadata
        )
        model.target = _decode_target(description["target"], arrays)
    return model


def encode_model_pickle(model: "TableModel") -> Record:
    """Return the contents of the model file, plus what resumed training depends on."""
    description, arrays = encode_model(model)
    description["settings"]["init"] = encode_method(model.settings.init)
    return create_pickle_state(
        description=description, arrays=arrays, rng=model.rng, split_seed=model.split_seed
    )


def decode_model_pickle(model_class: type[ModelT], state: Record) -> ModelT:
    """Invert `encode_model_pickle`, as an instance of `model_class`."""
    description = state["description"]
    model = decode_model(model_class, description, state["arrays"])
    model.rng = state["rng"]
    model.split_seed = state["split_seed"]
    if has_preprocessor(description):
        for member in model.members:
            member.network.rng = model.rng
    return model
