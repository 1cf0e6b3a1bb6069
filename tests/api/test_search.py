"""`search`: cross-validation folds, scoring, ranking and the final refit."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn import metrics
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_score,
)

import fastgd as fg
from fastgd.api.fit import load_data
from fastgd.api.search import trials
from fastgd.data import splits
from fastgd.estimators import GDClassifier
from fastgd.settings import Settings

L2_GRID = {"l2": [0.01, 1.0, 0.1]}


def get_scores(search, name="l2"):
    return {row[name]: row["score"] for row in search.table}


def get_fold_indices(X, y, cv, seed=0, groups=None, **settings):
    data = load_data(X, y, Settings(**settings))[0]
    return [
        [subset.block.row_indices for subset in split()]
        for split in splits.make_folds(data, cv, groups, seed)
    ]


@pytest.mark.parametrize("scoring", ["r2", None])
@pytest.mark.parametrize("splitter", [KFold(4), TimeSeriesSplit(3)], ids=["folds", "time"])
def test_scores_match_scikit_learn(X, y, scoring, splitter):
    search = fg.search(X, y, L2_GRID, cv=splitter.split(X), scoring=scoring)
    for l2, score in get_scores(search).items():
        fold_scores = [
            cross_val_score(
                Ridge(l2 * len(train)),
                X,
                y,
                cv=[(train, test)],
                scoring=scoring or "neg_mean_squared_error",
            )
            for train, test in splitter.split(X)
        ]
        assert score == pytest.approx(np.mean(fold_scores) * (1 if scoring else -0.5), rel=1e-4)
    assert [row["l2"] for row in search.table] == [0.01, 0.1, 1.0]
    assert (search.best_params, search.best_score) == ({"l2": 0.01}, search.table[0]["score"])
    np.testing.assert_array_equal(search.best.coef, fg.fit(X, y, l2=0.01).coef)


@pytest.mark.parametrize("scoring", [None, "accuracy", roc_auc_score])
def test_a_classifier_is_scored_with_its_labels_weights_and_offsets(X, c, scoring):
    labels = np.array(["no", "yes"])[c]
    weight = 1 + np.arange(200) % 3
    offset = X[:, 0] ** 2 / 4
    validation = X[150:], labels[150:], weight[150:], offset[150:]
    settings = {"loss": "logistic", "sample_weight": weight[:150], "offset": offset[:150]}
    search = fg.search(
        X[:150], labels[:150], L2_GRID, validation=validation, scoring=scoring, **settings
    )
    for l2, score in get_scores(search).items():
        model = fg.fit(X[:150], labels[:150], l2=l2, **settings)
        probabilities = model.predict_proba(validation[0], validation[3])[:, 1]
        metric = log_loss if scoring is None else roc_auc_score
        expected = (
            model.score(*validation)
            if scoring == "accuracy"
            else metric(validation[1], probabilities, sample_weight=validation[2])
        )
        assert score == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", ["classes", "targets"])
def test_scoring_supports_multiple_outputs(X, y, kind):
    loss, scoring = ("logistic", "accuracy") if kind == "classes" else ("squared", "r2")
    y = np.digitize(y, [-1, 1]) if kind == "classes" else np.column_stack([y, X[:, 0] - y**2])
    search = fg.search(X, y, L2_GRID, loss=loss, scoring=scoring, cv=None)
    assert search.best_score == pytest.approx(search.best.score(X, y), abs=1e-4)


def test_optimizer_scores_equal_fit_objectives_and_divergence_is_reported(X, y):
    grid = [
        {"optimizer": [fg.SGD(), fg.Adam()], "learning_rate": [0.01, 0.1], "l2": [0, 0.1]},
        {"optimizer": [fg.SGD(9.0)], "batch_size": [64]},
    ]
    search = fg.search(X, y, grid, cv=None, epochs=3)
    *finite_rows, diverged_row = search.table
    for row in finite_rows:
        optimizer = type(row["optimizer"])(row["learning_rate"])
        assert row["score"] == fg.fit(X, y, optimizer=optimizer, l2=row["l2"], epochs=3).objective
        assert row["status"] == "ok" and row["seconds"] > 0
    assert len(finite_rows) == 8 and finite_rows == sorted(
        finite_rows, key=lambda row: row["score"]
    )
    assert diverged_row["status"] == "diverged" and np.isnan(diverged_row["score"])
    header, *lines = str(search).splitlines()
    assert header.split() == ["rank", *grid[0], "batch_size", "objective", "seconds"]
    assert lines[-1].split()[:4] == ["9", "SGD(9)", "64", "-"] and lines[-1].endswith("diverged")
    assert len(pd.DataFrame(search.table)) == 9
    assert str(pickle.loads(pickle.dumps(search))) == str(search)


def test_search_raises_if_every_candidate_diverges(X, y):
    with pytest.raises(fg.DivergenceError, match="Every candidate diverged") as exception_info:
        fg.search(X, y, {"learning_rate": [9, 99]}, optimizer=fg.SGD())
    assert exception_info.value.suggested_rate < 9


def test_next_candidate_is_selected_if_refit_diverges(X, y):
    X = np.vstack([X, np.full((1, 3), 100.0)])
    row_indices = np.arange(200)
    grid = {"learning_rate": [0.1, 1e-5]}
    cv = [(row_indices[:150], row_indices[150:])]
    search = fg.search(X, np.append(y, 0), grid, cv=cv, optimizer=fg.SGD())
    assert search.best_params == {"learning_rate": 1e-5} and search.table[1]["status"] == "diverged"


@pytest.mark.parametrize(
    ("grid", "expected_l1_values"),
    [
        ({"l1": [0.01, 1.0, 0, 0.1]}, [0]),
        ([{"l1": [l1], "l2": [3 * l1]} for l1 in (0.1, 0.01)], []),
        ({"l1": [0.01, 0.1], "l2": [0.5]}, [0.1, 0.01]),
    ],
)
def test_penalty_grid_uses_path_or_warm_start_from_stronger_penalty(
    X, y, monkeypatch, grid, expected_l1_values
):
    init_by_l1 = {}
    fit_dataset = trials.fit_dataset

    def record_init(train, validation, settings, start_time):
        init_by_l1[settings.l1] = settings.init
        return fit_dataset(train, validation, settings, start_time)

    monkeypatch.setattr(trials, "fit_dataset", record_init)
    search = fg.search(X, y, grid, cv=None)
    assert list(init_by_l1) == expected_l1_values and (
        not expected_l1_values or init_by_l1[expected_l1_values[-1]] is not None
    )
    for row in search.table:
        assert row["score"] == pytest.approx(fg.fit(X, y, **search.params(row)).objective)


def test_results_are_independent_of_threads_and_folds_are_not_copied():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60_000, 50))
    y = X[:, 0] + rng.normal(size=len(X))
    grid = {"optimizer": ["auto", fg.SGD(0.01)], "l2": [0.1, 0.01]}
    serial = fg.search(X, y, grid, cv=3, threads=1)
    threaded = fg.search(X, y, grid, cv=3, threads=7)
    assert [row["score"] for row in threaded.table] == [row["score"] for row in serial.table]
    np.testing.assert_array_equal(threaded.best.coef, serial.best.coef)
    tracemalloc.start()
    fg.search(X, y, grid, cv=3, threads=1, scoring="r2")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < X.nbytes / 3


def test_scores_are_independent_of_storage_format(X, y):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    dense, sparse, named = (
        fg.search(features, y, L2_GRID, scoring="r2") for features in (X, sp.coo_array(X), frame)
    )
    assert get_scores(sparse) == pytest.approx(get_scores(dense), rel=1e-3)
    assert get_scores(named) == pytest.approx(get_scores(dense), rel=1e-6)
    np.testing.assert_allclose(named.best.predict(frame[["c", "a", "b"]]), dense.best.predict(X))


def test_chunks_are_scored_on_a_validation_set(disable_chunk_cache, X, y):
    chunks = [(X[:70], y[:70]), (X[70:150], y[70:150])]
    validation = (X[150:], y[150:])
    in_memory = fg.search(X[:150], y[:150], L2_GRID, validation=validation)
    assert get_scores(fg.search(chunks, None, L2_GRID, validation=validation)) == pytest.approx(
        get_scores(in_memory), rel=1e-3
    )
    with pytest.raises(ValueError, match="only from data in memory"):
        fg.search(chunks, None, L2_GRID)


def test_class_weight_in_grid_affects_fit_but_not_scoring(X, c):
    grid = {"class_weight": [None, {1: 9}]}
    settings = {"loss": "logistic", "l2": 0.01}
    train = np.arange(150)
    test = np.arange(150, 200)
    for row in fg.search(X, c, grid, cv=[(train, test)], **settings).table:
        model = fg.fit(X[train], c[train], class_weight=row["class_weight"], **settings)
        assert row["score"] == pytest.approx(
            log_loss(c[test], model.predict_proba(X[test])), rel=1e-3
        )


def test_different_losses_are_compared_by_common_metric(X, y):
    search = fg.search(X, y, {"loss": [fg.losses.Huber(0.01), "squared"]}, l2=0.1)
    assert search.metric == "held-out R²" and search.best_params == {"loss": "squared"}
    with pytest.raises(ValueError, match="needs y >= 0"):
        fg.search(X, y, {"loss": ["squared", "poisson"]})


def test_refit_includes_validation_fraction_unless_early_stopping_uses_it(X, y):
    search = fg.search(X, y, L2_GRID, validation=0.25)
    assert search.best_score == pytest.approx(
        fg.fit(X, y, l2=0.01, validation=0.25).validation_history[-1], rel=1e-3
    )
    np.testing.assert_array_equal(search.best.coef, fg.fit(X, y, l2=0.01).coef)
    settings = {"optimizer": fg.SGD(0.1), "validation": 0.25, "stop": fg.stopping.NoImprovement(1)}
    stopped = fg.search(X, y, L2_GRID, cv=3, **settings)
    np.testing.assert_array_equal(stopped.best.coef, fg.fit(X, y, l2=0.01, **settings).coef)


def test_folds_are_stratified_over_rows_of_positive_weight(X):
    labels = np.repeat([0, 1, 2, 3], [140, 54, 5, 1])
    weight = np.arange(200) >= 40
    folds = get_fold_indices(X, labels, 5, loss="logistic", sample_weight=weight)
    for train, test in folds:
        assert sorted([*train, *test]) == list(range(40, 200))
        assert np.bincount(labels[test], minlength=4).tolist() in ([20, 11, 1, 0], [20, 10, 1, 0])
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(40, 199))
    assert not np.array_equal(
        get_fold_indices(X, labels, 5)[0][1], get_fold_indices(X, labels, 5, seed=1)[0][1]
    )


def test_validation_split_is_stratified_and_retains_each_class_for_training(X):
    labels = np.repeat([0, 1, 2], [150, 49, 1])
    _, test = load_data(X, labels, Settings(loss="logistic", validation=0.2))
    assert np.bincount(labels[test.block.row_indices], minlength=3).tolist() == [30, 10, 0]
    with pytest.raises(ValueError, match="too few"):
        fg.fit(X[:2], [0, 1], loss="logistic", validation=0.5)


@pytest.mark.parametrize(
    ("grid", "settings", "message"),
    [
        ({"l2": []}, {}, "grid is empty"),
        ({"l2": 0.1}, {}, "must be a list of values"),
        ([0.1, 1], {}, "grid must be a dict"),
        ({"alpha": [1]}, {}, "alpha is not a setting"),
        ({"learning_rate": [1]}, {}, "nor of optimizer='auto'"),
        ({"l2": [1, -1]}, {}, "l2 must be in"),
        ({"offset": [None]}, {}, "all candidates share offset"),
        ({"loss": ["squared", "logistic"]}, {}, "mixes classification and regression"),
        (L2_GRID, {"l2": 1}, "l2 is both"),
        (L2_GRID, {"cv": 1}, "cv must be at least 2"),
        (L2_GRID, {"cv": 201}, "too few for 201 folds"),
        (L2_GRID, {"cv": "five"}, "cv must be"),
        (L2_GRID, {"groups": [1, 2]}, "groups has 2"),
        (L2_GRID, {"groups": [1, 2] * 100}, "2 groups are too few"),
        (L2_GRID, {"groups": [1, np.nan] * 100}, "groups has a missing value"),
        (L2_GRID, {"groups": range(200), "validation": 0.2}, "groups needs folds"),
        (L2_GRID, {"groups": range(200), "cv": [([0], [1])]}, "groups needs cv"),
        (L2_GRID, {"scoring": "mse"}, "'mse' is not a valid scoring"),
        (L2_GRID, {"scoring": lambda y, predicted: np.nan}, "not finite for any candidate"),
        ({"loss": ["squared", "huber"]}, {"scoring": "loss"}, "cannot be compared"),
        (L2_GRID, {"cv": [([0, 1], [200])]}, "row numbers from 0 to 199"),
        (L2_GRID, {"scoring": "accuracy"}, "scoring must be"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(X, y, grid, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fg.search(X, y, grid, **settings)


def test_scoring_function_receives_means_under_log_link(X, y):
    def compute_r2(y, predicted):
        return 1 - np.mean((y - predicted) ** 2) / y.var()

    custom, named = (
        fg.search(X, np.exp(y / 3), L2_GRID, loss="poisson", scoring=scoring)
        for scoring in (compute_r2, "r2")
    )
    assert get_scores(custom) == pytest.approx(get_scores(named))


def compute_bias(y, predicted):
    return abs(np.mean(predicted - y))


@pytest.mark.parametrize("cv", [3, LeaveOneOut()], ids=["folds", "single rows"])
@pytest.mark.parametrize(
    "scoring",
    [
        metrics.mean_squared_error,
        metrics.mean_poisson_deviance,
        metrics.make_scorer(metrics.max_error),
        lambda y, predicted: -metrics.median_absolute_error(y, predicted),
        lambda estimator, X, y: -np.mean(abs(estimator.predict(X) - y)),
    ],
)
def test_best_candidate_is_selected_for_either_score_direction(X, y, scoring, cv):
    X = X[:20]
    counts = np.exp(y[:20] / 2).round()
    search = fg.search(X, counts, {"l2": [1e3, 1e-3]}, loss="poisson", scoring=scoring, cv=cv)
    assert search.best_params == {"l2": 1e-3}


def test_score_direction_is_inferred_for_profit_bias_and_hinge_loss(X, y, c):
    for target, settings, sign in [
        (y + 9, {"scoring": lambda y, predicted: y @ predicted}, -1),
        (y, {"scoring": compute_bias}, 1),
        (c, {"scoring": metrics.hinge_loss, "loss": "logistic"}, 1),
        (np.digitize(y, [-1, 1]), {"scoring": metrics.hinge_loss, "loss": "logistic"}, 1),
    ]:
        costs = [sign * row["score"] for row in fg.search(X, target, L2_GRID, **settings).table]
        assert costs[0] < costs[1] < costs[2]


@pytest.mark.parametrize(
    ("scoring", "bin_edges"),
    [("roc_auc", [0]), ("neg_brier_score", [0]), ("f1_macro", [-1, 1]), ("neg_log_loss", [-1, 1])],
)
def test_scorers_and_splitters_give_scikit_learns_scores(X, y, scoring, bin_edges):
    labels = np.digitize(y + X[::-1, 0], bin_edges)
    for cv, groups in [(StratifiedKFold(4), None), (GroupKFold(4), np.arange(200) // 10)]:
        keywords = {"cv": cv, "groups": groups, "scoring": scoring}
        for l2, score in get_scores(
            fg.search(X, labels, L2_GRID, loss="logistic", **keywords)
        ).items():
            expected = cross_val_score(GDClassifier(alpha=l2), X, labels, **keywords).mean()
            assert score == pytest.approx(expected, rel=1e-3)


def test_integer_cv_preserves_groups_and_stratifies_classes(X):
    groups = np.arange(200) % 20
    folds = get_fold_indices(X, groups < 4, 4, groups=groups.astype(str), loss="logistic")
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(200))
    for train, test in folds:
        assert not set(groups[train]) & set(groups[test]) and (groups[test] < 4).sum() == 10


@pytest.mark.parametrize("bin_edges", [[0], [-1, 1]])
def test_fold_is_fitted_without_class_absent_from_training_rows(X, y, bin_edges):
    labels = 1 + np.digitize(y + X[::-1, 0], bin_edges)
    labels[180:] = 0
    keywords = {"loss": "logistic", "cv": [(np.arange(150), np.arange(150, 200))]}
    losses, accuracies, brier = (
        get_scores(fg.search(X, labels, L2_GRID, scoring=scoring, **keywords))
        for scoring in (None, "accuracy", "neg_brier_score")
    )
    for l2 in L2_GRID["l2"]:
        model = fg.fit(X[:150], labels[:150], "logistic", l2=l2)
        probabilities = np.c_[np.zeros(50), model.predict_proba(X[150:])]
        assert losses[l2] == pytest.approx(
            log_loss(labels[150:180], probabilities[:30, 1:]), rel=1e-3
        )
        assert accuracies[l2] == model.score(X[150:], labels[150:])
        errors = probabilities - np.eye(probabilities.shape[1])[labels[150:]]
        assert -brier[l2] == pytest.approx((errors**2).sum(axis=1).mean(), rel=1e-3)


@pytest.mark.filterwarnings("ignore:Only one class")
def test_single_class_folds_are_excluded(X, c):
    row_indices = np.arange(200)
    valid_folds = [(row_indices[:100], row_indices[100:])]
    positive_indices = row_indices[c == 1]
    keywords = {"loss": "logistic", "scoring": "roc_auc"}
    mixed = fg.search(
        X,
        c,
        L2_GRID,
        cv=[*valid_folds, (positive_indices, row_indices), (row_indices, positive_indices)],
        **keywords,
    )
    assert get_scores(mixed) == get_scores(fg.search(X, c, L2_GRID, cv=valid_folds, **keywords))
    with pytest.raises(ValueError, match="only one class"):
        fg.search(X, c, L2_GRID, cv=[(positive_indices, row_indices)], **keywords)


@pytest.mark.parametrize("scoring", [None, "accuracy", "roc_auc", metrics.label_ranking_loss])
def test_scoring_supports_multilabel_targets(X, c, scoring):
    labels = np.c_[c, X[:, 0] > 1, X[:, 1] + X[::-1, 1] < 0.5]
    search = fg.search(X, labels, {"l1": [9, 0.01]}, loss="logistic", scoring=scoring)
    assert search.best_params == {"l1": 0.01}


def test_scoring_function_receives_proportions(X, y):
    def compute_error(proportions, z):
        return np.mean(abs(proportions - 1 / (1 + np.exp(-z))))

    search = fg.search(X, 1 / (1 + np.exp(-y)), L2_GRID, loss="logistic", scoring=compute_error)
    assert search.best_params == {"l2": 0.01} and search.best_score < 0.03


def test_search_forwards_table_and_column_settings(X, y):
    table = pd.DataFrame({"a": X[:, 0], "zip": np.digitize(X[:, 1], [-1, 0, 1]), "y": y})
    grid = {"bounds": [{"a": (None, 0)}, None]}
    shared_keywords = {"l2": 0.01, "penalty_scale": "std"}
    search = fg.search(table, "y", grid, categorical=["zip"], **shared_keywords)
    expected = fg.fit(table, "y", categorical=["zip"], **shared_keywords)
    np.testing.assert_array_equal(search.best.coef, expected.coef)


def test_only_refit_writes_checkpoint_and_every_fit_has_validation_metrics(X, y, tmp_path):
    path = tmp_path / "run.fastgd"
    observations = []

    def observe_epoch(epoch):
        observations.append((path.exists(), "r2" in epoch.metrics))

    settings = {"optimizer": fg.SGD(1e-3), "epochs": 1, "validation": 0.2, "metrics": ["r2"]}
    search = fg.search(X, y, L2_GRID, callback=observe_epoch, checkpoint=path, **settings)
    assert len(observations) > len(L2_GRID["l2"])
    assert set(observations[:-1]) == {(False, True)}
    np.testing.assert_array_equal(fg.load(path).coef, search.best.coef)
    with pytest.raises(TypeError, match="search takes no resume"):
        fg.search(X, y, L2_GRID, resume=search.best)
