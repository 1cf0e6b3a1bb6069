"""Files of format version 2. Never regenerate them or their expected predictions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastgd as fg

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "files"
ENCODING = {"categorical": ["shop"], "crosses": [("plan", "shop")], "missing": "indicator"}
TRAINER_SETTINGS = {
    "trainer-levels": {"loss": "squared", **ENCODING},
    "trainer-hashed": {"loss": "poisson", "hash_bits": 10, **ENCODING},
    "trainer-nadam": {"loss": "squared", "optimizer": fg.NAdam(0.01), **ENCODING},
}


def make_table():
    """Return the test table. The saved models were fitted to its first 60 rows."""
    row_indices = np.arange(120)
    age = np.where(row_indices % 11, np.sin(row_indices**2.0), np.nan)
    plan = np.array(list("abc"))[row_indices % 3]
    y = row_indices % 3 + row_indices % 2 + (age > 0)
    return pd.DataFrame(
        dict(age=age, plan=plan, shop=row_indices % 4, exposure=row_indices % 5 / 10, y=y)
    )


def load_fixture(name):
    model = fg.load(FIXTURE_DIRECTORY / f"{name}-v2.fastgd")
    assert_allclose(
        model.predict(make_table()), np.load(FIXTURE_DIRECTORY / "saved-v2.npz")[name], rtol=1e-12
    )
    return model


def test_result_loads_with_all_fields():
    result = load_fixture("result")
    assert result.converged and result.gap <= 1e-7 and result.solver == "newton"
    assert "plan=b" in [result.features[j] for j in result.base]


@pytest.mark.parametrize("name", TRAINER_SETTINGS)
def test_trainer_loads_and_resumes(name):
    trainer = load_fixture(name)
    table = make_table()
    initial_score = trainer.result.score(table, "y")
    assert trainer.partial_fit(table[60:], "y").rows == 120
    assert trainer.result.score(table, "y") > initial_score - 0.05
