"""The time from the start of a new process to the end of its first fit."""

import compileall
import os
import subprocess
import sys
import tempfile

import pytest

import fastgd
from bench.harness import IS_FULL_RUN

SETUP = "import numpy; X = numpy.random.default_rng(0).normal(size=(1000, 10)); y = X[:, 0] > 0"
FIT_ARGUMENTS = {"optimizer": "optimizer=fg.SGD(0.01), batch_size=1, epochs=5", "auto": "l2=1e-3"}
SKLEARN_MODELS = {"optimizer": "SGDClassifier('log_loss')", "auto": "LogisticRegression()"}


@pytest.fixture(scope="module", autouse=True)
def write_bytecode():
    """Compile the package to bytecode, as its installation does unless it is editable."""
    compileall.compile_dir(fastgd.__path__[0], quiet=1)


def run_python(code, **environment):
    command = [sys.executable, "-W", "ignore", "-c", f"{SETUP}; {code}"]
    subprocess.run(command, env=os.environ | environment, check=True)


def run_fastgd(solver, cache_directory):
    code = f"import fastgd as fg; fg.fit(X, y, loss='logistic', {FIT_ARGUMENTS[solver]})"
    run_python(code, NUMBA_CACHE_DIR=str(cache_directory))


def time_sklearn(comparison, solver):
    code = f"from sklearn import linear_model; linear_model.{SKLEARN_MODELS[solver]}.fit(X, y)"
    comparison.time_peer("scikit-learn", lambda: run_python(code))


TEXTBOOK_FITS = """import fastgd as fg
for batch_size in 1, 32, None:
    fg.fit(X, 1.0 * y, optimizer=fg.SGD(0.01), batch_size=batch_size)
for optimizer_class in fg.Momentum, fg.AdaGrad, fg.RMSProp, fg.Adam:
    for loss in "squared", "logistic":
        fg.fit(X, 1.0 * y, loss, optimizer=optimizer_class(0.01))
"""


def test_textbook_fits(comparison, tmp_path):
    """Startup: eleven small fits with an empty compilation cache, against one of scikit-learn's"""
    comparison.time_fastgd(
        lambda: run_python(TEXTBOOK_FITS, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=tmp_path)),
        run_once=not IS_FULL_RUN,
    )
    time_sklearn(comparison, "optimizer")


@pytest.mark.parametrize("solver", FIT_ARGUMENTS)
def test_cached(comparison, solver, tmp_path):
    """Startup: a new process, import and first fit, with a warm compilation cache"""
    comparison.time_fastgd(lambda: run_fastgd(solver, tmp_path))
    time_sklearn(comparison, solver)


@pytest.mark.parametrize("solver", FIT_ARGUMENTS)
def test_cold(comparison, solver, tmp_path):
    """Startup: a new process, import and first fit, with an empty compilation cache"""
    comparison.time_fastgd(
        lambda: run_fastgd(solver, tempfile.mkdtemp(dir=tmp_path)),
        run_once=not IS_FULL_RUN,
    )
    time_sklearn(comparison, solver)
