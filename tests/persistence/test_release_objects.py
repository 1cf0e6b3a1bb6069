"""Pickles written by releases 0.3.0 to 0.5.0. Never regenerate them or their expected values."""

import functools
import pickle

import pytest
from numpy.testing import assert_allclose

import fastgd as fg
from tests.persistence.test_released_pickles import compute_rosenbrock
from tests.persistence.test_version_2 import FIXTURE_DIRECTORY, make_table

TABLE = make_table()
FEATURES = TABLE.drop(columns="y")


def resume_minimum(minimum):
    resumed = fg.minimize(compute_rosenbrock, minimum.x, True, steps=20, resume=minimum)
    return list(resumed.x.values())


def learn_events(trainer, row_indices=range(60, 120)):
    for row_index in row_indices:
        trainer.partial_fit(FEATURES.iloc[row_index].to_dict(), TABLE.y[row_index])
    return trainer.predict(TABLE)


# For each pickled object, the computation whose result the release stored beside it.
COMPUTATIONS = {
    "result": lambda result: result.predict(TABLE),
    "adam-trainer": lambda trainer: trainer.partial_fit(TABLE[60:], "y").predict(TABLE),
    "hashed-trainer": lambda trainer: trainer.partial_fit(TABLE[60:], "y").predict(TABLE),
    "default-trainer": lambda trainer: trainer.partial_fit(TABLE[60:], "y").predict(TABLE),
    "path": lambda path: [model.predict(TABLE) for model in path],
    "search": lambda search: search.best.predict(TABLE),
    "summary": lambda summary: summary.std_error,
    "minimum": resume_minimum,
    "regressor": lambda estimator: estimator.predict(FEATURES),
    "cv-regressor": lambda estimator: estimator.predict(FEATURES),
}
COMPUTATIONS_BY_RELEASE = {
    "0.3.0": COMPUTATIONS,
    "0.4.0": COMPUTATIONS
    | {
        "event-trainer": learn_events,
        "hashed-event-trainer": learn_events,
        "theta-result": lambda result: result.predict(TABLE) / result.loss.theta,
        "saga-result": lambda result: result.predict(TABLE),
        "absorbed-summary": lambda summary: [*summary.std_error, summary.absorbed["id"]],
        "softmax-summary": lambda summary: summary.test_terms(["plan"]).p_value,
    },
}
COMPUTATIONS_BY_RELEASE["0.5.0"] = COMPUTATIONS_BY_RELEASE["0.4.0"] | {
    "ridge-path": COMPUTATIONS["path"]
}


@functools.cache
def load_objects(release):
    return pickle.loads((FIXTURE_DIRECTORY / f"objects-{release}.pickle").read_bytes())


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release, names in COMPUTATIONS_BY_RELEASE.items() for name in names],
)
def test_object_gives_the_release_result(release, name):
    pickled_object, expected = load_objects(release)[name]
    loaded_object = pickle.loads(pickled_object)
    assert repr(loaded_object)
    actual = COMPUTATIONS_BY_RELEASE[release][name](loaded_object)
    assert_allclose(actual, expected, rtol=1e-8, atol=1e-12)
