"""`minimize` on a `per_sample` function with tables: the reference, chunks and resuming."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastgd as fg

RNG = np.random.default_rng(0)
X0 = {"users": RNG.normal(0, 0.5, (30, 2)), "items": RNG.normal(0, 0.5, (12, 2)), "mean": 0.0}
DATA = RNG.integers(28, size=90), RNG.integers(12, size=90), RNG.normal(1, 1, 90)
SETTINGS = {
    "multiplier": {"optimizer": fg.SGD(0.1), "l2": 0.05},
    "pending penalties": {"optimizer": fg.AdaGrad(fg.schedules.Linear(0.3)), "l2": 0.05},
    "variance reduction": {"optimizer": fg.SVRG(0.1), "l2": 0.05, "bounds": {"users": (0, None)}},
    "quasi-Newton": {"batch_size": None, "l2": {"users": 0.05}, "bounds": {"items": (0, None)}},
}


@fg.per_sample
def compute_rating_loss(p, user, item, rating):
    return (p["users"][user] @ p["items"][item] + p["mean"] - rating) ** 2 / 2


def run_minimize(name, **settings):
    settings = {"data": DATA, "batch_size": 4, "epochs": 4} | SETTINGS[name] | settings
    return fg.minimize(compute_rating_loss, X0, **settings)


def flatten_parameters(parameters):
    return np.concatenate([np.ravel(leaf) for leaf in parameters.values()])


@pytest.mark.parametrize("name", SETTINGS)
def test_reference_takes_same_steps(name):
    settings = {"data": DATA, "batch_size": 4, "epochs": 3, "keep_path": "updates"}
    comparison = fg.compare(compute_rating_loss, X0, **settings | SETTINGS[name])
    assert comparison.max_difference < 1e-6
    assert_allclose(comparison.compiled.path, comparison.reference.path, atol=1e-6)
    assert_allclose(comparison.compiled.history, comparison.reference.history, atol=1e-6)


@pytest.mark.parametrize("name", ["multiplier", "pending penalties", "variance reduction"])
@pytest.mark.parametrize("batch_size", [4, None])
def test_chunks_match_arrays(name, batch_size):
    chunks = list(zip(*(np.split(array, [7, 50]) for array in DATA), strict=True))
    settings = {"order": "sequential", "batch_size": batch_size}
    actual, expected = (run_minimize(name, data=data, **settings) for data in (chunks, DATA))
    assert_allclose(flatten_parameters(actual.x), flatten_parameters(expected.x), atol=1e-12)


def test_invalid_id_in_chunk_names_its_row():
    invalid_chunk = np.array([0, 30]), np.array([0, 0]), np.zeros(2)
    with pytest.raises((ValueError, IndexError), match="row 91"):
        run_minimize("multiplier", data=[DATA, invalid_chunk])


@pytest.mark.parametrize("name", SETTINGS)
def test_checkpoint_resumes_bit_for_bit(tmp_path, name):
    def interrupt_run(epoch):
        if epoch.number == 2:
            raise KeyboardInterrupt

    path = tmp_path / "run.fastgd"
    with pytest.raises(KeyboardInterrupt):
        run_minimize(name, checkpoint=path, callback=interrupt_run)
    resumed = fg.minimize(compute_rating_loss, X0, data=DATA, resume=fg.load(path))
    expected = run_minimize(name)
    np.testing.assert_equal((resumed.x, resumed.history), (expected.x, expected.history))


@pytest.mark.parametrize("optimizer", [fg.SGD(0.1), fg.AdaGrad(0.3)])
def test_result_resumes_with_its_pending_penalties(optimizer):
    first_run = run_minimize("multiplier", optimizer=optimizer, epochs=1)
    settings = {"data": DATA, "resume": first_run, "epochs": 3}
    resumed = fg.minimize(compute_rating_loss, first_run.x, **settings)
    np.testing.assert_equal(resumed.x, run_minimize("multiplier", optimizer=optimizer).x)
    unpenalized = fg.minimize(compute_rating_loss, first_run.x, l2=0, **settings)
    np.testing.assert_equal(unpenalized.x["users"][28:], first_run.x["users"][28:])


def test_per_sample_metric_is_mean_on_validation_rows():
    validation = tuple(array[:20] for array in DATA)
    result = run_minimize(
        "multiplier", validation=validation, metrics={"error": compute_rating_loss}
    )
    assert_allclose(result.metric_history["error"], result.validation_history)


@pytest.mark.parametrize("rare_row_count", [1, 5000])
def test_sampled_hessian_reaches_optimum_of_all_rows(rare_row_count):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(40_000, 3)) * [1e-3, 1, 1e3]
    X[rare_row_count:, 0] = 0
    y = X @ [500, 1, 0.002] + rng.normal(size=len(X))
    compute_loss = fg.per_sample(lambda w, x, y: (x @ w - y) ** 2)
    result = fg.minimize(compute_loss, np.zeros(3), data=(X, y), batch_size=None)
    assert result.success
    assert_allclose(result.x, np.linalg.lstsq(X, y)[0], rtol=1e-5)
