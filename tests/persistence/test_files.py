"""`save` and `load`: exact round trips, files of earlier versions, and invalid files."""

import datetime
import decimal
import hashlib
import os
import pickle
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest

import fastgd as fg
from fastgd import archive
from tests.streams import fit_in_chunks, get_parameters, make_sparse, make_wide_sparse

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "files"


class Tilted(fg.losses.Squared):
    tilt: float = 0.0


def round_trip_file(model, directory):
    model.save(directory / "model")
    return fg.load(directory / "model")


def round_trip_pickle(model, directory):
    return pickle.loads(pickle.dumps(model))


def round_trip_joblib(model, directory):
    joblib.dump(model, directory / "model")
    return joblib.load(directory / "model", mmap_mode="r")


@pytest.fixture
def result():
    return fg.load(FIXTURE_DIRECTORY / "result-v1.fastgd")


@pytest.mark.parametrize("round_trip", [round_trip_file, round_trip_pickle, round_trip_joblib])
def test_round_trip_preserves_every_result_field(X, y, tmp_path, round_trip):
    frame = pd.DataFrame({"größe": X[:, 0], "kind": np.where(X[:, 1] > 0, "a", "b")})
    result = fg.fit(frame, y, optimizer=fg.Adam(), keep_path=True, validation=0.2)
    loaded = round_trip(result, tmp_path)
    result.checkpoint = None  # It is saved only from a fit with `checkpoint=`.
    for field in fields(result):
        np.testing.assert_equal(getattr(loaded, field.name), getattr(result, field.name))
    np.testing.assert_array_equal(loaded.predict(frame), result.predict(frame))


@pytest.mark.parametrize(
    "classes",
    [
        np.array([False, True]),
        np.array([3, 2**63 + 1], ">u8"),
        np.array(["größer", "klein"]),
        np.array([b"a", b"b"]),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[D]"),
        np.fromiter([(1, "a"), (2, b"b")], object),
        np.fromiter([decimal.Decimal("0.1"), float("inf")], object),
        np.fromiter([datetime.date(2020, 1, 1), datetime.datetime(2021, 1, 1, 12)], object),
    ],
    ids=repr,
)
def test_round_trip_preserves_label_values_and_types(result, classes, tmp_path):
    loaded = round_trip_file(replace(result, classes=classes), tmp_path)
    assert loaded.classes.tolist() == classes.tolist()
    assert loaded.classes.dtype.kind == classes.dtype.kind


@pytest.mark.parametrize("round_trip", [round_trip_file, round_trip_pickle, round_trip_joblib])
@pytest.mark.parametrize(
    ("storage", "settings"),
    [
        (np.array, {"loss": "logistic", "classes": [0, 1], "class_weight": {1: 2.0}}),
        (np.array, {"optimizer": fg.Adam(), "batch_size": 4, "average": 9}),
        (np.array, {"optimizer": fg.SGD(fg.schedules.Cosine(0.1, 30)), "init": (np.ones(3), 1)}),
        (
            make_sparse,
            {"optimizer": fg.SGD(0.1), "l1": 0.01, "l2": 0.1, "batch_size": 3, "seed": 5},
        ),
        (make_wide_sparse, {"loss": "logistic", "classes": [0, 1], "l1": 0.01}),
    ],
)
def test_a_trainer_resumes_bit_for_bit(X, c, tmp_path, round_trip, storage, settings):
    X = storage(X)
    resumed = fg.Trainer(**settings)
    for start in range(0, 200, 25):
        resumed = round_trip(resumed, tmp_path)
        resumed.partial_fit(X[start : start + 25], c[start : start + 25])
    uninterrupted = fit_in_chunks(fg.Trainer(**settings), X, c, 25).result
    np.testing.assert_array_equal(get_parameters(resumed.result), get_parameters(uninterrupted))
    np.testing.assert_array_equal(resumed.result.history, uninterrupted.history)


@pytest.mark.parametrize("settings", [{}, {"loss": "quantile"}, {"optimizer": fg.Adam()}], ids=str)
@pytest.mark.parametrize("chunk_size", [1, 200])
def test_saved_trainer_contains_no_feature_values(X, y, tmp_path, settings, chunk_size):
    trainer = fit_in_chunks(fg.Trainer(**settings), X, y, chunk_size)
    trainer.save(tmp_path / "model")
    for content in pickle.dumps(trainer), (tmp_path / "model").read_bytes():
        assert not any(value.tobytes() in content for value in X.flat)


