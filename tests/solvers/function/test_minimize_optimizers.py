"""`minimize` with optimizers that have global state, an evaluation point or variance reduction."""

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose

import fastgd as fg


def evaluate_least_squares(w, X, y):
    residuals = X @ w - y
    return (residuals * residuals).mean() / 2, residuals @ X / len(y)


@pytest.mark.parametrize(
    ("optimizer", "batch_size"),
    [
        (fg.ScheduleFree(0.1), None),
        (fg.ScheduleFree(0.1), 32),
        (fg.Prodigy(d0=1e-2), 32),
        (fg.Polyak(2.0), None),
        (fg.Polyak(2.0), 32),
        (fg.SVRG(0.1), 32),
    ],
    ids=str,
)
@pytest.mark.parametrize("sign", [1, -1])
def test_steps_match_fit_and_reference(X, y, optimizer, batch_size, sign):
    def evaluate_signed_loss(w, X, y):
        loss, gradient = evaluate_least_squares(w, X, y)
        return sign * loss, sign * gradient

    settings = {"optimizer": optimizer, "batch_size": batch_size, "epochs": 4, "l2": 0.05}
    settings |= {"keep_path": "updates", "bounds": (-1, None)}
    expected = fg.reference.fit(X, y, intercept=False, **settings)
    for minimize in fg.minimize, fg.reference.minimize:
        result = minimize(
            evaluate_signed_loss, np.zeros(3), True, data=(X, y), maximize=sign < 0, **settings
        )
        assert_allclose(result.path, expected.path[:, :3], atol=1e-9)
        assert_allclose(result.x, expected.coef, atol=1e-9)
        assert sign * result.fun == pytest.approx(expected.objective)


@pytest.mark.parametrize("decorator", [lambda f: f, njit], ids=["python", "jitted"])
def test_svrg_without_rate_reaches_optimum(X, y, decorator):
    settings = {"data": (X, y), "optimizer": fg.SVRG(), "epochs": 40, "batch_size": 4}
    result = fg.minimize(decorator(evaluate_least_squares), np.zeros(3), True, **settings)
    assert result.success
    assert_allclose(result.x, np.linalg.lstsq(X, y)[0], atol=1e-7)


def test_omitted_rate_is_default_of_self_tuning_optimizer():
    assert fg.minimize(np.cosh, 1.0, optimizer=fg.Polyak(None), steps=2).learning_rate == 1


def test_resume_at_another_point_resets_position_dependent_state():
    settings = {"optimizer": fg.ScheduleFree(0.1), "steps": 5}
    first_run = fg.minimize(np.cosh, 1.0, **settings)
    resumed = fg.minimize(np.cosh, -2.0, resume=first_run, **settings)
    assert resumed.x == fg.minimize(np.cosh, -2.0, **settings).x


def test_unsuitable_optimizer_raises_error_with_reason(X, y):
    with pytest.raises(ValueError, match=r"SAGA stores .* use SVRG"):
        fg.minimize(evaluate_least_squares, np.zeros(3), True, data=(X, y), optimizer=fg.SAGA())
    with pytest.raises(ValueError, match="min_loss=0 exceeds -4"):
        fg.minimize(lambda x: x**2 - 5, 1.0, optimizer=fg.Polyak())
