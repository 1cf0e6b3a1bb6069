"""Single dict rows, predictions between chunks, and per-column penalties on new levels."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pytest

import fastgd as fg
from fastgd.api import trainer_chunks, trainer_result
from fastgd.estimators import GDClassifier
from fastgd.solvers.online import level_penalties, newton, partial_model
from tests.streams import fit_in_chunks

FIRST_CHUNK_SIZE = 1500
CROSSES = [("user", "device"), ("price", "device"), ("price", "age")]
SETTINGS = {
    "levels": {},
    "hashed": {"hash_bits": 12},
    "dense": {"hash_bits": 3},
    "crosses": {"crosses": CROSSES, "missing": "indicator", "categorical": ["shop"]},
    "hashed_crosses": {
        "crosses": CROSSES,
        "missing": "indicator",
        "categorical": ["shop"],
        "hash_bits": 12,
    },
    "penalties": {"l2": 1e-3, "penalty_scale": {"user": 3}, "bounds": {"user": (0, None)}},
    "adam": {"optimizer": fg.Adam()},
    "averaged_adam": {"optimizer": fg.Adam(), "l1": 1e-4, "l2": 1e-3, "average": True},
    "sgd": {"optimizer": fg.SGD(0.05), "l1": 1e-4, "l2": 1e-3},
}


def generate_events(row_count=FIRST_CHUNK_SIZE + 60, signal=1.0, has_missing_values=False):
    rng = np.random.default_rng(3)
    device_codes = rng.integers(0, 3, row_count)
    table = pd.DataFrame(
        {
            "user": [f"é{code}" for code in rng.integers(0, 1500, row_count)],
            "price": rng.normal(size=row_count),
            "device": np.array(["phone", "", "tablet"])[device_codes],
            "age": rng.integers(-3, 3, row_count),
            "shop": rng.integers(-300, 300, row_count),
        }
    )
    scores = signal * (2 * table["price"].to_numpy() + device_codes - 1)
    if has_missing_values:
        table.loc[::7, "price"] = np.nan
        table.loc[::5, "user"] = None
    return table, (scores + rng.logistic(size=row_count) > 0).astype(int)


def start_trainer(table, y, loss="logistic", **settings):
    return fg.Trainer(loss, **settings).partial_fit(table[:FIRST_CHUNK_SIZE], y[:FIRST_CHUNK_SIZE])


def raise_interrupt(*args):
    raise KeyboardInterrupt


def assert_same_model(trainer, expected_trainer):
    assert trainer.result.features == expected_trainer.result.features
    np.testing.assert_allclose(trainer.result.coef, expected_trainer.result.coef, atol=1e-12)
    assert trainer.progressive_loss == pytest.approx(expected_trainer.progressive_loss, rel=1e-12)


@pytest.mark.parametrize("name", SETTINGS)
def test_dict_rows_match_one_row_tables(name):
    settings = SETTINGS[name]
    table, y = generate_events(has_missing_values="missing" in settings)
    trainer = start_trainer(table, y, **settings)
    expected_trainer = start_trainer(table, y, **settings)
    for i, row in enumerate(table[FIRST_CHUNK_SIZE:].to_dict("records"), FIRST_CHUNK_SIZE):
        expected = expected_trainer.result.predict_proba(table[i : i + 1])
        np.testing.assert_allclose(trainer.predict_proba(row), expected, rtol=1e-10)
        trainer.partial_fit(row, y[i])
        expected_trainer.partial_fit(table[i : i + 1], y[i : i + 1])
        if i % 25 == 0:  # Chunks must find the levels that rows have added.
            trainer.partial_fit(table[i - 20 : i + 3], y[i - 20 : i + 3])
            expected_trainer.partial_fit(table[i - 20 : i + 3], y[i - 20 : i + 3])
    assert_same_model(trainer, expected_trainer)
    assert_same_model(pickle.loads(pickle.dumps(trainer)), expected_trainer)


@pytest.mark.parametrize("name", ["levels", "hashed_crosses", "penalties", "adam", "averaged_adam"])
@pytest.mark.parametrize("stream", ["shuffled", "noise", "sorted"])
def test_predictions_match_result_without_building_it(name, stream, monkeypatch):
    table, y = generate_events(2000, signal=float(stream != "noise"))
    row_order = np.argsort(y) if stream == "sorted" else np.arange(len(y))
    table = table.iloc[row_order]
    y = y[row_order]
    trainer = fg.Trainer("logistic", [0, 1], **SETTINGS[name])
    trainer.partial_fit(table[:FIRST_CHUNK_SIZE], y[:FIRST_CHUNK_SIZE])
    for start in range(FIRST_CHUNK_SIZE, 1900, 100):
        trainer.partial_fit(table[start : start + 100], y[start : start + 100])
        row = table.iloc[-1:].to_dict("records")[0]
        with monkeypatch.context() as patch:
            patch.delattr(trainer_result, "make_result")
            scores = trainer.decision_function(table[-100:])
            row_labels = trainer.predict(row)
        np.testing.assert_allclose(
            scores, trainer.result.decision_function(table[-100:]), atol=1e-9
        )
        assert row_labels == trainer.result.predict(row)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": np.nan}, "missing value"),
        ({"price": "high"}, "must be numeric"),
        ({"user": 7.5}, "levels are like"),
        ({"user": None}, "missing value"),
    ],
)
def test_invalid_row_raises_and_adds_no_level(change, message):
    table, y = generate_events()
    trainer = start_trainer(table, y).partial_fit(table[-50:], y[-50:])
    row = {"user": "new", "price": 1.0, "device": "new", "age": 1, "shop": 1}
    features = trainer.result.features
    with pytest.raises(ValueError, match=message):
        trainer.predict_proba(row | change)
    with pytest.raises(ValueError, match=message):
        trainer.partial_fit(row | change, [1])
    with pytest.raises(ValueError, match="2"):
        trainer.partial_fit(row, [2])
    assert trainer.partial_fit(table[:1], y[:1]).result.features == features


def test_estimator_predicts_and_learns_rows_without_building_result(monkeypatch):
    table, y = generate_events()
    labels = np.array(["no", "yes"])[y]
    estimator = GDClassifier(hash_bits=12).partial_fit(table, labels, classes=["yes", "no"])
    row = table[:1].to_dict("records")[0]
    with monkeypatch.context() as patch:
        patch.delattr(trainer_result, "make_result")
        estimator.partial_fit(row, ["yes"], classes=["no", "yes"])
        probabilities = estimator.predict_proba(row)
        predicted_labels = estimator.predict(table[:20])
    np.testing.assert_allclose(probabilities, estimator.result_.predict_proba(row))
    np.testing.assert_array_equal(predicted_labels, estimator.result_.predict(table[:20]))


def test_row_with_date_accepts_scalar_target():
    row = {"day": datetime.date(2024, 1, 1)}
    assert fg.Trainer().partial_fit(row, 1.0).partial_fit([row], 3).rows == 2


def test_interrupted_row_adds_no_level(monkeypatch):
    table, y = generate_events()
    trainer = start_trainer(table, y).partial_fit(table[-50:], y[-50:])
    row = {"user": "first", "price": 1.0, "device": "phone", "age": 1, "shop": 1}
    trainer.partial_fit(row, [1])

    with monkeypatch.context() as patch:
        patch.setattr(trainer._learner, "check_update", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.partial_fit(row | {"user": "second"}, [1])
    features = set(trainer.partial_fit(row | {"user": "third"}, [1]).result.features)
    assert features >= {"user=first", "user=third"}
    assert "user=second" not in features


@pytest.mark.parametrize("optimizer", ["auto", fg.Adam()], ids=str)
def test_new_levels_get_named_penalties_without_new_learners(optimizer, monkeypatch):
    table, y = generate_events(2500)
    table.loc[2000::50, ["user", "device"]] = ["late", "phone"]
    table.loc[2325::50, ["user", "device"]] = ["late", "tablet"]
    settings = {
        "optimizer": optimizer,
        "l2": 1e-3,
        "crosses": [("user", "device")],
        "penalty_scale": {"user": 3, "user=late": 0.1, ("user", "device"): 5},
        "bounds": {"user": (-0.01, None), "user=late:device=tablet": (0, 0)},
    }
    learners = []
    make_learner = trainer_chunks.make_learner

    def record_learner(*args):
        learners.append(make_learner(*args))
        return learners[-1]

    def train():
        trainer = start_trainer(table, y, **settings)
        for start in range(FIRST_CHUNK_SIZE, len(y), 50):
            trainer.partial_fit(table[start : start + 50], y[start : start + 50])
        return trainer

    monkeypatch.setattr(trainer_chunks, "make_learner", record_learner)
    trainer = train()
    assert len(learners) <= 5
    assert_same_model(pickle.loads(pickle.dumps(trainer)), trainer)
    monkeypatch.setattr(level_penalties, "_has_only_scalars", lambda settings: False)
    assert_same_model(trainer, train())
    assert len(learners) > 20


@pytest.mark.parametrize("penalty", [{}, {"l1": 3e-3, "l2": 1e-3, "bounds": (-0.5, 1)}], ids=str)
def test_newton_events_need_few_solves_and_match_the_exact_solve(penalty, monkeypatch):
    table, y = generate_events(2000)
    trainer = start_trainer(table, y, hash_bits=6, **penalty)
    expected_trainer = start_trainer(table, y, hash_bits=6, **penalty)
    expected_trainer.partial_fit(table[FIRST_CHUNK_SIZE:], y[FIRST_CHUNK_SIZE:])
    solves = []
    minimize_quadratic = newton.minimize_quadratic
    monkeypatch.setattr(
        newton, "minimize_quadratic", lambda *args: solves.append(minimize_quadratic(*args))
    )
    for i, row in enumerate(table[FIRST_CHUNK_SIZE:].to_dict("records"), FIRST_CHUNK_SIZE):
        probability = trainer.predict_proba(row)[0, y[i]]
        assert trainer.partial_fit(row, y[i]).predict_proba(row)[0, y[i]] != probability
    assert trainer.result.solver == "online_newton" and len(solves) < 10
    differences = trainer.predict_proba(table) - expected_trainer.predict_proba(table)
    assert abs(differences).mean() < 0.01


@pytest.mark.parametrize("hash_bits", [6, 12], ids=["newton", "ftrl"])
def test_events_resume_bit_for_bit_after_saves_and_interrupts(hash_bits, monkeypatch):
    table, y = generate_events(FIRST_CHUNK_SIZE + 12, signal=0.0)
    trainer = start_trainer(table, y, hash_bits=hash_bits)
    expected_trainer = start_trainer(table, y, hash_bits=hash_bits)
    for i, row in enumerate(table[FIRST_CHUNK_SIZE:].to_dict("records"), FIRST_CHUNK_SIZE):
        if i % 4 == 1:
            trainer = pickle.loads(pickle.dumps(trainer))
        with monkeypatch.context() as patch:
            patch.setattr(trainer._learner, "check_update", raise_interrupt)
            with pytest.raises(KeyboardInterrupt):
                trainer.partial_fit(row, 1 - y[i])
        np.testing.assert_array_equal(
            trainer.partial_fit(row, y[i]).result.coef,
            expected_trainer.partial_fit(row, y[i]).result.coef,
        )


def test_penalized_events_without_signal_read_only_their_columns(monkeypatch):
    table, y = generate_events(signal=0.0)
    trainer = start_trainer(table, y, hash_bits=12, l2=1e-3)
    assert "fallback" in trainer.result.stop_reason
    monkeypatch.delattr(partial_model, "SeenColumns")
    for i, row in enumerate(table[FIRST_CHUNK_SIZE:].to_dict("records"), FIRST_CHUNK_SIZE):
        probabilities = trainer.partial_fit(row, y[i]).predict_proba(row)
        np.testing.assert_allclose(probabilities, trainer.result.predict_proba(row))


def test_failed_chunk_leaves_no_level_in_the_sorted_schema(monkeypatch):
    trainer = fg.Trainer(l2=0.1, penalty_scale={"price": 2})
    trainer.partial_fit({"user": ["a", "b"], "price": [1.0, 2.0]}, [1.0, 3.0])
    with monkeypatch.context() as patch:
        patch.setattr(newton.NewtonLearner, "check_update", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.partial_fit({"user": "failed", "price": 0.0}, 1.0)
    trainer.partial_fit({"user": "c", "price": 0.0}, 1.0)
    assert list(trainer.result.features) == ["user=a", "user=b", "user=c", "price"]


def test_first_events_report_the_same_fallback_as_one_chunk():
    X = np.random.default_rng(1).normal(size=(12, 3))
    y = X[:, 0] > 0
    trainer = fit_in_chunks(fg.Trainer("logistic", [False, True]), X, y, 1)
    expected = fg.Trainer("logistic", [False, True]).partial_fit(X, y).result
    assert "Newton step" in expected.stop_reason
    np.testing.assert_allclose(trainer.result.coef, expected.coef)


def test_dense_events_report_the_exact_solve():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 12)) + 5 * rng.normal(size=(300, 1))
    y = X[:, 0] - X[:, 1] + 0.1 * rng.logistic(size=300) > 0
    trainer = fit_in_chunks(fg.Trainer("logistic", [False, True]), X, y, 1)
    # A loaded learner always solves its quadratic model.
    w, _ = pickle.loads(pickle.dumps(trainer))._learner.compute_model()
    np.testing.assert_allclose(trainer.result.coef, w[:12])


def test_events_with_new_levels_rarely_resize_the_newton_learner():
    table, y = generate_events(150)
    trainer = fg.Trainer(l2=0.1)
    learners = set()
    for row, target in zip(table.to_dict("records"), y, strict=True):
        learners.add(trainer.partial_fit(row, target)._learner)
    assert len(learners) < 25
    result = pickle.loads(pickle.dumps(trainer)).partial_fit(table[:3], y[:3]).result
    expected = fg.fit(pd.concat([table, table[:3]]), np.r_[y, y[:3]], l2=0.1)
    np.testing.assert_allclose(result.predict(table), expected.predict(table), atol=1e-6)
