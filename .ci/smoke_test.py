"""Test an installed fastgd in an environment with only its core dependencies."""

import importlib
import sys
from pathlib import Path

import numpy as np

import fastgd as fg

package_directory = Path(fg.__file__).parent
assert package_directory.is_relative_to(sys.prefix), (
    f"imported {package_directory}, not the installed copy"
)
assert (package_directory / "py.typed").exists()

X = np.random.default_rng(0).normal(size=(200, 3))
y = X @ [1, -2, 0.5] + 3
fg.fit(X, y).save("model")
np.testing.assert_allclose(fg.load("model").predict(X), y, atol=1e-8)
assert fg.fit(X, y, optimizer=fg.Adam(), epochs=100).score(X, y) > 0.99

CALLS_BY_EXTRA = {
    "plot": lambda: importlib.import_module("fastgd.plot"),
    "sklearn": lambda: importlib.import_module("fastgd.estimators"),
    "parquet": lambda: fg.from_parquet("data.parquet", target="y"),
}
for extra, call in CALLS_BY_EXTRA.items():
    with np.testing.assert_raises_regex(ImportError, rf'pip install "\.\[{extra}\]"'):
        call()