def test_a_version_1_result_still_predicts(result):
    assert result.features == ["age", "city=Lima", "city=Oslo"]
    rows = pd.DataFrame({"city": ["Oslo", "Lima"], "age": [30, 50]})
    np.testing.assert_allclose(result.decision_function(rows), [-1.25, 1.75])
    assert result.predict(rows).tolist() == ["no", "yes"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("default", {"l2": 0.1}),
        ("adam", {"optimizer": fg.Adam(0.1), "batch_size": 2, "standardize": True}),
    ],
)
def test_version_1_trainer_resumes_the_same_steps(name, settings):
    """The saved trainers were fitted to the first 20 of these rows."""
    X = np.sin(np.arange(80.0) ** 2).reshape(40, 2)
    y = X @ [2, -1] + 3
    loaded = fit_in_chunks(
        fg.load(FIXTURE_DIRECTORY / f"trainer-{name}-v1.fastgd"), X[20:], y[20:], 10
    )
    uninterrupted = fit_in_chunks(fg.Trainer(**settings), X, y, 10)
    np.testing.assert_allclose(
        get_parameters(loaded.result), get_parameters(uninterrupted.result), rtol=1e-9
    )


def test_loading_and_predicting_compile_nothing():
    program = f"""
import numba, fastgd as fg
numba.njit = None
print(fg.load({str(FIXTURE_DIRECTORY / "result-v1.fastgd")!r}).predict([[50, 1, 0]]))
for name in ("default", "adam"):
    trainer = fg.load({str(FIXTURE_DIRECTORY)!r} + f"/trainer-{{name}}-v1.fastgd")
    print(trainer.result.predict([[0, 0]]).round())
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout.split() == ["['yes']", "[3.]", "[3.]"], process.stderr


def test_custom_loss_is_resolved_by_name_without_import(X, y, tmp_path):
    result = replace(fg.fit(X, y), loss=Tilted(0.5))
    assert round_trip_file(result, tmp_path).loss == Tilted(0.5)
    replace_in_header(tmp_path / "model", b"Tilted", b"Absent")
    with pytest.raises(ValueError, match="Absent: define or import that before loading"):
        fg.load(tmp_path / "model")


def test_failed_save_preserves_existing_file(result, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model"
    result.save(path)
    original_content = path.read_bytes()
    with pytest.raises(TypeError, match=r"Use a schedule from fastgd\.schedules, or use pickle"):
        fg.Trainer(optimizer=fg.SGD(lambda t: 0.1)).save(path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*model"):
        fg.Trainer().save(path)
    assert path.read_bytes() == original_content
    assert list(tmp_path.iterdir()) == [path]


def test_save_preserves_symlink_and_permissions(result, tmp_path):
    (tmp_path / "model").touch(0o600)
    (tmp_path / "link").symlink_to("model")
    result.save(tmp_path / "link")
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o600
    assert fg.load(tmp_path / "model").features == result.features


def test_any_modified_byte_or_truncation_is_detected(tmp_path):
    content = (FIXTURE_DIRECTORY / "result-v1.fastgd").read_bytes()
    path = tmp_path / "model"
    for index, byte in enumerate(content):
        truncated = content[:index]
        for damaged in (truncated, truncated + bytes([byte ^ 4]) + content[index + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match="damaged"):
                fg.load(path)


def replace_in_header(path, old, new):
    """Replace `old` by `new` in a file's header, and update its length and checksum."""
    content = path.read_bytes()[: -archive.DIGEST_SIZE]
    magic, version, header_length = archive.PREFIX.unpack_from(content)
    assert old in content
    prefix = archive.PREFIX.pack(magic, version, header_length + len(new) - len(old))
    content = (prefix + content[archive.PREFIX.size :]).replace(old, new, 1)
    path.write_bytes(content + hashlib.sha256(content).digest())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"\n\x04\0\0\0", b"\n\x05\0\0\0", "newer format version 5.*upgrade fastgd$"),
        (b'"shape": [3]', b'"shape": [3000000000000]', "no valid model"),
        (b'"shape": [3]', b'"shape": [2]', "schema has 3 features, but coef has length 2"),
        (b'"<f8"', b'"|O"', "unsupported dtype"),
        (b'"content": ', b'"content": ' + b"[" * 100_000, "no valid model"),
        (b"losses.Logistic", b"optimizers.SGD", "loss must be"),
    ],
    ids=[
        "newer version",
        "oversized array",
        "short array",
        "object dtype",
        "nesting",
        "wrong class",
    ],
)
def test_invalid_header_with_valid_checksum_is_rejected(result, tmp_path, old, new, message):
    result.save(tmp_path / "model")
    replace_in_header(tmp_path / "model", old, new)
    with pytest.raises(ValueError, match=message):
        fg.load(tmp_path / "model")
