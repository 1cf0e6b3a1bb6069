"""Pickles written by release 0.2.0. Never regenerate them or their expected values."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd as fg
from tests.persistence.test_version_2 import make_table

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "files"
TRAINER_NAMES = ["hashed-trainer", "levels-trainer", "adam-trainer", "automatic-trainer"]


def load_pickle(name):
    return pickle.loads((FIXTURE_DIRECTORY / f"{name}-0.2.0.pickle").read_bytes())


def assert_matches_release(actual, name):
    assert_allclose(
        actual, np.load(FIXTURE_DIRECTORY / "pickled-0.2.0.npz")[name], rtol=1e-9, atol=1e-12
    )


def compute_rosenbrock(point):
    residual = point["y"] - point["x"] ** 2
    gradient = {"x": 2 * (point["x"] - 1) - 400 * point["x"] * residual, "y": 200 * residual}
    return (point["x"] - 1) ** 2 + 100 * residual**2, gradient


def test_table_result_predicts_and_round_trips(tmp_path):
    result = load_pickle("table-result")
    assert_matches_release(result.predict(make_table()), "table-result")
    assert "plan=b" in repr(result)
    result.save(tmp_path / "result.fastgd")
    assert_matches_release(
        fg.load(tmp_path / "result.fastgd").predict(make_table()), "table-result"
    )


@pytest.mark.parametrize("name", TRAINER_NAMES)
def test_trainer_predicts_and_resumes(name):
    trainer = load_pickle(name)
    assert_matches_release(trainer.predict(make_table()), name)
    initial_score = trainer.result.score(make_table(), "y")
    assert trainer.partial_fit(make_table()[60:], "y").rows == 120
    assert trainer.result.score(make_table(), "y") > initial_score - 0.05


def test_trainer_with_explicit_learning_rate_resumes_the_same_steps():
    trainer = load_pickle("adam-trainer").partial_fit(make_table()[60:], "y")
    assert_matches_release(trainer.predict(make_table()), "adam-trainer-resumed")


def test_path_keeps_all_models_and_scores():
    path = load_pickle("path")
    assert_matches_release(path.best.predict(make_table()), "path")
    assert_matches_release([model.predict(make_table()) for model in path], "path-models")
    assert_matches_release(path.scores, "path-scores")
    assert "alpha" in repr(path)


def test_search_keeps_its_ranking():
    search = load_pickle("search")
    assert_matches_release(search.best.predict(make_table()), "search")
    assert search.best_params == {"l2": 1e-3}
    assert "rank" in repr(search.table)


def test_summary_keeps_its_standard_errors():
    summary = load_pickle("summary")
    assert_matches_release(summary.std_error, "summary")
    assert "plan=b" in repr(summary)
    assert "plan=b" in summary._repr_html_()


def test_minimum_resumes_the_same_steps():
    minimum = load_pickle("minimum")
    assert_matches_release(list(minimum.x.values()), "minimum")
    optimizer = fg.Adam(fg.schedules.Cosine(0.05, 100))
    resumed = fg.minimize(
        compute_rosenbrock, minimum.x, True, optimizer=optimizer, steps=50, resume=minimum
    )
    assert_matches_release(list(resumed.x.values()), "minimum-resumed")


def test_cv_regressor_predicts_and_refits():
    estimator = load_pickle("cv-regressor")
    X = make_table().drop(columns="y")
    assert_matches_release(estimator.predict(X), "cv-regressor")
    assert estimator.fit(X, make_table().y).score(X, make_table().y) > 0.8


def test_cv_classifier_predicts():
    probabilities = load_pickle("cv-classifier").predict_proba(make_table().drop(columns="y"))
    assert_matches_release(probabilities, "cv-classifier")
