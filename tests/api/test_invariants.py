"""Property-based tests of invariances. Hypothesis draws the same examples on every run."""

import pickle
import warnings

import numpy as np
import pandas as pd
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import fastgd as fg
from tests.optima import compute_objective, generate_target

fast_settings = settings(max_examples=30, derandomize=True, deadline=None, database=None)
LOSSES = st.sampled_from(["squared", "logistic", "poisson", "huber"])
FULL_BATCH = {"optimizer": fg.SGD(1e-3), "batch_size": None, "epochs": 5}


@st.composite
def generate_problems(draw, losses=LOSSES, row_counts=(30, 80, 200), column_counts=(1, 3, 9)):
    """Draw `(X, y, loss)`. X holds integers, which every dtype represents exactly."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    loss = draw(losses)
    shape = draw(st.sampled_from(row_counts)), draw(st.sampled_from(column_counts))
    X = rng.integers(-4, 5, shape) * (rng.random(shape) < 0.7) * 1.0
    y = generate_target(loss, X[:, 0] / 4)
    y[:2] = [0, 1]  # Both classes are present.
    return X, y, loss


def make_read_only_copy(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.objective, expected.objective, 1e-7)
    np.testing.assert_allclose(actual.coef, expected.coef, 1e-4, 1e-5)


STORAGE_CONVERTERS = [
    np.asfortranarray,
    make_read_only_copy,
    lambda X: X.repeat(2, 1)[:, ::2],
    pd.DataFrame,
]
STORAGE_CONVERTERS += [
    lambda X: X.astype(np.float32),
    sp.csr_array,
    sp.csc_matrix,
    sp.coo_array,
    sp.lil_array,
]


@fast_settings
@given(
    generate_problems(st.sampled_from(["squared", "logistic"])), st.sampled_from(STORAGE_CONVERTERS)
)
def test_model_is_independent_of_storage_format(problem, convert_storage):
    X, y, loss = problem
    assert_close(fg.fit(convert_storage(X), y, loss, l2=0.01), fg.fit(X, y, loss, l2=0.01))


@fast_settings
@given(generate_problems(), st.integers(1, 29))
def test_model_is_independent_of_chunking(problem, split_index):
    X, y, loss = problem
    chunks = [(X[:split_index], y[:split_index]), (X[split_index:], y[split_index:])]
    assert_close(fg.fit(chunks, loss=loss, l2=0.01, cache_bytes=0), fg.fit(X, y, loss, l2=0.01))


@fast_settings
@given(
    generate_problems(),
    st.sampled_from([1e-6, 1, 1e3]),
    st.sampled_from([{}, {"l1": 0.02}, FULL_BATCH]),
)
def test_sample_weight_equals_row_repetition(problem, weight_scale, keywords):
    X, y, loss = problem
    counts = (np.arange(len(y)) + 1) % 4
    weighted = fg.fit(X, y, loss, l2=0.1, sample_weight=weight_scale * counts, **keywords)
    assert_close(weighted, fg.fit(X.repeat(counts, 0), y.repeat(counts), loss, l2=0.1, **keywords))


@fast_settings
@given(generate_problems(row_counts=(200,)), st.integers(-60, 60), st.sampled_from([0, 2020, -1e6]))
def test_fit_is_equivariant_to_column_scale_and_shift(problem, exponent, shift):
    X, y, loss = problem
    transformed_X = X.copy()
    transformed_X[:, 0] = (X[:, 0] + shift) * 10.0**exponent
    result = fg.fit(transformed_X, y, loss)
    result.coef[0] *= 10.0**exponent
    assert_close(result, fg.fit(X, y, loss))


@fast_settings
@given(generate_problems(st.just("huber")), st.integers(-60, 60), st.sampled_from([0, 1e4]))
def test_fit_is_equivariant_to_target_scale_and_shift(problem, exponent, shift):
    X, y, _ = problem
    result = fg.fit(X, (y + shift) * 10.0**exponent, fg.losses.Huber(10.0**exponent))
    result.coef = result.coef / 10.0**exponent
    result.objective = result.objective / 100.0**exponent
    assert_close(result, fg.fit(X, y, "huber"))


@fast_settings
@given(generate_problems(st.just("squared")), st.sampled_from([None, fg.SGD(1e-3), fg.Adam()]))
def test_trainer_is_unchanged_by_pickling_between_chunks(problem, optimizer):
    X, y, _ = problem
    uninterrupted, resumed = (
        fg.Trainer(**{"optimizer": optimizer} if optimizer else {}) for _ in range(2)
    )
    for row_indices in np.array_split(np.arange(len(y)), 3):
        resumed = pickle.loads(pickle.dumps(resumed))
        uninterrupted.partial_fit(X[row_indices], y[row_indices])
        resumed.partial_fit(X[row_indices], y[row_indices])
    np.testing.assert_array_equal(resumed.result.coef, uninterrupted.result.coef)


@settings(fast_settings, max_examples=100)
@given(
    generate_problems(row_counts=(2, 3, 5, 12, 60)),
    st.sampled_from([0, 1e-6, 1]),
    st.sampled_from([1e-3, 1e-7]),
)
def test_converged_objective_is_within_tol_of_reference(problem, l2, tol):
    X, y, loss = problem
    with warnings.catch_warnings(action="ignore", category=fg.ConvergenceWarning):
        result = fg.fit(X, y, loss, l2=l2, tol=tol)
    min_objective = fg.reference.fit(X, y, loss, l2=l2).objective
    if result.converged:
        assert compute_objective(result, X, y, l2=l2) <= min_objective * (1 + tol) + 1e-12
    else:
        assert "separable" in result.stop_reason and not l2


@fast_settings
@given(
    generate_problems(),
    st.sampled_from([np.asarray, sp.csr_array]),
    st.sampled_from([{}, FULL_BATCH]),
)
def test_fit_and_predict_do_not_modify_inputs(problem, convert_storage, keywords):
    X, y, loss = problem
    inputs = {"sample_weight": np.arange(len(y)) + 1.0, "offset": np.full(len(y), 0.1)}
    inputs |= {"X": convert_storage(X), "y": y, "init": (np.full(X.shape[1], 0.01), np.zeros(1))}
    snapshot = pickle.dumps(inputs)
    fg.fit(loss=loss, l2=0.1, **inputs, **keywords).predict(inputs["X"], inputs["offset"])
    assert pickle.dumps(inputs) == snapshot
