"""Optimizers with a learning rate, compared with the reference and closed-form solutions."""

import dataclasses

import numpy as np
import pytest
import scipy.sparse as sp

import fastgd as fg
from fastgd.losses import LOSSES_BY_NAME, MarginLoss, Tweedie
from fastgd.schedules import InverseTime, Linear

OPTIMIZERS = {
    "SGD": fg.SGD(0.02),
    "heavy ball": fg.Momentum(0.005),
    "Nesterov": fg.Momentum(0.005, nesterov=True),
    "EMA": fg.Momentum(0.02, beta=0.8, ema=True),
    "AdaGrad": fg.AdaGrad(0.2),
    "RMSProp": fg.RMSProp(0.01),
    "Adam": fg.Adam(0.02),
    "AdamW": fg.Adam(0.02, beta1=0.5, beta2=0.9, eps=1e-3, weight_decay=0.1),
}
parametrize_optimizers = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
parametrize_batch_sizes = pytest.mark.parametrize("batch_size", [None, 32, 1])
parametrize_implementations = pytest.mark.parametrize(
    "fit", [fg.fit, fg.reference.fit], ids=["compiled", "reference"]
)


def get_parameters(result):
    """Return the coefficients followed by the intercept, as one vector."""
    return np.append(result.coef, result.intercept)


@parametrize_optimizers
@parametrize_batch_sizes
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"l2": 0.1, "order": "sequential", "intercept": False},
        {"l1": 0.05, "l2": 0.1, "order": "replacement", "seed": 3},
        {"average": True, "init": ([1, 1, 1], 2), "sample_weight": np.arange(200) % 4},
        {"average": 2, "standardize": True, "l2": 0.1, "l1": 0.01, "offset": np.arange(200) / 99},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_optimizer_matches_reference(
    assert_matches_reference, X, y, optimizer, batch_size, settings
):
    assert_matches_reference(
        X + 0.5, y, optimizer=optimizer, batch_size=batch_size, epochs=4, **settings
    )


@parametrize_batch_sizes
@pytest.mark.parametrize("optimizer", [fg.SGD(0.1), fg.Adam(0.02)], ids=repr)
@pytest.mark.parametrize("class_count", [2, 3])
def test_classifier_matches_reference(
    assert_matches_reference, X, y, optimizer, batch_size, class_count
):
    labels = np.array(["a", "b", "c"])[np.digitize(y, [0, 2][: class_count - 1])]
    settings = {"batch_size": batch_size, "class_weight": "balanced", "l2": 0.01, "epochs": 4}
    assert_matches_reference(X, labels, loss="logistic", optimizer=optimizer, **settings)


@parametrize_implementations
@pytest.mark.parametrize(
    ("optimizer", "expected_coef"),
    [
        (fg.SGD(0.1), 0.38),
        (fg.Momentum(0.1), 0.56),
        (fg.Momentum(0.1, nesterov=True), 0.38 + 0.9 * 0.342 + 0.162),
        (fg.Momentum(0.1, ema=True), 0.02 + 0.018 + 0.0198),
        (fg.AdaGrad(0.1), 0.1 + 0.19 / 7.61**0.5),
        (fg.RMSProp(0.1, beta=0.75), 0.2 + 0.18 / 1.56**0.5),
        (fg.Adam(0.1), 0.1 + 0.1 * (0.37 / 0.19) / (0.007606 / 0.001999) ** 0.5),
        (fg.Adam(0.1, beta1=0, beta2=0, weight_decay=0.5), 0.1 - 0.005 + 0.1),
    ],
)
def test_two_updates_match_closed_form(fit, optimizer, expected_coef):
    """The objective is `(w - 2)^2 / 2`, so its gradient is `w - 2`."""
    result = fit([[1.0]], [2.0], optimizer=optimizer, intercept=False, epochs=2)
    assert result.coef == pytest.approx([expected_coef], rel=1e-7)


