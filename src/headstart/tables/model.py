"""An ensemble of networks together with the preprocessing of its table."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np

from headstart.network import History, Network
from headstart.network.dataset import ArrayDataset, Matrix
from headstart.network.format import upgrade_pickle_state
from headstart.network.gradient_check import compute_gradient_error
from headstart.network.model_file import Record, StrPath, read_model, write_model
from headstart.tables import defaults, prediction, variants
from headstart.tables import format as table_format
from headstart.tables.backtest import Backtest, TrainedMembers, run_backtest
from headstart.tables.data import (
    TrainingData,
    fit_preprocessor,
    materialize_if_small,
    select_weighted_rows,
)
from headstart.tables.ensemble import (
    Member,
    check_ensemble_size,
    create_network_like,
)
from headstart.tables.ensemble_training import create_tasks, fit_intervals, train_ensemble
from headstart.tables.fit_loop import FitLoop, TrainingLog
from headstart.tables.folds import (
    MIN_ROWS_FOR_VALIDATION,
    count_validation_rows,
    encode_groups,
    iter_folds,
)
from headstart.tables.importance import normalize_importances
from headstart.tables.intervals import IntervalModel
from headstart.tables.member_training import MemberTask, initialize_network
from headstart.tables.migration import migrate_table_model
from headstart.tables.parallel import limit_blas_threads
from headstart.tables.preprocessing import Column, Preprocessor, TablePreprocessor, TargetEncoder
from headstart.tables.preprocessing.inputs import to_table
from headstart.tables.preprocessing.target import (
    ContinuousEncoder,
    TargetOptions,
    fit_target_encoder,
)
from headstart.tables.preprocessing.target_scores import ScoreTargets
from headstart.tables.settings import Settings
from headstart.tables.validation import Score, compute_score

_MAX_COLUMNS_IN_MESSAGE = 5

# X and y, and optionally sample weights.
ValidationData = tuple[Any, ...]


class TableModel:
    """A preprocessor, a target encoder and networks. `fit` is `prepare_data`, then `train`.

    In the methods, `X` is a DataFrame, array or sparse matrix of shape (row_count, column_count),
    and `y` has shape (row_count,) or (row_count, target_count).

    Attributes:
        members: The networks. Until the first `train` there may be only the first.
        member_count: Their number after `train`.
        row_count: The number of rows that the preprocessor was fitted on.
        metadata: JSON data that the caller stores in the model file.
        log: The record of all training so far.
        score: The result of the latest `train`.
        feature_importances: From the latest `train`, shape (column_count,). They sum to 1.
        intervals: From the latest `train`, if it was of a regression with validation rows.
        backtest: From the latest `train`, if the model depends on a date.
        rng: The source of all randomness but the validation split.
        split_seed: Seeds that split, so that resumed training validates on the same rows.
    """

    preprocessor: Preprocessor
    target: TargetEncoder
    members: list[Member]
    member_count: int
    row_count: int

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self.metadata: dict[str, Any] = {}
        self.log = TrainingLog()
        self.score: Score | None = None
        self.feature_importances: np.ndarray | None = None
        self.intervals: IntervalModel | None = None
        self.backtest: Backtest | None = None
        self.rng = np.random.default_rng(self.settings.seed)
        self.split_seed = int(self.rng.integers(2**32))

    def __getstate__(self) -> Record:
        return table_format.encode_model_pickle(self)

    def __setstate__(self, state: Record) -> None:
        state = upgrade_pickle_state(state, migrate_table_model)
        vars(self).update(vars(table_format.decode_model_pickle(TableModel, state)))

    @property
    def task(self) -> str:
        return self.target.task

    @property
    def classes(self) -> np.ndarray | None:
        return self.target.get_classes()

    @property
    def target_name(self) -> str | None:
        return self.target.name

    @property
    def columns(self) -> list[Column]:
        return self.preprocessor.columns

    @property
    def network(self) -> Network:
        """The first member's network, whose inputs are exactly the preprocessed features."""
        return self.members[0].network

    @property
    def layers(self) -> tuple[int, ...]:
        return self.network.layers

    @property
    def history(self) -> History:
        return self.network.history

    def prepare_data(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        validation_data: ValidationData | None = None,
        *,
        groups: Any = None,
        classes: Any = None,
        incremental: bool = False,
        resumable: bool = False,
    ) -> TrainingData:
        """Fit the target encoder and the preprocessor, split the rows, and initialize the network.

        Args:
            X: The table.
            y: The targets.
            sample_weight: Shape (row_count,).
            validation_data: Validation rows to use instead of splitting some off.
            groups: Shape (row_count,). The rows of a group stay on one side of the split.
            classes: Every label, if `y` may not contain them all.
            incremental: Whether these are only the first rows of many.
            resumable: Whether training will be resumed on the same rows.

        Returns:
            The argument for `train`.
        """
        settings = self.settings
        X = to_table(X)
        if 0 in X.shape:
            axis_name = "feature" if X.shape[0] else "row"
            raise ValueError(
                f"The table has 0 {axis_name}(s) (shape={X.shape}) while a minimum of 1 is "
                "required."
            )
        self.row_count = X.shape[0]
        row_indices, sample_weight = select_weighted_rows(y, self.row_count, sample_weight)
        out_features = settings.layers[-1] if settings.layers else None
        options = TargetOptions(
            settings.task,
            out_features,
            classes,
            settings.allow_constant,
            incremental,
            settings.loss,
        )
        self.target = fit_target_encoder(y, row_indices, options)
        Y = self.target.transform(y)
        group_codes = encode_groups(groups, self.row_count)
        fold_iterator = self._iter_folds(Y, row_indices, group_codes, validation_data, incremental)
        folds = list(islice(fold_iterator, 1))
        train_indices = np.setdiff1d(row_indices, folds, assume_unique=True)
        score_targets = None
        # Rows that are passed again would get scores that were fitted to their own targets.
        if settings.layers is None and not (incremental or resumable):
            score_targets = ScoreTargets(Y, row_indices, group_codes, self.rng)
        has_validation = bool(folds) or validation_data is not None
        allows_ensemble = has_validation and not (incremental or resumable)
        with limit_blas_threads(allows_ensemble or (settings.n_estimators or 1) > 1):
            features = self._fit_preprocessor(X, Y, train_indices, score_targets, incremental)

        total_rows = defaults.estimate_total_rows(len(row_indices), incremental)
        network = self._create_network(total_rows)
        self.members = [Member(network)]
        self.member_count = settings.n_estimators or 1
        if settings.n_estimators is None and allows_ensemble:
            parameter_count = network.parameter_count
            self.member_count = variants.choose_member_count(settings, total_rows, parameter_count)
        check_ensemble_size(self.member_count, network)
        folds += islice(fold_iterator, variants.count_folds(self.member_count) - 1)
        dataset = ArrayDataset(materialize_if_small(features), Y, row_indices, sample_weight)
        data = self._split_dataset(dataset, folds, validation_data)
        if incremental:
            # The first rows are too few to find rules in, so the members differ only in their seed.
            count = self.member_count
            others = [create_network_like(network, self.layers, self.rng) for _ in range(count - 1)]
            self.members = [Member(each, weight=1 / count) for each in (network, *others)]
        with limit_blas_threads(self.member_count > 1):
            for member in self.members:
                initialize_network(member.network, settings, data, total_rows)
        return data

    def prepare_additional_data(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        validation_data: ValidationData | None = None,
        *,
        groups: Any = None,
        incremental: bool = False,
    ) -> TrainingData:
        """Transform and split further rows, refitting nothing. Arguments as in `prepare_data`."""
        dataset = self._create_dataset(X, y, sample_weight)
        group_codes = encode_groups(groups, len(dataset.Y))
        fold_iterator = self._iter_folds(
            dataset.Y, dataset.row_indices, group_codes, validation_data, incremental
        )
        folds = list(islice(fold_iterator, variants.count_folds(self.member_count)))
        data = self._split_dataset(dataset, folds, validation_data)
        self.target = self.target.adapt_to(y)
        return data

    def _fit_preprocessor(
        self,
        X: Any,
        Y: np.ndarray,
        train_indices: np.ndarray,
        score_targets: ScoreTargets | None,
        incremental: bool,
    ) -> Any:
        """Set `preprocessor`, and return the features of all rows."""
        fit = partial(fit_preprocessor, X, Y, train_indices, self.target.out_features, self.rng)
        self.preprocessor, features = fit(
            score_targets=score_targets,
            expand=self.settings.layers is None,
            incremental=incremental,
        )
        if not self.preprocessor.feature_count and self.settings.allow_constant:
            # An incremental preprocessor keeps constant columns.
            self.preprocessor, features = fit(score_targets=None, expand=False, incremental=True)
        if not self.preprocessor.feature_count:
            columns = self.columns[:_MAX_COLUMNS_IN_MESSAGE]
            reasons = "; ".join(f"{column.name}: {column.detail}" for column in columns)
            raise ValueError(f"No column has anything to learn from ({reasons}).")
        return features

    def _create_network(self, total_rows: int) -> Network:
        settings = self.settings
        loss = self.target.loss
        sizes = defaults.choose_layer_sizes(settings, total_rows, self.preprocessor, self.target)
        is_smooth = loss.is_regression and not self.preprocessor.has_piecewise_features
        activation = defaults.choose_activation(settings, sizes, is_smooth)
        l2 = settings.l2 or 0
        output = loss.output_activation
        return Network(sizes, activation, output, l2, self.rng, init=settings.init, loss=loss.name)

    def _create_dataset(self, X: Any, y: Any, sample_weight: Any = None) -> ArrayDataset:
        features = self.preprocessor.transform(to_table(X))
        Y = self.target.transform(y)
        row_indices, sample_weight = select_weighted_rows(Y, features.shape[0], sample_weight)
        return ArrayDataset(materialize_if_small(features), Y, row_indices, sample_weight)

    def _iter_folds(
        self,
        Y: np.ndarray,
        row_indices: np.ndarray,
        group_codes: np.ndarray | None,
        validation_data: ValidationData | None,
        incremental: bool,
    ) -> Iterator[np.ndarray]:
        """Yield sets of `row_indices` to split off: none if there is `validation_data`."""
        count = count_validation_rows(
            self.settings, len(row_indices), self.target.out_features, incremental
        )
        if count and validation_data is None:
            rng = np.random.default_rng(self.split_seed)
            yield from iter_folds(Y, row_indices, group_codes, count, rng)

    def _split_dataset(
        self, dataset: ArrayDataset, folds: list[np.ndarray], validation_data: ValidationData | None
    ) -> TrainingData:
        validation_indices = folds[0] if folds else np.arange(0)
        validation = None
        if validation_data is not None:
            validation = self._create_dataset(*validation_data)
        elif folds:
            validation = dataset.select_rows(validation_indices)
        train_indices = np.setdiff1d(dataset.row_indices, validation_indices, assume_unique=True)
        feature_count = self.preprocessor.effective_feature_count
        return TrainingData(
            dataset.select_rows(train_indices), validation, validation_indices, feature_count, folds
        )

    def check_gradient(self, data: TrainingData) -> float:
        """Return backpropagation's relative difference from central differences on `data`."""
        network = self.network
        l2_penalty = network.l2 / len(data.train)
        return compute_gradient_error(network.architecture, network.theta, data.train, l2_penalty)

    def create_incremental_loops(self, data: TrainingData) -> list[FitLoop]:
        """Return a loop for each member that starts from its weights. See `FitLoop.create`."""
        return [
            FitLoop.create(
                member.network, self.settings, self.target, data, self.log, incremental=True
            )
            for member in self.members
        ]

    def export_incremental_weights(self, fit_loops: list[FitLoop]) -> None:
        """Take each member's weights from its loop, and discard what described the old ones."""
        pairs = zip(fit_loops, self.members, strict=True)
        self.log, *_ = [fit_loop.export_weights(member.network) for fit_loop, member in pairs]
        self.feature_importances = None
        self.intervals = None
        self.backtest = None

    def train(self, data: TrainingData, refit: bool = True) -> Self:
        """Train to completion. After an error, the weights are unchanged.

        Args:
            data: The result of `prepare_data` or `prepare_additional_data`.
            refit: Whether the default procedure ends by training on the validation rows too.
        """
        with limit_blas_threads(self.member_count > 1):
            self._train_members(data, refit)
            self._run_backtest(data, refit)
        return self

    def _run_backtest(self, data: TrainingData, refit: bool) -> None:
        self.backtest = None
        # Training that may be resumed would leave the backtest's networks behind.
        if (
            refit
            and data.validation is not None
            and isinstance(self.preprocessor, TablePreprocessor)
        ):
            assert self.feature_importances is not None
            self.backtest = run_backtest(
                self.preprocessor,
                self.target,
                data,
                self.feature_importances,
                self._train_new_members,
                np.random.default_rng(self.split_seed),
            )

    def _train_new_members(self, data: TrainingData, is_single: bool) -> TrainedMembers:
        """Train networks like this model's on `data`: one, or one of each variant that it has."""
        model = TableModel(replace(self.settings, seed=self.split_seed, progress=False))
        model.preprocessor = self.preprocessor
        model.target = self.target
        model.members = [Member(model._create_network(len(data.all_rows)))]
        model.member_count = 1 if is_single else min(self.member_count, len(variants.VARIANTS))
        initialize_network(model.network, model.settings, data, len(data.all_rows))
        model._train_members(data, refit=True)
        return TrainedMembers(model.members, model.intervals)

    def _train_members(self, data: TrainingData, refit: bool) -> None:
        first_task = MemberTask(
            member=self.members[0],
            first_network=self.network,
            variant=variants.get_variant(0),
            settings=self.settings,
            target=self.target,
            data=data,
            feature_columns=self.preprocessor.feature_columns,
            log=self.log,
            refit=refit,
            rng=self.rng,
        )
        result = train_ensemble(create_tasks(first_task, self.members, self.member_count), data)
        # A generator of its own leaves resumed training independent of the intervals.
        interval_rng = np.random.default_rng(self.split_seed)
        self.intervals = fit_intervals(result, data, self.target, interval_rng)
        self.members = result.members
        for member in self.members:
            member.network.rng = self.rng
        self.log = result.log
        self.score = compute_score(self.target, data, result.scored_rows, result.logits)
        self.feature_importances = normalize_importances(result.importances, len(self.columns))

    def replace_settings(self, settings: Settings) -> Self:
        """Return a model that shares this one's networks and resumes training with `settings`."""
        hidden_sizes = self.network.architecture.hidden_sizes
        activation = self.network.activation
        has_same_sizes = settings.hidden_sizes in (None, hidden_sizes)
        if not has_same_sizes or settings.activation not in ("auto", activation):
            raise ValueError(
                f"Training can resume only with the original hidden layer sizes {hidden_sizes} and "
                f"activation {activation!r}. Fit a new model."
            )
        if settings.n_estimators not in (None, self.member_count):
            raise ValueError(
                f"Training can resume only with the original n_estimators={self.member_count}. Fit "
                "a new model."
            )
        if settings.loss not in (None, self.network.loss):
            raise ValueError(
                f"Training can resume only with the original loss={self.network.loss!r}. Fit a new "
                "model."
            )
        model = object.__new__(type(self))
        vars(model).update(vars(self), settings=settings)
        return model

    def fit(self, X: Any, y: Any) -> Self:
        """Fit everything anew to the table `X` and the targets `y`."""
        return self.train(self.prepare_data(X, y))

    def _transform(self, X: Any) -> Matrix:
        return self.preprocessor.transform(to_table(X))

    def _compute_logits(self, features: Matrix) -> np.ndarray:
        return prediction.predict_logits(self.members, self.backtest, features)

    def predict(self, X: Any) -> np.ndarray:
        """Return labels or values for `X`, shape (row_count,) or (row_count, target_count)."""
        return self.target.predict(self._compute_logits(self._transform(X)))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities for `X`, shape (row_count, class_count)."""
        return self.target.predict_proba(self._compute_logits(self._transform(X)))

    def check_has_intervals(self) -> None:
        """Raise `ValueError`, naming the cause, if `predict_interval` is not available."""
        if not self.target.loss.is_regression:
            raise ValueError(f"Intervals are for regression, but this is a {self.task} model.")
        if self.intervals is None:
            raise ValueError(
                "This model has no intervals, because it was trained without validation rows, by "
                "partial_fit, or by release 0.1.0. Train it again on at least "
                f"{MIN_ROWS_FOR_VALIDATION} rows, with early stopping on."
            )

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return bounds that contain the target of a new row with probability `coverage`.

        Returns:
            The lower and upper bound, shape (row_count, 2) or (row_count, target_count, 2).
        """
        self.check_has_intervals()
        assert self.intervals is not None and isinstance(self.target, ContinuousEncoder)
        features = self._transform(X)
        predictions = self.target.predict_encoded(self._compute_logits(features))
        half_widths = prediction.compute_half_widths(
            self.intervals, self.backtest, features, predictions, coverage
        )
        bounds = [self.target.decode(predictions + sign * half_widths) for sign in (-1, 1)]
        return np.stack(bounds, axis=-1)

    def save(self, path: StrPath) -> None:
        """Write a model file to `path`. An existing file is replaced atomically."""
        write_model(path, *table_format.encode_model(self))

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read the model file at `path`, running no code."""
        with read_model(path) as (description, arrays):
            if table_format.has_preprocessor(description):
                return table_format.decode_model(cls, description, arrays)
        raise ValueError(f"{path} contains a network without a table. Open it with Network.load.")
