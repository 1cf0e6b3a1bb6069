"""`minimize`: metrics, callbacks, schedules, checkpoints, Ctrl-C, files and `compare`."""

import collections
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der
from scipy.special import expit, softmax
from sklearn import metrics

import fastgd as fg
from fastgd.schedules import Cosine, ReduceOnPlateau
from fastgd.solvers.function import quasi_newton
from fastgd.solvers.function.task import Checkpoint, RunRecord
from fastgd.stopping import GradientNorm, NoImprovement

X0 = {"w": np.zeros(3), "b": 0.0}


class SimulatedKill(BaseException):
    """Ends a run without the handling of `KeyboardInterrupt`."""


def evaluate_loss(p, X, y):
    """Return the mean log-cosh loss of a linear model, and its gradient."""
    residuals = X @ p["w"] + p["b"] - y
    slopes = np.tanh(residuals) / len(y)
    return np.log(np.cosh(residuals)).mean(), {"w": slopes @ X, "b": slopes.sum()}


def compute_mae(p, X, y):
    return abs(X @ p["w"] + p["b"] - y).mean()


def make_failing_callback(epoch_number, exception_type=SimulatedKill):
    def raise_at_epoch(epoch):
        if epoch.number == epoch_number:
            raise exception_type

    return raise_at_epoch


def assert_same_result(actual, expected):
    for name, expected_value in vars(expected).items():
        if name not in ("times", "checkpoint"):
            np.testing.assert_equal(getattr(actual, name), expected_value, err_msg=name)


RUN_SETTINGS = {
    "spanning schedule": {"optimizer": fg.Adam(Cosine(0.1)), "batch_size": 16, "l2": {"w": 0.1}},
    "automatic rate": {"keep_path": "updates", "seed": 5, "bounds": {"b": (0, 0.5)}},
    "plateau": {"optimizer": fg.SGD(ReduceOnPlateau(2.0, patience=1)), "validation": 0.2},
    "early stopping": {"optimizer": fg.Adam(0.6), "validation": 0.2, "stop": NoImprovement(4)},
    "full batch": {"optimizer": fg.Adam(), "batch_size": None, "keep_path": True, "l2": 0.01},
    "tolerance": {"optimizer": fg.SGD(1.0), "batch_size": None, "stop": GradientNorm(0.02)},
    "evaluation point": {"optimizer": fg.ScheduleFree(0.1), "batch_size": None, "keep_path": True},
    "global state": {"optimizer": fg.Prodigy(), "batch_size": 50},
    "quasi-Newton": {"batch_size": None, "keep_path": True, "bounds": {"w": (-1, 1)}},
}


@pytest.mark.parametrize("name", RUN_SETTINGS)
def test_killed_run_resumes_bit_for_bit_from_every_epoch(X, y, tmp_path, name):
    path = tmp_path / "run.fastgd"
    problem = {"f": evaluate_loss, "x0": X0, "gradient": True, "data": (X, y)}
    settings = problem | RUN_SETTINGS[name] | {"epochs": 12}
    expected = fg.minimize(**settings)
    for epoch_number in range(1, expected.epochs + 1):
        with pytest.raises(SimulatedKill):
            fg.minimize(**settings, checkpoint=path, callback=make_failing_callback(epoch_number))
        saved = fg.load(path)
        assert_array_equal(saved.history, expected.history[:epoch_number])
        epochs = []
        resumed = fg.minimize(**problem, resume=saved, checkpoint=path, callback=epochs.append)
        assert_same_result(resumed, expected)
        assert [epoch.number - 1 for epoch in epochs] == [*range(epoch_number, expected.epochs)]
    assert_same_result(fg.load(path), expected)
    assert_same_result(fg.minimize(**problem, resume=fg.load(path)), expected)


def test_quasi_newton_repeats_only_steps_since_last_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(quasi_newton, "_MAX_ITERATIONS", 10)
    path = tmp_path / "run.fastgd"
    expected = fg.minimize(rosen, [-1.2, 1])
    with pytest.raises(SimulatedKill):
        fg.minimize(rosen, [-1.2, 1], checkpoint=path, callback=make_failing_callback(23))
    saved = fg.load(path)
    assert 13 <= saved.checkpoint.epochs <= 23
    assert_same_result(fg.minimize(rosen, saved.x, resume=saved), expected)