@parametrize_implementations
@pytest.mark.parametrize("l2", [0, 0.5])
@pytest.mark.parametrize(
    "optimizer",
    [fg.SGD(0.5), fg.Momentum(0.1), fg.AdaGrad(1), fg.RMSProp(Linear(0.05, 600)), fg.Adam(0.1)],
    ids=repr,
)
def test_full_batch_descent_solves_normal_equations(fit, X, y, optimizer, l2):
    design = np.c_[X, np.ones(200)]
    hessian = design.T @ design / 200 + np.diag([l2, l2, l2, 0])
    expected = np.linalg.solve(hessian, design.T @ (y + 3) / 200)
    result = fit(X, y + 3, optimizer=optimizer, batch_size=None, epochs=600, l2=l2)
    np.testing.assert_allclose(get_parameters(result), expected, atol=1e-8)


@parametrize_implementations
@pytest.mark.parametrize("batch_size", [1, 20])
def test_stochastic_descent_approaches_least_squares_solution(fit, X, y, batch_size):
    expected = np.linalg.lstsq(np.c_[X, np.ones(200)], y)[0]
    result = fit(X, y, optimizer=fg.SGD(InverseTime(3, 30)), batch_size=batch_size, epochs=50)
    np.testing.assert_allclose(get_parameters(result), expected, atol=5e-4)


@parametrize_implementations
@pytest.mark.parametrize(
    ("loss", "output_count"),
    # An estimated theta would differ between the perturbed models.
    [(name, 1) for name in LOSSES_BY_NAME if name != "negative_binomial"] + [("logistic", 3)],
)
def test_step_matches_finite_difference_gradient(fit, X, y, loss, output_count):
    if isinstance(LOSSES_BY_NAME[loss], MarginLoss):
        y = np.digitize(y, [0] if output_count == 1 else [-1, 1])
    elif isinstance(LOSSES_BY_NAME[loss], Tweedie):
        y = np.exp(y / 3)
    settings = {"batch_size": None, "epochs": 1, "l2": 0.3, "sample_weight": np.arange(200) % 3}

    def take_step(w, rate):
        return fit(X, y, loss, optimizer=fg.SGD(rate), init=(w[:3], w[3]), **settings)

    w = np.random.default_rng(0).normal(0, 0.5, (4, output_count)).squeeze()
    perturbations = 1e-6 * np.eye(w.size).reshape(-1, *w.shape)
    differences = [
        take_step(w + h, 1e-300).objective - take_step(w - h, 1e-300).objective
        for h in perturbations
    ]
    gradient = (w.ravel() - get_parameters(take_step(w, 0.01))) / 0.01
    np.testing.assert_allclose(gradient, np.array(differences) / 2e-6, atol=1e-7)


@pytest.mark.parametrize("row_count", [1, 31, 32, 33])
def test_partial_batch_is_averaged_over_its_row_count(X, y, row_count):
    design = np.c_[X, np.ones(200)][:row_count]
    w = np.zeros(4)
    for start in range(0, row_count, 32):
        batch = design[start : start + 32]
        targets = y[:row_count][start : start + 32]
        w -= 0.1 * (batch @ w - targets) @ batch / len(batch)
    result = fg.fit(
        X[:row_count], y[:row_count], optimizer=fg.SGD(0.1), order="sequential", epochs=1
    )
    np.testing.assert_allclose(get_parameters(result), w)


@parametrize_batch_sizes
def test_history_is_the_objective_along_the_path(X, y, batch_size):
    settings = {"batch_size": batch_size, "l2": 0.1, "l1": 0.2, "init": ([1, 2, 3], 4)}
    result = fg.fit(X + 5, y, optimizer=fg.SGD(0.01), standardize=True, keep_path=True, **settings)
    coef = result.path[1:, :3]
    intercept = result.path[1:, 3]
    losses = ((X + 5) @ coef.T + intercept - y[:, None]) ** 2 / 2
    penalties = (0.05 * coef**2 + 0.2 * abs(coef)).sum(axis=1)
    np.testing.assert_allclose(result.history, losses.mean(axis=0) + penalties)
    np.testing.assert_allclose(result.path[[0, -1]], [[1, 2, 3, 4], get_parameters(result)])
    assert (result.epochs, result.objective, result.converged) == (20, result.history[-1], False)
    assert len(result.times) == 20 and (np.diff(result.times, prepend=0) > 0).all()


