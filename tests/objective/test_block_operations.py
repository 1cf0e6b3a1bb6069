"""The block operations agree with NumPy, and solvers read rows through nothing else."""

import ast
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_protocol_members

import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose, assert_array_equal

import fastgd as fg
from fastgd.data.block import Block, convert_to_csr
from fastgd.data.dataset import Dataset
from fastgd.data.one_hot import convert_to_coded_array
from fastgd.data.sources.device import DeviceStorage
from fastgd.device.matrix import DeviceMatrix
from fastgd.losses import LOSSES_BY_NAME
from fastgd.objective.block_operations import STACK_MULTIPLE, BlockOperations
from fastgd.objective.host_block import HostBlock
from fastgd.objective.problem import Problem, make_block
from fastgd.penalties import ElasticNet
from fastgd.solvers.selection import SOLVERS
from tests.devices import to_device

STORED_ROW_COUNT = 90
COLUMN_COUNT = 7  # Two numeric columns and five levels. With the intercept, there is no padding.
SCALE = np.append(np.linspace(0.5, 2, COLUMN_COUNT), 1)
SQUARED_LOSS = LOSSES_BY_NAME["squared"]


class Case(NamedTuple):
    """A block, and the NumPy arrays that it represents."""

    block: BlockOperations
    X: np.ndarray  # Uncentered, without the intercept's column.
    Z: np.ndarray  # Centered, with the intercept's column.
    y: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(params=["dense", "csr", "coded", "device"])
def case(request, random):
    levels = np.eye(5)[random.integers(5, size=STORED_ROW_COUNT)]
    X = np.c_[random.normal(3, 1, (STORED_ROW_COUNT, 2)), levels]
    y, offsets = random.normal(size=(2, STORED_ROW_COUNT, 1))
    weights = random.uniform(0.5, 2, STORED_ROW_COUNT)
    storage = Block.from_arrays(
        X if request.param == "dense" else convert_to_csr(X), y, weights, offsets
    )
    if request.param == "coded":
        storage = storage._replace(X=convert_to_coded_array(storage))
    if request.param == "device":
        storage = DeviceStorage(DeviceMatrix(to_device(X)), *storage[1:])
        storage.X.slice_bytes = 8000  # Several slices.
    center = np.array([2.0, 3, 0, 0, 0, 0, 0, -1])
    Z = np.pad(X, [(0, 0), (0, 1)]) - center
    row_indices = np.flatnonzero(np.arange(STORED_ROW_COUNT) % 3)
    block = make_block(storage, center).select_rows(row_indices)
    return Case(block, *(array[row_indices] for array in (X, Z, y, weights, offsets)))


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)


def test_row_values_match_selected_rows(case):
    block = case.block
    assert (block.row_count, block.column_count) == case.X.shape
    assert block.is_weighted
    assert_array_equal(block.targets, case.y)
    assert_array_equal(block.weights, case.weights)
    assert_array_equal(block.offsets, case.offsets)


def test_losses_and_row_terms_match_numpy(case, random):
    models = random.normal(size=(2, COLUMN_COUNT + 1))
    residuals = case.Z @ models.T + case.offsets - case.y
    loss_sums = case.weights @ residuals**2 / 2
    gradient = case.Z.T @ (case.weights * residuals[:, 0])
    assert_close(case.block.sum_losses(SQUARED_LOSS, models), loss_sums)
    terms = case.block.compute_row_terms(SQUARED_LOSS, models[0], should_return_scores=True)
    for result in (terms, case.block.sum_loss_and_gradient(SQUARED_LOSS, models[0])):
        assert_close(result[0], loss_sums[0])
        assert_close(result[1], gradient)
    assert_close(terms.curvature[:, 0], case.weights)
    assert_close(terms.scores, residuals[:, :1] + case.y)


