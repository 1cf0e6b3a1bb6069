"""Format version 3: its files, the validation of its fields, and their defaults in older files.

Never regenerate the files or their expected predictions.
"""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastgd as fg

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "files"
OFFSET = np.arange(120) % 7 / 10


def make_table():
    """Return the table whose first 60 rows the saved models used. Level "c" has no claims."""
    row_indices = np.arange(120)
    plan = np.array([*"aabbc"])[row_indices % 5]
    return pd.DataFrame(
        {
            "age": np.where(row_indices % 11, np.sin(row_indices**2.0), np.nan),
            "plan": plan,
            "region": np.where(row_indices < 60, None, np.array([*"ns"])[row_indices % 2]),
            "weight": 1.0 + row_indices % 3,
            "claims": np.where(plan == "c", 0, row_indices % 4),
        }
    )


def load_fixture(name):
    model = fg.load(FIXTURE_DIRECTORY / f"{name}-v3.fastgd")
    expected = np.load(FIXTURE_DIRECTORY / "saved-v3.npz")[name]
    assert_allclose(model.predict(make_table()[:60], OFFSET[:60]), expected, rtol=1e-12)
    return model


def test_a_result_loads_with_all_fields():
    result = load_fixture("result")
    assert [result.features[index] for index in result.separated] == ["plan=c"]
    assert result.separating_directions.shape == (1, len(result.coef) + 1)
    assert get_new_fields(result)[2:] == (True, ("claims",), "weight")
    standard_errors = result.summary(make_table()[:60], offset=OFFSET[:60]).std_error
    assert standard_errors[0] > 0 and np.isnan(standard_errors[result.separated]).all()


@pytest.mark.parametrize("name", ["trainer-levels", "trainer-hashed"])
def test_a_trainer_loads_and_continues(name):
    trainer = load_fixture(name)
    table = make_table()
    previous_score = trainer.result.score(table[:60], offset=OFFSET[:60])
    with pytest.raises(ValueError, match="offset="):
        trainer.partial_fit(table[60:], "claims", "weight")
    result = trainer.partial_fit(table[60:], "claims", "weight", OFFSET[60:]).result
    assert trainer.rows == 120
    assert result.score(table[:60], offset=OFFSET[:60]) > previous_score - 0.1
    assert result.penalty_scale[result.features.index("age")] == 2


def get_new_fields(result):
    return (
        result.separated,
        result.separating_directions,
        result.requires_offset,
        result.target_names,
        result.weight_name,
    )


@pytest.mark.parametrize(
    "name",
    [
        "result-v1.fastgd",
        "result-v2.fastgd",
        "trainer-default-v1.fastgd",
        "trainer-levels-v2.fastgd",
        "result-0.1.0.pickle",
        "table-result-0.2.0.pickle",
        "levels-trainer-0.2.0.pickle",
    ],
)
def test_older_files_get_default_fields_and_save_again(name, tmp_path):
    path = FIXTURE_DIRECTORY / name
    model = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else fg.load(path)
    model.save(tmp_path / "model")
    for candidate in model, fg.load(tmp_path / "model"):
        result = getattr(candidate, "result", candidate)
        assert get_new_fields(result) == (None, None, False, (), None)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("requires_offset", "no"),
        ("target_names", "y"),
        ("target_names", (1,)),
        ("target_names", ("u", "v")),
        ("weight_name", 3),
        ("separated", (0,)),
        ("separated", np.array([0.0])),
        ("separated", np.array([3])),
        ("separated", np.array([-1])),
        ("separated", np.array([1, 0])),
        ("separating_directions", np.zeros((1, 3))),
    ],
)
def test_an_invalid_field_is_rejected_on_load(X, y, tmp_path, field, value):
    replace(fg.fit(X, y), **{field: value}).save(tmp_path / "model")
    with pytest.raises(ValueError, match=f"no valid model.*{field} must"):
        fg.load(tmp_path / "model")
