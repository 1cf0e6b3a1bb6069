"""Tracing accepts NumPy's usual spellings, and rejects the rest with the user's line."""

import collections
import functools
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
from numba import njit
from scipy import special
from scipy.special import logsumexp

import fastgd as fg
from fastgd.autodiff import kernel_writer
from tests.gradients import assert_matches_differences, evaluate_graph

RNG = np.random.default_rng(0)
X0 = {
    "s": 0.7,
    "v": RNG.normal(size=4),
    "M": RNG.normal(size=(3, 4)),
    "T": RNG.normal(size=(3, 3, 2)),
}
DATA = RNG.normal(size=(2, 4)), np.array([2, 0]), np.array([[1, 1], [0, 2]], np.int8)
CLASS_WEIGHTS = np.array([0.5, 2.0, 3.0])
PARENT_IDS = np.array([1, 2, 2])


def normalize_scores(scores):
    return scores - logsumexp(scores)


@njit
def compute_relu(x):
    return np.maximum(x, 0)


def accumulate_in_place(p, x, i, ids):
    total = np.zeros(4)
    total += p["v"]
    total *= x
    return total.sum()


def import_locally(p, x, i, ids):
    from scipy.special import log_softmax

    return log_softmax(p["M"] @ x)[i]


SPELLINGS = [
    lambda p, x, i, ids: np.dot(p["M"], x).mean() + p["v"].dot(x) + np.inner(x, p["M"]).sum(),
    lambda p, x, i, ids: np.vdot(p["M"], p["M"]) + np.vecdot(p["M"], x)[0] + np.dot(2, p["s"]),
    lambda p, x, i, ids: np.trace(p["M"] @ p["M"].T) + (p["T"] @ p["M"][:2]).var(),
    lambda p, x, i, ids: np.einsum("ij,j,ik->", p["M"], x, p["M"]) + np.einsum("i,i", x, p["v"]),
    lambda p, x, i, ids: np.tensordot(p["T"], p["M"], (1, 0))[1, 1, 2] + np.outer(x, p["v"])[1, 2],
    lambda p, x, i, ids: np.triu(p["M"] @ p["M"].T, 1).sum() + np.tril(p["M"]).std(ddof=1),
    lambda p, x, i, ids: (p["M"] @ p["M"].T)[np.triu_indices(3, 1)].sum(),
    lambda p, x, i, ids: p["M"][ids].mean(axis=0) @ x + p["M"][:, i] @ p["M"][..., ids[0]],
    lambda p, x, i, ids: p["T"][i, ids].sum() + p["T"][i][ids[1]][0] + p["M"].T[1:, i][0],
    lambda p, x, i, ids: (p["T"][ids, :, 1] * x[:3]).sum() + (p["T"][:, ids, 0] @ x[:2])[1],
    lambda p, x, i, ids: np.take(p["M"], ids, axis=0)[1, 2] + p["v"][[0, -1]] @ x[::-2],
    lambda p, x, i, ids: p["v"][i + 1] * p["v"][(x[0] > 0).astype(int)] * p["v"][(7 * i) % 4],
    lambda p, x, i, ids: np.exp(p["M"] * p["s"])[i] @ x + p["M"].reshape(6, 2)[i, 1],
    lambda p, x, i, ids: CLASS_WEIGHTS[i] * p["v"][PARENT_IDS[i]] + np.eye(4)[i] @ p["v"],
    lambda p, x, i, ids: normalize_scores(p["v"] * x)[i] + compute_relu(p["v"]).sum(),
    lambda p, x, i, ids: special.logsumexp(p["M"], axis=1, b=x**2)[0] + special.softmax(p["v"])[i],
    lambda p, x, i, ids: logsumexp([p["s"], p["v"] @ x, 0.0]) + np.logaddexp.reduce(p["v"]),
    lambda p, x, i, ids: np.array([p["s"], x[0], 1]) @ p["v"][1:] + np.sum([p["s"], p["v"][0]]),
    lambda p, x, i, ids: np.hstack([p["s"], x[:3]]) @ np.vstack([p["v"], x]).prod(axis=0),
    lambda p, x, i, ids: np.stack(np.split(p["v"], 2), axis=1)[0] @ np.append(p["s"], x[0]),
    lambda p, x, i, ids: p["T"].transpose(2, 0, 1).ravel()[5] + np.swapaxes(p["T"], 0, -1)[1, 2, 0],
    lambda p, x, i, ids: np.clip(p["v"], -0.3, 0.2) @ x + p["v"].clip(min=0).sum() + p["M"].min(),
    lambda p, x, i, ids: p["s"] ** -2 + p["s"] ** 0.5 + p["s"] ** 5 + 2 ** p["s"] + p["s"] ** x[0],
    lambda p, x, i, ids: sum(np.linalg.norm(p["v"], order) for order in (None, 1, 3, np.inf)),
    lambda p, x, i, ids: np.where((x > 0) & ~(p["v"] > 0) | (i == 2), p["v"], 0).sum(),
    lambda p, x, i, ids: p["s"] * (np.sum(x > 0) + np.any(x > 1) + np.all(x > -9) + np.sign(x[0])),
    lambda p, x, i, ids: np.log2(p["s"]) + np.log10(p["s"]) + np.exp2(p["s"]) + np.cbrt(p["v"][0]),
    lambda p, x, i, ids: np.logaddexp2(p["s"], x[0]) + np.radians(p["s"]) * np.degrees(p["v"][0]),
    lambda p, x, i, ids: special.xlogy(i, p["s"]) + special.xlog1py(i, -p["s"]),
    lambda p, x, i, ids: special.logit(p["s"]) + special.betaln(p["s"], i + 1),
    lambda p, x, i, ids: special.huber(0.5, p["v"] - x).sum() + special.softplus(p["s"]),
    lambda p, x, i, ids: special.log_expit(p["s"]) + special.ndtr(p["s"]) + np.hypot(p["s"], i),
    lambda p, x, i, ids: np.average(p["M"], axis=0, weights=CLASS_WEIGHTS) @ x,
    lambda p, x, i, ids: np.polyval(p["v"], x[0]) + np.fmax(p["s"], x[1]) + np.round(x[0], 1),
    lambda p, x, i, ids: scipy.stats.norm.logsf(x[0], p["v"][0], p["s"]),
    lambda p, x, i, ids: scipy.stats.norm.pdf(x[0], loc=p["v"][0], scale=p["s"]),
    accumulate_in_place,
    import_locally,
    functools.partial(lambda scale, p, x, i, ids: scale[i] * logsumexp(p["v"]), CLASS_WEIGHTS),
]


