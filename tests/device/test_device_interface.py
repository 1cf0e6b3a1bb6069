"""Predictions, estimators, input checks and refusals for arrays of other Array API libraries."""

import pickle
import subprocess
import sys

import array_api_strict as xp
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd import reference
from fastgd.device import transfer
from fastgd.estimators import GDClassifier, GDClassifierCV, GDRegressor
from fastgd.formulas import loss_terms
from fastgd.objective.problem import compute_loss_terms
from tests.devices import generate_data, to_device, to_host

pytestmark = pytest.mark.usefixtures("small_slices")

X, ROWS = generate_data()


class DoubledSquares(fg.losses.Squared):
    def value(self, z, y):
        return (z - y) ** 2

    def derivative(self, z, y):
        return 2 * (z - y)


class HalfStep(fg.SGD):
    def update(self, w, g, learning_rate, t):
        return -learning_rate * g / 2


@pytest.mark.parametrize(
    "loss",
    [fg.losses.Logistic(), fg.losses.Poisson(), fg.losses.Piecewise(1, 2, 0.5, 0.1)],
    ids=repr,
)
def test_array_formulas_match_compiled_formulas(loss):
    z = np.linspace(-30, 30, 97)
    y = np.resize([0.0, 1.0, 0.5], len(z))
    functions = (
        loss_terms.compute_loss_values,
        loss_terms.compute_loss_derivatives,
        loss_terms.compute_loss_curvatures,
    )
    terms = [to_host(function(loss, to_device(z), to_device(y))) for function in functions]
    assert_allclose(terms, compute_loss_terms(loss, z, y), rtol=1e-10)


@pytest.mark.parametrize(
    ("target_name", "loss"),
    [
        ("matrix", "squared"),
        ("count", "poisson"),
        ("binary", "logistic"),
        ("class", "logistic"),
        ("multilabel", "logistic"),
        ("class", "modified_huber"),
    ],
)
def test_predictions_are_on_device_and_match_host(target_name, loss):
    y = ROWS[target_name]
    offset = ROWS["offset"]
    result = fg.fit(to_device(X), y, loss, offset=offset, l2=0.01)
    methods = [result.decision_function, result.predict]
    for method in methods + [result.predict_proba] * result.loss.classifies:
        expected = method(X, offset)
        outputs = to_host(method(to_device(X), to_device(offset)))
        assert outputs.dtype == expected.dtype
        assert_allclose(outputs, expected, rtol=1e-10, atol=1e-12)
    arguments = X, y, ROWS["weight"], offset
    assert result.score(*map(to_device, arguments)) == pytest.approx(result.score(*arguments))


def test_text_labels_are_predicted_on_host():
    labels = np.array(["cat", "dog"])[ROWS["binary"]]
    result = fg.fit(to_device(X), labels, "logistic")
    assert_array_equal(result.predict(to_device(X)), result.predict(X))


def test_labels_that_overflow_device_integers_are_predicted_on_host(monkeypatch):
    result = fg.fit(X, ROWS["binary"] + 2**40, "logistic")
    monkeypatch.setattr(transfer, "supports_dtype", lambda _, dtype_name: dtype_name != "int64")
    assert_array_equal(result.predict(to_device(X)), result.predict(X))


def test_dlpack_array_without_namespace_is_converted_by_numpy():
    class EagerTensor:
        device = "/device:CPU:0"

        def __dlpack_device__(self):
            return X.__dlpack_device__()

        def __array__(self, dtype=None, copy=None):
            return np.asarray(X, dtype)

    result = fg.fit(EagerTensor(), ROWS["real"])
    assert_array_equal(result.predict(EagerTensor()), result.predict(X))


def test_row_arguments_may_be_on_any_device():
    expected = fg.fit(X, ROWS["real"], sample_weight=ROWS["weight"])
    y = to_device(ROWS["real"], xp.Device("device2"))
    for features in (X, to_device(X)):
        result = fg.fit(features, y, sample_weight=to_device(ROWS["weight"]))
        assert_allclose(result.coef, expected.coef)


def test_host_readable_array_keeps_host_features():
    host_X = xp.asarray(X)
    result = fg.fit(host_X, xp.asarray(ROWS["real"]))
    assert_array_equal(result.coef, fg.fit(X, ROWS["real"]).coef)
    assert result.summary(host_X, ROWS["real"]) is not None
    assert result.predict(host_X).device == host_X.device


