"""Format version 4: its files, a checkpoint's keys and validation, and the defaults in older files.

Never regenerate the files or their expected values.
"""

import pickle
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

import fastgd as fg
from fastgd.schedules import Cosine, ReduceOnPlateau
from fastgd.stopping import GradientNorm, NoImprovement, ParameterChange
from tests.persistence.test_released_pickles import compute_rosenbrock
from tests.persistence.test_version_2 import make_table

FILES = Path(__file__).parent.parent / "files"
CHECKPOINT_KEYS = {
    "": "settings unsaved has_stop_function monitored data is_saved has_met_criterion state",
    "settings": """
        loss optimizer solver l2 l1 penalty_scale bounds penalty intercept sample_weight
        class_weight offset categorical crosses missing base init epochs tol batch_size order
        standardize average clip_norm stop validation metrics keep_path seed cache_bytes
    """,
    "monitored": "metrics metric mode",
    "data": "row_count column_count output_count validation_row_count storage",
    "state": "driver solver",
    "state.driver": """
        objectives times validation metrics path point previous_point best_epoch has_met_criterion
    """,
    "state.solver": "snapshot initial_model best_model restart_epochs passes updates",
    "state.solver.snapshot": """
        w moments sum_offset counters last_update scales draw_count random_state
    """,
}


@pytest.mark.parametrize("location", CHECKPOINT_KEYS)
def test_checkpoint_keys_match_format_version(X, y, tmp_path, location):
    path = tmp_path / "run"
    fg.fit([(X, y)], optimizer=fg.Adam(0.05), epochs=1, cache_bytes=0, checkpoint=path)
    saved_dict = fg.load(path).checkpoint
    for key in filter(None, location.split(".")):
        saved_dict = saved_dict[key]
    assert set(saved_dict) == set(CHECKPOINT_KEYS[location].split())


@pytest.mark.parametrize(
    ("component", "expected_keys"),
    [
        (ParameterChange(0.1), "tol"),
        (GradientNorm(0.1), "tol"),
        (NoImprovement(2, metric="r2", mode="max"), "patience min_delta metric mode"),
        (ReduceOnPlateau(0.1), "rate factor patience min_delta min_rate metric mode"),
        (Cosine(0.1), "rate steps warmup final"),
    ],
)
def test_component_round_trips_with_its_keys(tmp_path, component, expected_keys):
    fg.archive.save(tmp_path / "component", component)
    assert fg.archive.load(tmp_path / "component", {}) == component
    assert [field.name for field in fields(component)] == expected_keys.split()


@pytest.mark.parametrize(
    "file_name", ["result-v1.fastgd", "result-v3.fastgd", "result-0.1.0.pickle"]
)
def test_older_result_gets_default_fields(file_name):
    path = FILES / file_name
    result = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else fg.load(path)
    assert result.metric_history == {}
    assert result.best_epoch is result.learning_rate is result.checkpoint is None


@pytest.mark.parametrize(
    "invalid_field",
    [
        {"metric_history": {"r2": np.zeros(99)}},
        {"best_epoch": 0},
        {"learning_rate": "fast"},
        {"checkpoint": {"is_saved": True}},
    ],
    ids=lambda invalid_field: next(iter(invalid_field)),
)
def test_invalid_field_is_rejected(X, y, tmp_path, invalid_field):
    replace(fg.fit(X, y), **invalid_field).save(tmp_path / "model")
    with pytest.raises(ValueError, match=next(iter(invalid_field))):
        fg.load(tmp_path / "model")


def continue_fit(result):
    resumed = fg.fit(make_table(), "y", resume=result, epochs=2)
    return np.r_[result.predict(make_table()), resumed.coef, resumed.metric_history["r2"]]


def continue_trainer(trainer):
    return trainer.partial_fit(make_table()[60:], "y").predict(make_table())


def continue_minimum(minimum):
    resumed = fg.minimize(compute_rosenbrock, minimum.x, True, steps=20, resume=minimum)
    return list(resumed.x.values())


CONTINUATIONS = {
    "checkpoint": continue_fit,
    "trainer": continue_trainer,
    "minimum": continue_minimum,
}


@pytest.mark.parametrize("name", CONTINUATIONS)
def test_saved_file_loads_and_continues(name):
    actual = CONTINUATIONS[name](fg.load(FILES / f"{name}-v4.fastgd"))
    np.testing.assert_allclose(actual, np.load(FILES / "saved-v4.npz")[name], rtol=1e-8, atol=1e-12)