@pytest.mark.parametrize("name", RUN_SETTINGS)
def test_interrupt_has_completed_epochs_and_resumes(X, y, name):
    epochs = []

    def evaluate_until_interrupt(p, X, y):
        if len(epochs) == 3:
            raise KeyboardInterrupt
        return evaluate_loss(p, X, y)

    problem = {"x0": X0, "gradient": True, "data": (X, y)}
    settings = problem | RUN_SETTINGS[name] | {"epochs": 12}
    expected = fg.minimize(evaluate_loss, **settings)
    with pytest.raises(KeyboardInterrupt) as exception_info:
        fg.minimize(evaluate_until_interrupt, callback=epochs.append, **settings)
    result = pickle.loads(pickle.dumps(exception_info.value.result))
    assert (result.epochs, result.success, result.message) == (3, False, "was interrupted")
    reported_number = result.best_epoch if name == "early stopping" else 3
    np.testing.assert_equal(result.x, epochs[reported_number - 1].model)
    assert_same_result(fg.minimize(evaluate_loss, resume=result, **problem), expected)


@pytest.mark.parametrize(
    "name", ["automatic rate", "plateau", "full batch", "evaluation point", "global state"]
)
@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_resume_with_epochs_restores_settings_and_runs_more(X, y, tmp_path, name, has_checkpoint):
    path = tmp_path / "run.fastgd"
    problem = {"f": evaluate_loss, "x0": X0, "gradient": True, "data": (X, y)}
    expected = fg.minimize(**problem, **RUN_SETTINGS[name], epochs=9)
    checkpoint = path if has_checkpoint else None
    fg.minimize(**problem, **RUN_SETTINGS[name], epochs=4, checkpoint=checkpoint).save(path)
    resumed = fg.minimize(**problem, resume=fg.load(path), epochs=5)
    np.testing.assert_equal(resumed.x, expected.x)
    assert_array_equal(resumed.history, expected.history[0 if has_checkpoint else 4 :])


def test_checkpoint_rejects_other_data_parameters_or_settings(X, y, tmp_path):
    path = tmp_path / "run.fastgd"
    settings = {"f": evaluate_loss, "x0": X0, "gradient": True, "data": (X, y)}
    fg.minimize(**settings, epochs=2, checkpoint=path)
    content = path.read_bytes()
    for changes, message_pattern in [
        ({"data": (X[1:], y[1:])}, "training rows = 200, but this call has 199"),
        ({"data": (X[:, :2], y)}, "row shapes"),
        ({"validation": (X, y)}, "validation rows"),
        ({"x0": {"w": np.zeros(2), "b": 0.0}}, "parameters of the shapes"),
        ({"x0": {"b": 0.0, "w": np.zeros(3)}}, "saved order"),
        ({"batch_size": 8}, "batch_size=32, not 8"),
        ({"metrics": compute_mae}, "metrics="),
    ]:
        with pytest.raises(ValueError, match=message_pattern):
            fg.minimize(**settings | changes, resume=fg.load(path), checkpoint=path)
    assert path.read_bytes() == content
    with pytest.warns(UserWarning, match="values of data have changed"):
        fg.minimize(**settings | {"data": (X, 2 * y)}, resume=fg.load(path))


def test_resumed_run_can_add_early_stopping(tmp_path):
    first_run = fg.minimize(
        np.cosh, 1.0, optimizer=fg.Adam(0.1), steps=3, checkpoint=tmp_path / "a"
    )
    settings = {"steps": 200, "stop": NoImprovement(2)}
    resumed = fg.minimize(np.cosh, 1.0, resume=first_run, **settings)
    assert_same_result(resumed, fg.minimize(np.cosh, 1.0, optimizer=fg.Adam(0.1), **settings))


def test_saved_keys_are_those_of_format_version_4():
    result = fg.minimize(rosen, [0, 0], steps=1)
    assert " ".join(vars(result)) == (
        "x fun jac nit success message history times path maximized epochs start_objective "
        "validation_history checkpoint metric_history best_epoch learning_rate"
    )
    assert " ".join(Checkpoint._fields + RunRecord._fields) == (
        "x moments optimizer seed updates epochs rate optimizer_instance difference_steps model "
        "first_x last_update counters plateau_losses keywords data_description run "
        "initial_x first_update_index first_epoch_index max_epochs driver_state solver_state "
        "path_length epoch_count is_finished"
    )


