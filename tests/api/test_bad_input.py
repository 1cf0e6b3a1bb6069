"""Invalid input raises an error that names the cause, independently of the solver."""

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg
from fastgd import schedules, stopping

X = np.arange(12.0).reshape(4, 3)
Y = np.array([0.0, 1, 0, 1])


def replace_element(array, value, dtype=float):
    """Return a copy of `array` as `dtype`, with `value` at row 2 (and column 1, if it is 2-D)."""
    array = array.astype(dtype)
    array[(2, 1)[: array.ndim]] = value
    return array


INVALID_DATA_CASES = [
    ({"X": replace_element(X, np.nan)}, "X holds NaN at row 2, column 1"),
    ({"X": replace_element(X, -np.inf, np.float32)}, "X holds infinity at row 2, column 1"),
    ({"X": replace_element(X, 1e300)}, r"X holds 1e\+300 at row 2, column 1"),
    ({"X": sp.csr_array(replace_element(X, np.nan))}, "X holds NaN at row 2, column 1"),
    ({"X": replace_element(X, np.nan), "sample_weight": [1, 1, 0, 1]}, "X holds NaN at row 2"),
    ({"X": replace_element(X, "word", object)}, "X must hold numbers"),
    ({"X": X.astype(str)}, "X must hold numbers, not text"),
    ({"X": X * 1j}, "X must hold real numbers"),
    ({"X": np.ma.masked_equal(X, 7)}, "X has a masked value at row 2, column 1"),
    ({"X": X[:, :, None]}, "X must be 2-D"),
    ({"X": [[1, 2], [3]]}, "X is not a rectangular array"),
    ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
    ({"y": None}, "y is None"),
    ({"y": Y[:3]}, "X has 4 rows, but y has 3"),
    ({"y": replace_element(Y, np.nan)}, "y holds NaN at row 2"),
    ({"y": list("abab")}, "y must hold numbers"),
    ({"y": replace_element(Y, np.nan), "loss": "logistic"}, "y holds NaN at row 2"),
    ({"y": ["a", None, "b", "a"], "loss": "logistic"}, "missing labels"),
    ({"y": np.ones(4), "loss": "logistic"}, "only one class"),
    ({"X": np.ones((5000, 1)), "y": np.arange(5000), "loss": "logistic"}, "5,000 classes"),
    ({"y": replace_element(Y, -1), "loss": "poisson"}, "y >= 0, but row 2"),
    ({"sample_weight": replace_element(Y, -1)}, "sample_weight is negative at row 2"),
    ({"sample_weight": np.zeros(4)}, "zero"),
    ({"sample_weight": [1, 2]}, "sample_weight has 2"),
    ({"class_weight": {7: 1}, "loss": "logistic"}, "class_weight has the label 7"),
    ({"class_weight": "balanced"}, "needs a classification loss"),
    ({"offset": replace_element(Y, np.inf)}, "offset holds infinity at row 2"),
    ({"init": (np.zeros(2), 0)}, r"init needs coef of shape \(3,\)"),
    ({"init": (replace_element(Y, np.nan)[1:], 0)}, "init holds NaN"),
    ({"init": np.zeros(3)}, "init must be a result, or a pair"),
    ({"validation": 1.5}, r"validation must be in \(0, 1\)"),
    ({"validation": (X[:, :2], Y)}, "validation data has 2 columns"),
    ({"validation": (X, Y + 1), "loss": "logistic"}, "label 2.0 at row 1"),
]