@pytest.mark.parametrize("function", SPELLINGS, ids=map(str, range(len(SPELLINGS))))
def test_spelling_matches_finite_differences(function):
    assert_matches_differences(function, X0, DATA)


def test_parameters_keep_their_containers():
    Layer = collections.namedtuple("Layer", "weights bias")

    def compute_loss(p, x):
        (layer,), scale = p
        return scale["value"] * (layer.weights @ x + layer.bias)

    assert_matches_differences(compute_loss, ([Layer(X0["v"], 1.0)], {"value": 2.0}), DATA[:1])


def branch_on_value(p, x, i, ids):
    if x[0] > 0:
        return p["s"]
    return -p["s"]


def assign_item(p, x, i, ids):
    p["v"][0] = 1.0


@pytest.mark.parametrize(
    ("function", "cause", "line"),
    [
        (branch_on_value, "np.where", "if x[0] > 0:"),
        (assign_item, "item assignment", 'p["v"][0] = 1.0'),
        (lambda p, x, i, ids: max(p["s"], 0), "np.maximum", 'max(p["s"], 0)'),
        (lambda p, x, i, ids: math.exp(p["s"]), "Python number", "math.exp"),
        (lambda p, x, i, ids: np.sort(p["v"])[0], "numpy.sort is not", "np.sort"),
        (lambda p, x, i, ids: p["v"].cumsum()[0], ".cumsum is not", ".cumsum()"),
        (lambda p, x, i, ids: special.j0(p["s"]), "j0 is not", "special.j0"),
        (lambda p, x, i, ids: p["v"][x[0]], "integer data", 'p["v"][x[0]]'),
        (lambda p, x, i, ids: p["v"][x > 0].sum(), "boolean mask", "[x > 0]"),
        (lambda p, x, i, ids: p["v"][:i].sum(), "bound a slice", "[:i]"),
        (lambda p, x, i, ids: x[p["s"].astype(int)], "depend on the parameters", "astype"),
        (lambda p, x, i, ids: np.ones(3)[i], "global variable", "np.ones(3)[i]"),
        (lambda p, x, i, ids: np.full(3, 1.0).__setitem__(0, p["s"]), "Python number", "np.full"),
        (lambda p, x, i, ids: scipy.stats.t.logpdf(p["s"], 3), "not supported", "stats.t.logpdf"),
    ],
)
def test_unsupported_operation_raises_type_error_with_line(function, cause, line):
    with pytest.raises(TypeError, match=r"test_tracing\.py\", line \d+") as error_info:
        fg.per_sample(function).value_and_grad(X0, *DATA)
    description, _, source_line = str(error_info.value).split("\n")
    assert cause in description
    assert line in source_line