def test_device_without_float64_predicts_but_does_not_fit():
    narrow_X = to_device(X.astype(np.float32), xp.Device("no_float64"))
    result = fg.fit(X, ROWS["real"])
    predictions = np.from_dlpack(result.predict(narrow_X), device="cpu")
    assert_allclose(predictions, result.predict(X), atol=1e-4)
    with pytest.raises(TypeError, match="without float64"):
        fg.fit(narrow_X, ROWS["real"])


@pytest.mark.parametrize("dtype", [np.int16, np.bool])
def test_integer_features_are_accepted(dtype):
    integer_X = (X - X.mean(axis=0)).astype(np.int16).astype(dtype)
    expected = fg.fit(integer_X.astype(float), ROWS["real"])
    assert_allclose(fg.fit(to_device(integer_X), ROWS["real"]).coef, expected.coef)


@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_invalid_value_is_located(value, description):
    invalid_X = X.copy()
    invalid_X[1234, 5] = value
    message = f"X holds {description} at row 1234, column 5"
    with pytest.raises(ValueError, match=message):
        fg.fit(to_device(invalid_X), ROWS["real"])
    with pytest.raises(ValueError, match=message):
        fg.fit(X, ROWS["real"]).predict(to_device(invalid_X))


@pytest.mark.parametrize(
    ("features", "message"),
    [(X[:0], "no rows"), (X[:, :, None], "2-D"), (X[1:], "1499 rows"), (X + 1j, "Complex")],
)
def test_invalid_shape_or_dtype_is_rejected(features, message):
    with pytest.raises(ValueError, match=message):
        fg.fit(to_device(features), ROWS["real"])


@pytest.mark.parametrize(
    ("feature_name", "call"),
    [
        ("Quantile", lambda X, y: fg.fit(X, y, "quantile")),
        ("DoubledSquares", lambda X, y: fg.fit(X, y, DoubledSquares())),
        ("HalfStep", lambda X, y: fg.fit(X, y, optimizer=HalfStep(0.001))),
        ("SAGA", lambda X, y: fg.fit(X, y, optimizer=fg.SAGA(), batch_size=10)),
        ("coordinate-descent", lambda X, y: fg.fit(X, y, l1=0.1, solver="coordinate-descent")),
        ("summary", lambda X, y: fg.fit(X, y).summary(X, y)),
        ("reference", lambda X, y: reference.fit(X, y)),
        ("Trainer", lambda X, y: fg.Trainer().partial_fit(X, y)),
        ("table", lambda X, y: fg.fit({"first": X[:, 0]}, y)),
        ("chunks", lambda X, y: fg.fit([(X, y)])),
        ("minimize", lambda X, y: fg.minimize(lambda w, X: w @ w, np.ones(2), data=(X,))),
    ],
)
def test_unsupported_feature_is_named_with_host_copy(feature_name, call):
    with pytest.raises((TypeError, ValueError), match=rf"{feature_name}.*numpy\.from_dlpack\("):
        call(to_device(X), ROWS["real"])


@pytest.mark.parametrize(
    ("estimator", "target_name"),
    [
        (GDRegressor(), "real"),
        (GDClassifier(), "class"),
        (GDClassifierCV(alphas=3, cv=2), "binary"),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:the best alpha")
def test_estimator_under_array_api_dispatch(estimator, target_name, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    arguments = X, ROWS[target_name], ROWS["weight"]
    expected = sklearn.clone(estimator).fit(*arguments)
    with sklearn.config_context(array_api_dispatch=True):
        estimator = pickle.loads(pickle.dumps(estimator.fit(*map(to_device, arguments))))
        assert estimator.score(*map(to_device, arguments)) == pytest.approx(
            expected.score(*arguments)
        )
        for method_name in ("predict", "predict_log_proba"):
            if hasattr(estimator, method_name):
                outputs = to_host(getattr(estimator, method_name)(to_device(X)))
                assert_allclose(outputs, getattr(expected, method_name)(X), atol=1e-3)


def test_estimator_without_dispatch_returns_numpy_for_host_readable_array():
    assert type(GDRegressor().fit(X, ROWS["real"]).predict(xp.asarray(X))) is np.ndarray


def test_saved_model_opens_without_array_library(tmp_path):
    fg.fit(to_device(X), to_device(ROWS["binary"]), "logistic").save(tmp_path / "model.fastgd")
    script = (
        "import sys; sys.modules.update(array_api_strict=None, array_api_compat=None); "
        "import fastgd; print(fastgd.load(sys.argv[1]).predict([[0] * 8]).shape)"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.fastgd"]
    assert subprocess.check_output(command, text=True).strip() == "(1,)"