def test_checkpoint_omits_functions_and_asks_for_them(tmp_path):
    path = tmp_path / "run.fastgd"
    settings = {"optimizer": fg.Adam(lambda t: 0.1), "stop": lambda epoch: epoch.number == 8}
    with pytest.raises(SimulatedKill):
        fg.minimize(rosen, [0, 0], checkpoint=path, callback=make_failing_callback(3), **settings)
    with pytest.warns(UserWarning, match="stop="), pytest.raises(TypeError, match="optimizer="):
        fg.minimize(rosen, [0, 0], resume=fg.load(path))
    resumed = fg.minimize(rosen, [0, 0], resume=fg.load(path), **settings)
    assert_same_result(resumed, fg.minimize(rosen, [0, 0], **settings))


def test_file_preserves_containers_and_dtypes(tmp_path):
    pair_class = collections.namedtuple("Pair", "first second")
    x0 = {7: [pair_class(np.float32(1), np.ones(2, "f"))], "t": (np.ones((1, 2), "f"),)}
    result = fg.minimize(
        lambda p, _: (1.0, p), x0, True, data=np.ones(1), optimizer=fg.SGD(1), epochs=1
    )
    result.save(tmp_path / "minimum.fastgd")
    loaded = fg.load(tmp_path / "minimum.fastgd")
    assert repr(loaded) == repr(result) and "Pair(first=np.float32(0.0)" in repr(loaded)


def test_file_with_inconsistent_checkpoint_is_rejected(tmp_path):
    result = fg.minimize(rosen, [0, 0], optimizer=fg.Adam(0.1), steps=1)
    result.checkpoint = result.checkpoint._replace(difference_steps=(np.ones(1), np.ones(1)))
    result.save(tmp_path / "minimum.fastgd")
    with pytest.raises(ValueError, match="must have 2 float64 entries"):
        fg.load(tmp_path / "minimum.fastgd")


@pytest.mark.parametrize(
    ("metric_name", "mode", "sign"), [("mae", None, 1), ("accuracy", None, -1), ("gain", "max", -1)]
)
@pytest.mark.parametrize("batch_size", [8, None])
def test_early_stopping_on_metric_restores_best_epoch(X, y, metric_name, mode, sign, batch_size):
    def compute_metric(p, X, y):
        return sign * compute_mae(p, X, y / 2)

    epochs = []
    result = fg.minimize(
        evaluate_loss,
        X0,
        True,
        data=(X, y),
        validation=(X[:50], y[:50]),
        batch_size=batch_size,
        optimizer=fg.SGD(0.03),
        epochs=900,
        metrics={metric_name: compute_metric, "f": "loss"},
        stop=NoImprovement(2, metric=metric_name, mode=mode),
        callback=lambda epoch: epochs.append(epoch) or True,
    )
    values = result.metric_history[metric_name]
    assert 1 < result.best_epoch == (sign * values).argmin() + 1 == result.epochs - 2
    assert values[result.best_epoch - 1] == pytest.approx(compute_metric(result.x, X[:50], y[:50]))
    assert_array_equal([epoch.metrics[metric_name] for epoch in epochs], values)
    assert_allclose(result.metric_history["f"], result.validation_history)


def predict_linear(p, X):
    return X @ p["w"] + p["b"]


@pytest.mark.parametrize("minimize", [fg.minimize, fg.reference.minimize])
@pytest.mark.parametrize("labels", [(0, 1), (False, True), (-1.0, 1.0)])
def test_predict_enables_classification_metrics(X, c, minimize, labels):
    y = np.array(labels)[c]
    logits = []
    result = minimize(
        evaluate_loss,
        X0,
        True,
        data=(X[50:], y[50:]),
        validation=(X[:50], y[:50]),
        predict=predict_linear,
        metrics=["accuracy", "neg_log_loss"],
        stop=NoImprovement(2, metric="roc_auc"),
        callback=lambda epoch: logits.append(epoch.predict(X[:50])),
    )
    expected = {
        "accuracy": [np.mean((z > 0) == c[:50]) for z in logits],
        "neg_log_loss": [-metrics.log_loss(c[:50], expit(z)) for z in logits],
        "roc_auc": [metrics.roc_auc_score(c[:50], z) for z in logits],
    }
    for name, expected_values in expected.items():
        assert_allclose(result.metric_history[name], expected_values)
    assert result.best_epoch == np.argmax(expected["roc_auc"]) + 1