def test_products_match_numpy(case, random):
    block = case.block
    w = random.normal(size=COLUMN_COUNT + 1)
    V = random.normal(size=(block.row_count, STACK_MULTIPLE))
    coef = random.normal(size=(2, 3))
    assert_close(block.matvec(w), case.Z @ w)
    assert_close(block.rmatvec(V[:, 0]), case.Z.T @ V[:, 0])
    assert_close(block.rmatvec_stacked(V), case.Z.T @ V)
    assert_close(block.multiply_columns(np.array([1, 4]), coef), case.X[:, [1, 4]] @ coef)


@pytest.mark.parametrize("column_indices", [None, np.array([0, 3, COLUMN_COUNT])])
def test_gram_and_dense_copy_match_numpy(case, column_indices):
    Z = (case.Z * SCALE)[:, slice(None) if column_indices is None else column_indices]
    gram = case.block.compute_gram(case.weights, SCALE, column_indices)
    assert_close(case.block.to_dense(SCALE, column_indices), Z)
    assert_close(gram, Z.T * case.weights @ Z)


@pytest.mark.parametrize("class_count", [1, 3])
def test_hessian_and_its_products_match_numpy(case, random, class_count):
    curvature = random.uniform(0.1, 1, (case.block.row_count, class_count))
    directions = random.normal(size=(COLUMN_COUNT + 1, class_count, 2))
    is_softmax = class_count > 1
    hessian = sum(
        np.kron(np.outer(row, row), np.diag(q) - is_softmax * np.outer(q, q) / q.sum())
        for row, q in zip(case.Z, curvature, strict=True)
    )
    V = directions.reshape(-1, 2)
    products, inner_products = case.block.compute_hessian_products(curvature, directions)
    assert_close(products.reshape(-1, 2), hessian @ V)
    assert_close(inner_products, V.T @ hessian @ V)
    if is_softmax:
        gram = case.block.compute_softmax_gram(curvature, np.ones(len(SCALE)), False)
        assert_close(gram, hessian)


def test_norms_and_moments_match_numpy(case):
    block = case.block
    Z = np.c_[case.X, case.Z[:, -1]] if block.storage.is_sparse else case.Z
    assert_close(block.compute_squared_norms(SCALE), ((Z * SCALE) ** 2).sum(axis=1))
    all_moments = (block.compute_column_moments(), *block.compute_target_moments())
    for moments, values in zip(all_moments, (case.X, case.y, case.offsets), strict=True):
        mean = np.average(values, 0, case.weights)
        assert_close(moments.mean, mean)
        assert_close(moments.variance, np.average((values - mean) ** 2, 0, case.weights))


def test_derived_blocks_match_numpy(case):
    block = case.block
    center = np.array([1.0, 0, -1, 0, 0, 0, 0, 0])
    selected = block.select_columns(np.array([1, 4]), center)
    assert_close(selected.to_dense(np.ones(8)), np.c_[case.X[:, [1, 4]] - [1, 0], case.Z[:, -1]])
    assert_array_equal(block.with_targets(2 * case.y).targets, 2 * case.y)
    assert_array_equal(block.with_weights(2 * case.weights).weights, 2 * case.weights)
    assert_array_equal(block.with_offsets(2 * case.offsets).offsets, 2 * case.offsets)
    assert_array_equal(convert_to_csr(block.copy_to_host().X).toarray(), case.X)
    slices = [block.select_rows(row_slice) for row_slice in block.make_row_slices(1)]
    for shards in (slices, block.split_into_shards()):
        assert_array_equal(np.concatenate([shard.targets for shard in shards]), case.y)


def test_duplicate_entries_are_summed_in_a_copy():
    X = scipy.sparse.csr_array(([1.0, 2.0], [0, 0], [0, 2]), (1, 1))
    block = HostBlock(Block.from_arrays(X, np.zeros((1, 1))), np.zeros(8))
    assert block.sum_duplicate_entries().compute_squared_norms(np.ones(8)) == 9
    assert X.nnz == 2


