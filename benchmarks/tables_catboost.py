"""Test error and fit time beside CatBoost, LightGBM and scikit-learn's MLP, all at their defaults.

    python -m benchmarks.tables_catboost [--threads N] [--models MODEL ...] [TABLE ...]

"single" is headstart with `n_estimators=1`. The error is the log loss or the RMSE, and the coverage
is that of the 90% intervals. Each result is cached, by model and number of threads, and the report
includes the cached results of the models that this run leaves out.
"""

import argparse
import json
import os
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import compose, impute, neural_network, pipeline, preprocessing
from sklearn.metrics import log_loss, root_mean_squared_error
from threadpoolctl import threadpool_limits

from benchmarks.table_suite import DEVELOPMENT_TABLES, HELD_OUT_TABLES, TABLES, load_split
from headstart.sklearn import MLPClassifier, MLPRegressor

CACHE_DIRECTORY = Path(__file__).parent / ".cache" / "tables"
MODELS = ("headstart", "single", "catboost", "lightgbm", "mlp")
MEASURES = ["error", "seconds", "row_seconds"]
LATENCY_CALL_COUNT = 15


def make_sklearn_mlp(is_classification):
    """Return scikit-learn's MLP behind mean imputation, standardization and one-hot encoding."""
    numeric_transformer = pipeline.make_pipeline(
        impute.SimpleImputer(), preprocessing.StandardScaler()
    )
    one_hot_encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    column_transformer = compose.make_column_transformer(
        (numeric_transformer, compose.make_column_selector(dtype_include="number")),
        (one_hot_encoder, compose.make_column_selector(dtype_exclude="number")),
    )
    if is_classification:
        estimator = neural_network.MLPClassifier(random_state=0)
    else:
        estimator = compose.TransformedTargetRegressor(
            neural_network.MLPRegressor(random_state=0), transformer=preprocessing.StandardScaler()
        )
    return pipeline.make_pipeline(column_transformer, estimator)


def prepare_model(model_name, split, thread_count):
    """Return an unfitted estimator, and the training and test features in the form it takes."""
    X_train, X_test = split.X_train, split.X_test
    string_columns = list(X_train.select_dtypes(exclude="number"))
    if model_name == "catboost":
        import catboost

        model_class = (
            catboost.CatBoostClassifier if split.is_classification else catboost.CatBoostRegressor
        )
        estimator = model_class(
            cat_features=string_columns,
            thread_count=thread_count,
            verbose=False,
            allow_writing_files=False,
        )
        fill_values = dict.fromkeys(string_columns, "missing")
        return estimator, X_train.fillna(fill_values), X_test.fillna(fill_values)
    if model_name == "lightgbm":
        import lightgbm

        model_class = lightgbm.LGBMClassifier if split.is_classification else lightgbm.LGBMRegressor
        X_train = X_train.astype(dict.fromkeys(string_columns, "category"))
        return model_class(n_jobs=thread_count, verbose=-1), X_train, X_test.astype(X_train.dtypes)
    if model_name == "mlp":
        return make_sklearn_mlp(split.is_classification), X_train, X_test
    model_class = MLPClassifier if split.is_classification else MLPRegressor
    options = {"n_estimators": 1} if model_name == "single" else {}
    return model_class(random_state=0, **options), X_train, X_test


def evaluate_model(model_name, split, thread_count):
    """Return a dict of the test error, the seconds of `fit`, and those of a one-row `predict`."""
    estimator, X_train, X_test = prepare_model(model_name, split, thread_count)
    start_time = time.perf_counter()
    estimator.fit(X_train, split.y_train)
    result = {"seconds": time.perf_counter() - start_time}
    if split.is_classification:
        probabilities = estimator.predict_proba(X_test)
        result["error"] = log_loss(split.y_test, probabilities, labels=estimator.classes_)
    else:
        result["error"] = root_mean_squared_error(split.y_test, estimator.predict(X_test))
    if hasattr(estimator, "predict_interval"):
        lower, upper = estimator.predict_interval(X_test, coverage=0.9).T
        result["coverage"] = np.mean((lower <= split.y_test) & (split.y_test <= upper))
    latencies = []
    for index in range(LATENCY_CALL_COUNT):
        row = X_test.iloc[index : index + 1]
        start_time = time.perf_counter()
        estimator.predict(row)
        latencies.append(time.perf_counter() - start_time)
    return result | {"row_seconds": float(np.median(latencies))}


def get_cache_path(model_name, table_name, thread_count):
    return CACHE_DIRECTORY / f"{model_name}-{thread_count}-{table_name}.json"


def load_results(table_names, thread_count):
    """Return the cached results, with one row per table and columns (model, measure)."""
    records = {}
    for table_name in table_names:
        for model_name in MODELS:
            path = get_cache_path(model_name, table_name, thread_count)
            if path.exists():
                for measure, value in json.loads(path.read_text()).items():
                    records.setdefault((model_name, measure), {})[table_name] = value
    return pd.DataFrame(records)


def summarize_results(results):
    """Return each model's error and times over CatBoost's, by group of tables."""
    groups = {"all": TABLES, "development": DEVELOPMENT_TABLES, "held out": HELD_OUT_TABLES}
    summary = {}
    for model_name in results.columns.unique(level=0).drop("catboost"):
        all_ratios = (results[model_name] / results["catboost"])[MEASURES].dropna()
        for group_name, table_names in groups.items():
            ratios = all_ratios[all_ratios.index.isin(table_names)]
            geometric_means = np.exp(np.log(ratios).mean())
            summary[model_name, group_name] = {
                "tables": len(ratios),
                "error": geometric_means["error"],
                "median": ratios["error"].median(),
                "worst": ratios["error"].max(),
                "wins": (ratios["error"] < 1).sum(),
                "fit time": geometric_means["seconds"],
                "one-row time": geometric_means["row_seconds"],
                "one-row wins": (ratios["row_seconds"] < 1).sum(),
            }
    return pd.DataFrame(summary).T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=TABLES)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with threadpool_limits(arguments.threads):
        # Warm-up fits keep lazy imports out of the timings.
        for model_name in arguments.models:
            evaluate_model(model_name, load_split("522_pm10"), arguments.threads)
        for table_name in arguments.tables:
            split = load_split(table_name)
            for model_name in arguments.models:
                result = evaluate_model(model_name, split, arguments.threads)
                path = get_cache_path(model_name, table_name, arguments.threads)
                path.write_text(json.dumps(result))
    results = load_results(arguments.tables, arguments.threads)
    is_shown = results.columns.isin(["error", "seconds", "coverage"], level=1)
    print(results.loc[:, is_shown].to_string(float_format="%.4g", na_rep=""))
    if "catboost" in results and len(results.columns.unique(level=0)) > 1:
        print(summarize_results(results).to_string(float_format="%.3g"))


if __name__ == "__main__":
    main()