@pytest.mark.parametrize("optimizer", ["auto", fg.SGD(0.001)], ids=["auto", "optimizer"])
@pytest.mark.parametrize(
    ("arguments", "message"), INVALID_DATA_CASES, ids=[case[1] for case in INVALID_DATA_CASES]
)
def test_invalid_data_raises_for_any_optimizer(optimizer, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fg.fit(**{"X": X, "y": Y} | arguments, optimizer=optimizer)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "mse"}, "loss must be .* one of"),
        ({"optimizer": "adam"}, "optimizer must be 'auto' or an optimizer"),
        ({"optimizer": fg.Adam}, "optimizer must be 'auto' or an optimizer"),
        ({"optimizer": "auto", "batch_size": 8}, "batch_size is for an optimizer"),
        ({"optimizer": fg.SGD(), "standardize": False}, "needs an optimizer with a learning_rate"),
        ({"optimizer": fg.SGD(lambda t: 0.001 - t)}, "learning_rate gave -0.999 at update 1"),
        ({"optimizer": fg.SGD(lambda t: None)}, "learning_rate"),
        ({"learning_rate": 0.1}, "fit takes no learning_rate.*SGD"),
        ({"l2": -1}, "l2 must be in"),
        ({"l1": np.nan}, "l1 must be in"),
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be an integer"),
        ({"order": "random"}, "order must be one of"),
        ({"average": -1}, "average must be at least 0"),
        ({"intercept": 2.5}, "intercept must be True or False"),
        ({"standardize": "no"}, "standardize must be True or False"),
        ({"seed": None}, "seed must be an integer"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"tol": 1e-3}, "an optimizer runs its epochs"),
        ({"stop": stopping.GradientNorm}, "stop must be a callable such as"),
        ({"stop": stopping.NoImprovement()}, "NoImprovement needs validation"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fg.fit(X, Y, **{"optimizer": fg.SGD(0.001)} | settings)


@pytest.mark.parametrize(
    ("constructor", "arguments", "message"),
    [
        (fg.SGD, [0], "learning_rate must be in"),
        (fg.SGD, ["0.1"], "learning_rate must be a number"),
        (fg.SGD, [schedules.Cosine], "learning_rate must be a number"),
        (fg.Momentum, [0.1, 1], "beta must be in"),
        (fg.Momentum, [0.1, 0.9, True, True], "nesterov or ema"),
        (fg.AdaGrad, [0.1, 0], "eps must be in"),
        (schedules.InverseTime, [1, 0], "t1 must be in"),
        (schedules.Cosine, [0.1, 10, 10], "steps must be at least 11"),
        (stopping.ParameterChange, [-1], "tol must be in"),
        (stopping.NoImprovement, [0], "patience must be at least 1"),
    ],
)
def test_invalid_constructor_arguments_raise(constructor, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        constructor(*arguments)


@pytest.mark.parametrize("sparse_class", [sp.csr_array, sp.csc_array, sp.bsr_array])
@pytest.mark.parametrize(
    ("attribute", "index", "value"),
    [
        ("indices", 0, 4),
        ("indices", -1, -1),
        ("indptr", 0, 1),
        ("indptr", 1, 99),
        ("indptr", -1, 99),
    ],
)
def test_sparse_matrix_with_invalid_indices_raises(sparse_class, attribute, index, value):
    model = fg.fit(X, Y, optimizer=fg.SGD(0.001))
    corrupt_matrix = sparse_class(X)
    getattr(corrupt_matrix, attribute)[index] = value
    with pytest.raises(ValueError, match="X is a damaged"):
        fg.fit(corrupt_matrix, Y, optimizer=fg.SGD(0.001))
    with pytest.raises(ValueError, match="X is a damaged"):
        model.predict(corrupt_matrix)


@pytest.mark.parametrize(
    ("sparse_format", "attribute", "transform"),
    [
        ("csr", "indptr", lambda indptr: indptr.astype(indptr.dtype.newbyteorder())),
        ("coo", "data", lambda data: data[:, None]),
        ("bsr", "data", np.ravel),
        ("dia", "offsets", lambda offsets: offsets.astype(np.uint32)),
        ("dia", "offsets", lambda offsets: offsets.astype(np.int64) + 2**32),
        ("lil", "rows", np.frompyfunc(lambda row: [2**40] * len(row), 1, 1)),
    ],
)
def test_sparse_matrix_with_invalid_array_dtype_or_shape_raises(
    sparse_format, attribute, transform
):
    corrupt_matrix = sp.coo_array(X).asformat(sparse_format)
    setattr(corrupt_matrix, attribute, transform(getattr(corrupt_matrix, attribute)))
    with pytest.raises(ValueError, match="X is a damaged"):
        fg.fit(corrupt_matrix, Y, optimizer=fg.SGD(0.001))


def test_score_raises_when_label_type_differs_from_classes(X, c):
    with pytest.raises(ValueError, match="but the classes are"):
        fg.fit(X, c, "logistic").score(X, c.astype(str))