@pytest.mark.parametrize(
    ("average", "skipped_count"), [(True, 0), (1, 1), (5, 5), (10, 9), (99, 9)]
)
def test_average_is_the_mean_of_the_iterates(X, y, average, skipped_count):
    settings = {"optimizer": fg.Momentum(0.05), "batch_size": None, "epochs": 10}
    iterates = fg.fit(X, y, keep_path=True, **settings).path[1:]
    averaged_result = fg.fit(X, y, average=average, **settings)
    np.testing.assert_allclose(
        get_parameters(averaged_result), iterates[skipped_count:].mean(axis=0)
    )


def test_only_random_orders_depend_on_the_seed(X, y):
    def fit_coefficients(order, seed):
        return tuple(fg.fit(X, y, optimizer=fg.SGD(0.1), order=order, seed=seed).coef)

    orders = ["sequential", "shuffle", "replacement"]
    assert len({fit_coefficients(order, seed) for order in orders for seed in (0, 0, 1)}) == 5


@pytest.mark.parametrize("optimizer", [fg.SGD(0.1), fg.SGD(), fg.Adam()], ids=repr)
def test_full_batch_weights_equal_repeated_rows(assert_same, X, y, optimizer):
    weights = np.arange(200)
    settings = {"optimizer": optimizer, "batch_size": None, "l2": 0.1}
    repeated_result = fg.fit(X.repeat(weights, axis=0), y.repeat(weights), **settings)
    assert_same(fg.fit(X, y, sample_weight=weights, **settings), repeated_result)


@pytest.mark.parametrize("optimizer", [fg.SGD(0.1), fg.SGD()], ids=repr)
def test_full_batch_ignores_rows_with_zero_weight(assert_same, X, y, optimizer):
    settings = {"optimizer": optimizer, "batch_size": None, "l2": 0.1}
    extended_data = np.r_[X, np.full((3800, 3), 1e6)], np.r_[y, np.full(3800, -1e6)]
    weighted_result = fg.fit(*extended_data, sample_weight=np.arange(4000) < 200, **settings)
    assert_same(weighted_result, fg.fit(X, y, **settings))


@parametrize_batch_sizes
@pytest.mark.parametrize("optimizer", [fg.SGD(0.01), fg.SGD(), fg.Adam()], ids=repr)
@pytest.mark.parametrize("weight", [1e-6, 1e3])
def test_uniform_weights_match_unweighted_fit(assert_same, X, y, optimizer, batch_size, weight):
    settings = {"optimizer": optimizer, "batch_size": batch_size, "l2": 0.1}
    weighted_result = fg.fit(X, y, sample_weight=np.full(200, weight), **settings)
    assert_same(weighted_result, fg.fit(X, y, **settings))


def test_class_weights_multiply_sample_weights(assert_same, X, c):
    weights = np.arange(200)
    settings = {"loss": "logistic", "optimizer": fg.SGD(0.1)}
    result = fg.fit(X, c, sample_weight=weights, class_weight={1: 3}, **settings)
    assert_same(result, fg.fit(X, c, sample_weight=weights * (1 + 2 * c), **settings))


@parametrize_batch_sizes
def test_multiple_targets_match_separate_fits(X, y, batch_size):
    settings = {"optimizer": fg.SGD(0.02), "batch_size": batch_size, "l2": 0.1}
    joint_result = fg.fit(X, np.c_[y, y**2], **settings)
    first_result = fg.fit(X, y, **settings)
    second_result = fg.fit(X, y[:, None] ** 2, **settings)
    assert second_result.coef.shape == (3,) and second_result.predict(X).shape == (200,)
    np.testing.assert_allclose(joint_result.coef, np.c_[first_result.coef, second_result.coef])
    assert joint_result.objective == pytest.approx(first_result.objective + second_result.objective)


