"""Migration of the table models that release 0.1.0 stored. See `headstart.network.migration`.

Most of that release's attribute names are the stored keys of format 1, so `vars` of an old object
is already its record.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from headstart.network.format import create_pickle_state, encode_network
from headstart.network.migration import matches_checksum, register_pickled_classes
from headstart.network.model_file import Arrays, Record
from headstart.tables.parsing.formats import IMPLICIT_UTC, ColumnFormat

register_pickled_classes(
    {
        "headstart.tables.columns": ["Column"],
        "headstart.tables.course": ["Course", "Log"],
        "headstart.tables.held_out": ["Score", "Verdict"],
        "headstart.tables.preparation": ["Preparation"],
        "headstart.tables.ramps": ["Ramps"],
        "headstart.tables.scaling": ["Scaling"],
        "headstart.tables.settings": ["Settings"],
        "headstart.tables.sparse": ["SparsePreparation"],
        "headstart.tables.stream": ["Stream"],
        "headstart.tables.target": ["Target"],
    }
)


def migrate_column_formats(columns: list[Record], metadata: Record) -> list[ColumnFormat]:
    """Derive the formats under which a version 1 model parses as it did.

    Args:
        columns: The stored columns. For numbers and dates, "words" lists the missing values.
        metadata: The model's metadata, in which the command line stored its own formats.
    """
    stored_formats = metadata.get("spellings", {})
    missing_tokens = tuple(token.strip().lower() for token in metadata.get("missing", []))
    formats = []
    for column in columns:
        if column["kind"] in ("number", "date"):
            stored = ColumnFormat.from_record(
                stored_formats.get(column["name"], {}) | {"kind": column["kind"]}
            )
            # The words were stored without a final period.
            words = [word + suffix for word in column["words"] for suffix in ("", ".")]
            placeholders = (*stored.placeholders, *words)
            column_format = replace(stored, placeholders=placeholders, time_zone=IMPLICIT_UTC)
        else:
            # Only the command line read "NA" as a missing value.
            column_format = ColumnFormat("text", keep_na=metadata.get("keep_na", True))
        formats.append(replace(column_format, missing_tokens=missing_tokens))
    return formats


def migrate_table_model(attributes: Record) -> Record:
    """Convert the `attributes` of a 0.1.0 `TableModel` to the current pickle state."""
    description = {
        "settings": vars(attributes["settings"]),
        "notes": attributes["notes"],
        "log": vars(attributes["log"]),
        "score": attributes["score"] and vars(attributes["score"]),
    }
    arrays: Arrays = {}
    rng = attributes["_rng"]
    if "network" in attributes:
        network = attributes["network"]  # It has already migrated itself.
        target = attributes["target"]
        preparation = attributes["preparation"]
        rng = network.rng
        description["rows"] = attributes["rows"]
        description["network"], arrays = encode_network(network)
        description["target"] = vars(target) | {"dtype": getattr(target.classes, "dtype", None)}
        arrays |= {"target.centre": target.centre, "target.scale": target.scale}
        if hasattr(preparation, "gain"):
            description["preparation"] = {"sparse": True}
            arrays["gain"] = preparation.gain
        else:
            columns = [vars(column) for column in preparation.columns]
            description["preparation"] = {"columns": columns, "named": preparation.named}
            arrays["flag_means"] = preparation.flag_means
            for part in ("scaling", "ramps"):
                part_arrays = vars(getattr(preparation, part))
                arrays |= {f"{part}.{name}": array for name, array in part_arrays.items()}
    return create_pickle_state(
        description=description, arrays=arrays, rng=rng, split_seed=attributes["_split_seed"]
    )


def migrate_incremental_state(stream: Any) -> Record:
    """Convert a 0.1.0 `Stream` to the record that `decode_incremental_state` reads."""
    is_resumable = matches_checksum(stream._model.network.theta, stream._published)
    return {
        "buffered_rows": stream._first,
        "validation_batches": list(stream._pool.values()),
        "fit_loop": _migrate_fit_loop(stream._course) if is_resumable else None,
    }


def _migrate_fit_loop(course: Any) -> Record:
    trainer = course.trainer
    optimizer = {} if trainer._rule is None else vars(trainer._rule)
    return {
        "config": vars(trainer.recipe),
        "trainer": {
            "theta": trainer.theta,
            "checkpoint": trainer._sound,
            "average": trainer.average,
            "lr_backoff": trainer._caution,
            "first_loss": trainer._first_cost,
        },
        "optimizer": {
            "velocity": optimizer.get("_velocity", np.zeros_like(trainer.theta)),
            "step_count": optimizer.get("steps", 0),
            "squared_gradients": optimizer.get("_power"),
            "covariances": optimizer.get("_covariances", []),
            "inverses": optimizer.get("_inverses", []),
        },
        "stopping": {
            "best_loss": course._lowest_cost,
            "stalled_epochs": course._stalled,
            # Other schedules reset this attribute before every epoch.
            "lr_multiplier": course._share if course.settings.schedule == "adaptive" else 1.0,
        },
        "best": course.best and vars(course.best),
        "step_count": course._streamed,
    }