def test_loss_must_be_one_number():
    with pytest.raises(ValueError, match=r"one number for one row, not an array of shape \(4,\)"):
        fg.per_sample(lambda p, x: p * x).value_and_grad(1.0, DATA[0])


@pytest.mark.parametrize(
    ("array", "message"),
    [(scipy.sparse.eye_array(2).tocsr(), "sparse matrix"), (["a", "b"], "real numbers")],
)
def test_unsupported_data_raises_type_error(array, message):
    with pytest.raises(TypeError, match=rf"data\[0\].*{message}"):
        fg.per_sample(lambda p, x: p * x).value_and_grad(1.0, array)


@pytest.mark.parametrize(
    ("function", "ids", "message"),
    [
        (lambda p, i: p[i], [0, 3, 4], r"id 3 in row 1 of data\[0\]"),
        (lambda p, i: p[i], [0, 1, -1], "id -1 in row 2"),
        (lambda p, i: p[i].sum(), [[0, 1], [2, 9]], "id 9 in row 1"),
        (lambda p, i: p[i] + p[1:][i], [2], "id 2 in row 0 .* from 0 to 1"),
        (lambda p, i: p[i + 1], [0, 2], "id 3 in row 1"),
        (lambda p, i: p[PARENT_IDS[i]], [0, 5], "id 5 in row 1"),
        (lambda p, i: p[i.astype(int)], [0.0, np.nan], "in row 1"),
    ],
)
def test_id_out_of_range_names_its_row(function, ids, message):
    with pytest.raises(ValueError, match=message):
        fg.per_sample(function).value_and_grad(np.zeros(3), ids)


def test_remainder_of_64_bit_hash_is_exact():
    hashes = np.array([2**64 - 1], np.uint64)
    assert evaluate_graph(lambda p, h: p[h % 7], np.arange(7.0), (hashes,))[0] == (2**64 - 1) % 7


SCALE = 3.0
OFFSETS = np.array([1.0, 2.0])


@fg.per_sample
def predict_scaled(p, group, x):
    return SCALE * p[group] * x + OFFSETS


def test_changed_globals_and_table_size_need_no_compilation(monkeypatch):
    frame = pd.DataFrame({"group": [1, 0], "x": np.float32([0.5, 2])})
    first = predict_scaled.map(np.array([1.0, 2.0]), frame.group, frame.x)
    np.testing.assert_array_equal(first, [[4, 5], [7, 8]])

    monkeypatch.setattr(kernel_writer, "kernel", pytest.fail)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    monkeypatch.setitem(globals(), "OFFSETS", np.array([0.0, -1.0]))
    second = predict_scaled.map(np.arange(1.0, 100.0), frame.group, frame.x)
    np.testing.assert_array_equal(second, [[5, 4], [10, 9]])
    np.testing.assert_array_equal(predict_scaled(np.array([1.0, 2.0]), 1, 0.5), second[0])


def test_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(predict_scaled)) is predict_scaled
    assert pickle.loads(pickle.dumps(fg.per_sample(assign_item))).__wrapped__ is assign_item