def test_init_continues_a_fit(X, y):
    settings = {"optimizer": fg.SGD(0.01), "order": "sequential", "standardize": True}
    continued_result = fg.fit(
        X + 3, y, epochs=5, init=fg.fit(X + 3, y, epochs=5, **settings), **settings
    )
    np.testing.assert_allclose(
        get_parameters(continued_result), get_parameters(fg.fit(X + 3, y, epochs=10, **settings))
    )


@parametrize_batch_sizes
def test_fit_does_not_modify_input_arrays(X, y, batch_size):
    input_arrays = X, y, np.arange(200.0), y / 2, np.ones(3)
    original_arrays = [array.copy() for array in input_arrays]
    settings = {
        "sample_weight": input_arrays[2],
        "offset": input_arrays[3],
        "init": (input_arrays[4], 0),
    }
    fg.fit(X, y, optimizer=fg.SGD(), batch_size=batch_size, **settings)
    assert all(map(np.array_equal, input_arrays, original_arrays, strict=True))


@pytest.fixture(scope="module")
def large_data():
    """X and y with enough rows for several threads and several kernel calls."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40_001, 30))
    return X, X[:, :3].sum(axis=1) + rng.standard_normal(len(X))


@pytest.mark.parametrize("batch_size", [1, 32, None])
@pytest.mark.parametrize("optimizer", [fg.SGD(InverseTime(10, 1000)), fg.SGD()], ids=repr)
def test_result_is_independent_of_thread_count_and_memory_layout(
    assert_same, large_data, optimizer, batch_size
):
    X, y = large_data
    extra_settings = {"sample_weight": np.arange(len(y)) % 3, "offset": X[:, 0].copy(), "epochs": 3}
    settings = {"optimizer": optimizer, "batch_size": batch_size, **extra_settings}
    serial_result = fg.fit(X, y, threads=1, **settings)
    assert_same(fg.fit(X, y, threads=3, **settings), serial_result, 0)
    assert_same(fg.fit(np.asfortranarray(X), y, threads=3, **settings), serial_result)


def test_epoch_of_multiple_kernel_calls_matches_reference(assert_matches_reference, large_data):
    assert_matches_reference(
        *large_data, optimizer=fg.SGD(InverseTime(10, 1000)), batch_size=1, epochs=1, l2=0.1
    )


@pytest.mark.parametrize("optimizer", [fg.SGD(0.01), fg.Momentum()], ids=repr)
@pytest.mark.parametrize("output_count", [1, 2])
@pytest.mark.parametrize("intercept", [True, False])
def test_compressed_least_squares_matches_reference(
    assert_matches_reference, large_data, optimizer, output_count, intercept
):
    """Long full-batch runs use synthetic rows with the moments of the data."""
    X = large_data[0][:, :4] + 2
    y = np.c_[large_data[1], large_data[1] ** 2][:, :output_count]
    X = np.c_[X, X[:, 0], np.full(len(X), 3)]
    extra_settings = {"sample_weight": np.arange(len(y)) % 3, "offset": X[:, 1] ** 2, "l1": 0.01}
    assert_matches_reference(
        X, y, optimizer=optimizer, batch_size=None, epochs=30, intercept=intercept, **extra_settings
    )


def test_compare_reports_the_difference_and_the_speedup(X, y):
    comparison = fg.compare(X, y, optimizer=fg.Adam(0.01), epochs=5)
    differences = get_parameters(comparison.compiled) - get_parameters(comparison.reference)
    assert comparison.max_difference == abs(differences).max() < 1e-9
    assert comparison.speedup == comparison.reference_seconds / comparison.compiled_seconds
    assert "speedup" in repr(comparison) and "largest difference" in repr(comparison)


def test_classifier_result_supports_predict_score_and_repr(X, c):
    labels = np.array(["no", "yes"])[c]
    result = fg.fit(X, labels, "logistic", optimizer=fg.Adam(0.05), epochs=7)
    probabilities = 1 / (1 + np.exp(-X @ result.coef - result.intercept))
    np.testing.assert_allclose(result.predict_proba(X), np.c_[1 - probabilities, probabilities])
    np.testing.assert_array_equal(result.predict(X), np.where(probabilities > 0.5, "yes", "no"))
    assert result.score(X, labels) == ((probabilities > 0.5) == c).mean() > 0.75
    for expected_text in ("Logistic()", "ran all its epochs", "'yes'", f"{result.objective:.8g}"):
        assert expected_text in repr(result)


def test_vector_input_and_column_shaped_init_are_accepted(assert_same, X, y):
    settings = {"optimizer": fg.SGD(0.01), "epochs": 2}
    vector_result = fg.fit(X[:, 0], y, init=(2, 1), **settings)
    assert_same(vector_result, fg.fit(X[:, :1], y, init=([2], 1), **settings))
    np.testing.assert_allclose(
        vector_result.predict([0, 1]), vector_result.intercept + np.append(0, vector_result.coef)
    )
    matrix_result = fg.fit(X, y[:, None], init=np.ones((3, 1)), **settings)
    assert_same(matrix_result, fg.fit(X, y, init=([1, 1, 1], 0), **settings))
    with pytest.raises(ValueError, match=r"For one row, pass \[row\]"):
        matrix_result.predict(X[0])


@pytest.mark.parametrize(
    "optimizer",
    [
        fg.Adadelta(1.0),
        fg.Adamax(0.05),
        fg.NAdam(0.05),
        fg.RAdam(0.05),
        fg.Adam(0.05, beta2=0.8, amsgrad=True),
        fg.RMSProp(0.01, centered=True, momentum=0.5),
        fg.Lion(0.01, weight_decay=0.1),
        fg.FTRL(Linear(0.5, 30, warmup=5)),
    ],
    ids=repr,
)
def test_additional_optimizers_match_reference_and_converge(
    assert_matches_reference, X, y, optimizer
):
    for settings in [{"l2": 0.1}, {"l1": 0.05, "l2": 0.1, "standardize": True, "clip_norm": 0.5}]:
        assert_matches_reference(X + 0.5, y, optimizer=optimizer, epochs=4, **settings)
    automatic_optimizer = dataclasses.replace(optimizer, learning_rate=None)
    assert fg.fit(X * 1000 + 2020, y, optimizer=automatic_optimizer, epochs=200).objective < 0.0055


@parametrize_batch_sizes
def test_clip_norm_bounds_every_step(assert_matches_reference, X, y, batch_size):
    settings = {"l2": 1.0, "clip_norm": 0.1, "keep_path": "updates", "epochs": 2}
    result = assert_matches_reference(
        X, y + 9, optimizer=fg.SGD(0.05), batch_size=batch_size, **settings
    )
    step_norms = np.linalg.norm(np.diff(result.path, axis=0), axis=1)
    np.testing.assert_allclose(step_norms, np.full(2 * -(-200 // (batch_size or 200)), 0.005))


@parametrize_implementations
def test_update_path_contains_epoch_path(assert_same, fit, X, y):
    settings = {"optimizer": fg.Momentum(0.01), "epochs": 3}
    update_result, epoch_result = (
        fit(X, y, keep_path=option, **settings) for option in ("updates", True)
    )
    assert_same(update_result, epoch_result)
    np.testing.assert_allclose(update_result.path[::7], epoch_result.path)
    assert update_result.start_objective == pytest.approx(np.mean(y**2) / 2)
    assert update_result.solver == "Momentum" and update_result.passes > 3


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("optimizer", [fg.SGD(Linear(0.2, 2100)), fg.Adam()], ids=repr)
def test_per_column_penalties_and_bounds_reach_optimum(
    assert_matches_reference, X, y, storage, optimizer
):
    settings = {"l1": 0.1, "l2": 0.2, "penalty_scale": [2, 0, 0.5]}
    settings |= {"bounds": ([-9, -1.5, 0.7], None)}
    result = assert_matches_reference(storage(X), y, optimizer=optimizer, epochs=300, **settings)
    np.testing.assert_allclose(result.coef, fg.reference.fit(X, y, **settings).coef, atol=0.02)
    assert result.coef[1:].tolist() == pytest.approx([-1.5, 0.7], abs=1e-3)
    assert (result.coef >= settings["bounds"][0]).all()