ROOT = Path(fg.__file__).parent
CHECKED_PATTERNS = [
    "solvers/*.py",
    "solvers/batch/*.py",
    "solvers/stochastic/curvature.py",
    "solvers/stochastic/learning_rate.py",
    "solvers/stochastic/scaling.py",
    "solvers/stochastic/sufficient_statistics.py",
    "linalg/*.py",
    "objective/constant_model.py",
    "objective/hessian.py",
]
# The modules that may use host-only operations, with the solver that declares the requirement.
HOST_ONLY_MODULES = {
    "solvers/batch/coordinate_descent.py": "coordinate-descent",
    "solvers/batch/dual_ascent.py": "dual-ascent",
    "solvers/batch/dual_newton.py": "dual-newton",
    "solvers/ridge_path.py": "dual-newton",
    "solvers/batch/newton_cg.py": "newton-cg",
    "solvers/batch/row_space.py": "row-space",
    "linalg/conjugate_gradient.py": "newton-cg",
    "linalg/level_elimination.py": "newton-cg",
    "linalg/schwarz.py": "newton-cg",
}
STORAGE_ATTRIBUTES = {
    "X",
    "design",
    "get_host_block",
    "get_tile",
    "make_design_matrix",
    "make_kernel_rows",
    "make_samples",
    "source",
    "storage",
}
STORAGE_MODULES = (
    "fastgd.data.coded",
    "fastgd.data.matrix",
    "fastgd.data.sources",
    "fastgd.kernels.passes",
    "fastgd.objective.dual_problem",
    "fastgd.objective.host_block",
)
VECTOR_FUNCTIONS = {"draw_by_importance", "uncenter_parameters"}  # They do not read X.
OPERATION_NAMES = get_protocol_members(BlockOperations)


def iter_violations(source):
    """Yield each use of rows in `source` that bypasses `BlockOperations` or the cost counter."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module, aliases) if module.startswith(STORAGE_MODULES):
                yield from {alias.name for alias in aliases} - VECTOR_FUNCTIONS
            case ast.arg(_, ast.Name("Block")):
                yield ast.unparse(node)
            case ast.Attribute(value, name):
                receiver = ast.unparse(value).split(".")[-1]
                is_block = receiver.endswith(("block", "shard", "batch"))
                is_dataset = receiver.endswith("data")
                if (
                    name in STORAGE_ATTRIBUTES
                    or (is_block and name not in OPERATION_NAMES)
                    or (is_dataset and name in ("block", "map_blocks", "map_reduce"))
                ):
                    yield ast.unparse(node)


def test_only_host_only_modules_bypass_block_operations():
    violations = {
        path.relative_to(ROOT).as_posix(): module_violations
        for pattern in CHECKED_PATTERNS
        for path in ROOT.glob(pattern)
        if (module_violations := list(iter_violations(path.read_text(encoding="utf-8"))))
    }
    # `should_use_compiled_solver` declares the requirement for these.
    compiled_modules = {"solvers/batch/compiled_newton.py", "solvers/batch/small_problem.py"}
    assert violations.keys() == {*HOST_ONLY_MODULES, *compiled_modules}, violations


@pytest.mark.parametrize(
    "source",
    [
        "rows.X",
        "block.row_indices",
        "problem.data.block",
        "data.map_reduce(task)",
        "def run_task(rows: Block): pass",
        "from fastgd.kernels.passes.tiles import Samples",
    ],
)
def test_source_check_detects_storage_access(source):
    assert list(iter_violations(source))


def test_host_block_adds_only_its_attributes():
    public_names = {name for name in dir(HostBlock) if not name.startswith("_")}
    assert public_names == OPERATION_NAMES | {"center", "design", "storage"}


@pytest.mark.parametrize("solver_name", sorted(set(HOST_ONLY_MODULES.values())))
def test_host_only_solver_declares_its_requirement(solver_name):
    data = Dataset.from_block(Block.from_arrays(np.eye(3), np.ones((3, 1))), None, 1)
    loss = LOSSES_BY_NAME["huber"]
    problem = Problem.from_data(replace(data, is_on_host=False), loss, ElasticNet(l2=1.0), True)
    assert "host memory" in SOLVERS[solver_name].get_unsupported_reason(problem)