def test_predict_enables_multiclass_metrics(X):
    y = X.argmax(axis=1)
    result = fg.minimize(
        lambda w, X, y: np.mean((X @ w - np.eye(3)[y]) ** 2),
        np.zeros((3, 3)),
        data=(X, y),
        batch_size=None,
        predict=lambda w, X: X @ w,
        metrics=["accuracy", "neg_log_loss"],
    )
    z = X @ result.x
    assert result.metric_history["accuracy"][-1] == np.mean(z.argmax(axis=1) == y)
    assert_allclose(result.metric_history["neg_log_loss"][-1], -metrics.log_loss(y, softmax(z, 1)))


@pytest.mark.parametrize(
    ("metric", "sign"), [(metrics.explained_variance_score, -1), (metrics.max_error, 1)]
)
def test_predict_infers_sign_of_regression_metric(X, y, metric, sign):
    result = fg.minimize(
        evaluate_loss,
        X0,
        True,
        data=(X, y),
        validation=(X[:50], y[:50]),
        optimizer=fg.SGD(0.5),
        predict=predict_linear,
        metrics={"quality": metric},
        stop=NoImprovement(2, metric="quality"),
    )
    values = result.metric_history["quality"]
    assert 1 < result.best_epoch == (sign * values).argmin() + 1
    assert_allclose(values[result.best_epoch - 1], metric(y[:50], predict_linear(result.x, X[:50])))


def test_predict_of_wrong_shape_is_rejected(X, y):
    with pytest.raises(ValueError, match="predict must return one prediction for each row"):
        fg.minimize(evaluate_loss, X0, True, data=(X, y), predict=lambda p, X: 0, metrics="r2")


@pytest.mark.parametrize("learning_rate", [None, 0.1])
def test_error_locates_nan_in_data(X, y, learning_rate):
    X = np.tile(X, (20, 1))
    y = np.tile(y, 20)
    y[3001] = np.nan
    with pytest.raises((ValueError, fg.DivergenceError), match=r"data\[1\] holds NaN at row 3001"):
        fg.minimize(evaluate_loss, X0, True, data=(X, y), optimizer=fg.SGD(learning_rate))


def test_metric_name_without_function_is_rejected(X, y):
    with pytest.raises(TypeError, match="'roc_auc' needs predictions"):
        fg.minimize(evaluate_loss, X0, True, data=(X, y), stop=NoImprovement(metric="roc_auc"))


@pytest.mark.parametrize("minimize", [fg.minimize, fg.reference.minimize])
def test_schedule_spans_run(X, y, minimize):
    epochs = []
    settings = {"data": (X, y), "epochs": 3, "callback": epochs.append}
    actual, expected = (
        minimize(evaluate_loss, X0, True, optimizer=fg.Adam(schedule), **settings)
        for schedule in (Cosine(0.1), Cosine(0.1, 21))
    )
    assert_same_result(actual, expected)
    assert actual.learning_rate == 0.1 and epochs[1].learning_rate == Cosine(0.1, 21)(13)


@pytest.mark.parametrize("sign", [1, -1])
def test_plateau_reduces_rate_until_oscillation_ends(sign):
    optimizer = fg.SGD(ReduceOnPlateau(1.0, patience=3))
    settings = {"optimizer": optimizer, "steps": 5, "keep_path": True, "maximize": sign < 0}
    result = fg.minimize(lambda x: sign * x**2, 1.0, lambda x: sign * 2 * x, **settings)
    assert result.path.tolist() == [1, -1, 1, -1, 1, 0] and result.learning_rate == 0.5


def test_automatic_rate_is_reported(X, y):
    settings = {"data": (X, y), "epochs": 1}
    result = fg.minimize(evaluate_loss, X0, True, optimizer=fg.SGD(), **settings)
    repeated = fg.minimize(
        evaluate_loss, X0, True, optimizer=fg.SGD(result.learning_rate), **settings
    )
    np.testing.assert_equal(repeated.x, result.x)
    assert fg.minimize(rosen, [0, 0]).learning_rate is None


def test_compare_reports_on_minimize():
    epochs = []
    settings = {"optimizer": fg.Adam(0.1), "steps": 20}
    comparison = fg.compare(rosen, [0, 0], rosen_der, callback=epochs.append, **settings)
    assert_array_equal(comparison.compiled.x, fg.minimize(rosen, [0, 0], rosen_der, **settings).x)
    assert comparison.max_difference < 1e-12 and len(epochs) == 20
    comparison.reference.x[1] += 0.25
    assert "largest difference  0.25" in repr(comparison)
