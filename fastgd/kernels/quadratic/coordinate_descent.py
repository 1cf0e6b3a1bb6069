"""Coordinate descent on quadratic models of the loss, for sparse columns.

The equations are in `solvers.batch.coordinate_descent`. `XT` is the transpose of X in CSR format,
and `k` indexes `QuadraticModel.column_indices`.

The kernels solve one model, or `STACK_SIZE` models in the lanes of a SIMD vector. A stacked array
is flat, and has an item for each row or column: a scalar for `OneModel`, and otherwise a vector.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.jit import dispatch_method, inline, kernel
from fastgd.jit.cache_lines import count_line_elements, load_line, make_zero_line
from fastgd.jit.memory import store
from fastgd.jit.simd import find_max_lane, maximum, minimum
from fastgd.kernels.passes.rows import Csr, get_entry_range

STACK_SIZE = count_line_elements(np.float64)
CYCLES_PER_CALL = 6  # The number of cycles between extrapolations.
_MIN_CENTERED_FRACTION = 1e-12  # The minimum ratio of centered to uncentered curvature.
_MIN_DIVISOR = 1e-300  # Avoids division by 0.
_SIGN_MULTIPLIER = 1e300  # `clip(x * _SIGN_MULTIPLIER, -1, 1)` is a branchless sign of `x`.

read_item = dispatch_method("read_item")
write_item = dispatch_method("write_item")
make_zero_item = dispatch_method("make_zero_item")
find_max_value = dispatch_method("find_max_value")


class OneModel(NamedTuple):
    """The layout of stacked arrays whose items are scalars."""

    model_count: int = 1

    def read_item(self, array: np.ndarray, index: int) -> Any:
        """Return item `index` of `array`."""
        return array[np.uintp(index)]

    def write_item(self, array: np.ndarray, index: int, item: Any) -> None:
        """Set item `index` of `array` to `item`."""
        array[np.uintp(index)] = item

    def make_zero_item(self, array: np.ndarray) -> Any:
        """Return an item of `array` that is 0."""
        return 0.0

    def find_max_value(self, item: Any) -> float:
        """Return the maximum of `item` over the models."""
        return item


class StackedModels(NamedTuple):
    """The layout of stacked arrays whose items are cache lines. See `OneModel` for the methods."""

    model_count: int = STACK_SIZE

    def read_item(self, array: np.ndarray, index: int) -> Any:
        return load_line(array, STACK_SIZE * np.intp(index))

    def write_item(self, array: np.ndarray, index: int, item: Any) -> None:
        store(array, STACK_SIZE * np.intp(index), item)

    def make_zero_item(self, array: np.ndarray) -> Any:
        return make_zero_line(array)

    def find_max_value(self, item: Any) -> float:
        return find_max_lane(item)


class ColumnPenalties(NamedTuple):
    """The penalties `alphas * (l1, l2)`. Only `alphas` is stacked. Others are per column."""

    alphas: np.ndarray
    l1: np.ndarray
    l2: np.ndarray
    lower_bounds: np.ndarray
    upper_bounds: np.ndarray


class QuadraticModel(NamedTuple):
    """The models of the loss. Arrays are stacked over `column_indices`, unless noted."""

    column_indices: np.ndarray  # This array is not stacked.
    x: np.ndarray  # The iterate.
    gradient: np.ndarray  # The loss gradient at the initial `x`, for centered columns.
    column_sums: np.ndarray  # X' h
    diagonal: np.ndarray  # The Hessian's diagonal, for centered columns.
    curvature: np.ndarray  # h, the weighted loss curvature of each row.
    score_changes: np.ndarray  # X (x - initial x), for each row.
    centering_factor: np.ndarray  # One item: 1 / sum(h), or 0 without an intercept.
    mean_score_change: np.ndarray  # One item: h' score_changes * centering_factor.


@kernel
def write_priorities(
    layout: Any,
    XT: Csr,
    penalties: ColumnPenalties,
    derivatives: np.ndarray,
    derivative_sum: np.ndarray,
    column_means: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
) -> None:
    """Write the maximum `|gradient| / l1` over the models to `out[start:stop]`.

    The gradient is that of the weighted `derivatives`, for columns minus `column_means`. It counts
    as 0 if a bound prevents a descent from 0.
    """
    alphas = read_item(layout, penalties.alphas, 0)
    inverse_alphas = 1 / maximum(alphas, _MIN_DIVISOR)
    for j in range(start, stop):
        gradient = -column_means[j] * read_item(layout, derivative_sum, 0)
        for entry_index in get_entry_range(XT, j):
            gradient += XT.data[entry_index] * read_item(
                layout, derivatives, XT.indices[entry_index]
            )
        gradient *= inverse_alphas
        descent_rate = maximum(
            gradient * (1.0 if penalties.lower_bounds[j] < 0 else 0.0),
            gradient * (-1.0 if penalties.upper_bounds[j] > 0 else 0.0),
        )
        out[j] = find_max_value(layout, descent_rate) / (penalties.l1[j] + _MIN_DIVISOR)


@kernel
def fill_model(layout: Any, XT: Csr, derivatives: np.ndarray, model: QuadraticModel) -> None:
    """Fill `model.column_sums` and `model.diagonal`, and `model.gradient` without centering."""
    centering_factor = read_item(layout, model.centering_factor, 0)
    for k in range(len(model.column_indices)):
        gradient = make_zero_item(layout, model.x)
        column_sum = make_zero_item(layout, model.x)
        square_sum = make_zero_item(layout, model.x)
        for entry_index in get_entry_range(XT, model.column_indices[k]):
            i = XT.indices[entry_index]
            entry = XT.data[entry_index]
            weighted_entry = entry * read_item(layout, model.curvature, i)
            gradient += entry * read_item(layout, derivatives, i)
            column_sum += weighted_entry
            square_sum += weighted_entry * entry
        diagonal = square_sum - column_sum * column_sum * centering_factor
        write_item(layout, model.gradient, k, gradient)
        write_item(layout, model.column_sums, k, column_sum)
        write_item(
            layout, model.diagonal, k, maximum(diagonal, _MIN_CENTERED_FRACTION * square_sum)
        )


@kernel
def estimate_gaps(
    layout: Any, penalties: ColumnPenalties, model: QuadraticModel, out: np.ndarray
) -> None:
    """Write each model's maximum KKT residual, relative to `l1`, to the one item of `out`.

    This estimates the relative duality gap. Columns with an L2 penalty or without L1 are omitted.
    """
    alphas = read_item(layout, penalties.alphas, 0)
    max_ratio = make_zero_item(layout, out)
    for k in range(len(model.column_indices)):
        j = model.column_indices[k]
        if penalties.l1[j] > 0 and penalties.l2[j] == 0:
            x = read_item(layout, model.x, k)
            diagonal = read_item(layout, model.diagonal, k)
            gradient = read_item(layout, model.gradient, k)
            step = _minimize_coordinate(penalties, j, alphas, x, diagonal, gradient) - x
            max_ratio = maximum(max_ratio, maximum(step, -step) * diagonal / penalties.l1[j])
    write_item(layout, out, 0, max_ratio / maximum(alphas, _MIN_DIVISOR))


@kernel
def add_scores(
    layout: Any, XT: Csr, column_indices: np.ndarray, coefficients: np.ndarray, out: np.ndarray
) -> None:
    """Add the columns `column_indices`, times the stacked `coefficients`, to the stacked `out`."""
    for k in range(len(column_indices)):
        coefficient = read_item(layout, coefficients, k)
        if _has_nonzero(layout, coefficient):
            _add_column(layout, XT, column_indices[k], coefficient, out)


@kernel
def run_cycles(
    layout: Any,
    XT: Csr,
    penalties: ColumnPenalties,
    model: QuadraticModel,
    cycle_steps: np.ndarray,
    min_decrease: np.ndarray,
    decrease_ratio: np.ndarray,
) -> int:
    """Update `model.x` until a cycle decreases no model by more than its `min_decrease`.

    `min_decrease` is first raised to `decrease_ratio` times the decrease of the first cycle. Only
    that cycle updates coefficients that are 0 in all models. The steps of each cycle are written to
    a row of `cycle_steps`.

    Returns:
        The number of cycles, or `CYCLES_PER_CALL + 1` if `CYCLES_PER_CALL` were not sufficient.
    """
    for cycle_index in range(CYCLES_PER_CALL):
        decrease = _run_cycle(
            layout, XT, penalties, model, cycle_steps[cycle_index], cycle_index > 0
        )
        threshold = read_item(layout, min_decrease, 0)
        if cycle_index == 0:
            threshold = maximum(threshold, decrease * read_item(layout, decrease_ratio, 0))
            write_item(layout, min_decrease, 0, threshold)
        if not find_max_value(layout, decrease - threshold) > 0:
            return cycle_index + 1
    return CYCLES_PER_CALL + 1


@inline
def _run_cycle(
    layout: Any,
    XT: Csr,
    penalties: ColumnPenalties,
    model: QuadraticModel,
    steps: np.ndarray,
    should_skip_zeros: bool,
) -> Any:
    """Minimize over each coefficient in turn. Write the `steps`, and return the decrease."""
    alphas = read_item(layout, penalties.alphas, 0)
    centering_factor = read_item(layout, model.centering_factor, 0)
    mean_score_change = read_item(layout, model.mean_score_change, 0)
    zero_item = make_zero_item(layout, model.x)
    decrease = zero_item
    for k in range(len(model.column_indices)):
        x = read_item(layout, model.x, k)
        if should_skip_zeros and not _has_nonzero(layout, x):
            write_item(layout, steps, k, zero_item)
            continue
        j = model.column_indices[k]
        column_sum = read_item(layout, model.column_sums, k)
        diagonal = read_item(layout, model.diagonal, k)
        gradient = read_item(layout, model.gradient, k) - mean_score_change * column_sum
        gradient += _compute_gradient_change(layout, XT, model, j)
        new_x = _minimize_coordinate(penalties, j, alphas, x, diagonal, gradient)
        step = new_x - x
        write_item(layout, steps, k, step)
        if _has_nonzero(layout, step):
            write_item(layout, model.x, k, new_x)
            _add_column(layout, XT, j, step, model.score_changes)
            mean_score_change += column_sum * centering_factor * step
            decrease += (diagonal + alphas * penalties.l2[j]) * step * step
    write_item(layout, model.mean_score_change, 0, mean_score_change)
    return decrease / 2


@inline
def _minimize_coordinate(
    penalties: ColumnPenalties, j: int, alphas: Any, x: Any, diagonal: Any, gradient: Any
) -> Any:
    """Return the minimizer in column `j`, for a loss with `gradient` and `diagonal` at `x`."""
    inverse_curvature = 1 / maximum(diagonal + alphas * penalties.l2[j], _MIN_DIVISOR)
    l1 = alphas * penalties.l1[j]
    numerator = diagonal * x - gradient
    new_x = (numerator - maximum(minimum(numerator, l1), -l1)) * inverse_curvature
    return minimum(maximum(new_x, penalties.lower_bounds[j]), penalties.upper_bounds[j])


@kernel
def multiply_cycle_steps(
    layout: Any, model: QuadraticModel, cycle_steps: np.ndarray, out: np.ndarray
) -> None:
    """Write the inner products of the rows of `cycle_steps`, scaled by `model.diagonal`, to `out`.

    `out` is a flattened, stacked matrix.
    """
    step_count = len(cycle_steps)
    for first_index in range(step_count):
        for second_index in range(first_index + 1):
            product = make_zero_item(layout, out)
            for k in range(len(model.column_indices)):
                scaled_step = read_item(layout, model.diagonal, k) * read_item(
                    layout, cycle_steps[first_index], k
                )
                product += scaled_step * read_item(layout, cycle_steps[second_index], k)
            write_item(layout, out, first_index * step_count + second_index, product)
            write_item(layout, out, second_index * step_count + first_index, product)


@kernel
def extrapolate_iterate(
    layout: Any,
    XT: Csr,
    penalties: ColumnPenalties,
    model: QuadraticModel,
    cycle_steps: np.ndarray,
    step_weights: np.ndarray,
    score_steps: np.ndarray,
) -> None:
    """Minimize the models on the segments from `model.x` to `model.x + step_weights @ cycle_steps`.

    The end points are first projected onto the bounds, and onto the signs of `model.x` under L1.
    `score_steps` is a buffer like `model.score_changes`. `cycle_steps[0]` is overwritten.
    """
    alphas = read_item(layout, penalties.alphas, 0)
    slope = make_zero_item(layout, model.x)
    curvature = make_zero_item(layout, model.x)
    weighted_score_step = make_zero_item(layout, model.x)
    score_steps[:] = 0.0
    for k in range(len(model.column_indices)):
        j = model.column_indices[k]
        x = read_item(layout, model.x, k)
        new_x = x
        for cycle_index in range(len(cycle_steps)):
            step_weight = read_item(layout, step_weights, cycle_index)
            new_x += step_weight * read_item(layout, cycle_steps[cycle_index], k)
        new_x = minimum(maximum(new_x, penalties.lower_bounds[j]), penalties.upper_bounds[j])
        sign = minimum(maximum(x * _SIGN_MULTIPLIER, -1.0), 1.0)
        if penalties.l1[j] > 0:
            new_x = sign * maximum(sign * new_x, 0.0)
        step = new_x - x
        write_item(layout, cycle_steps[0], k, step)
        if _has_nonzero(layout, step):
            _add_column(layout, XT, j, step, score_steps)
        penalty_gradient = alphas * (penalties.l1[j] * sign + penalties.l2[j] * x)
        slope += step * (read_item(layout, model.gradient, k) + penalty_gradient)
        curvature += alphas * penalties.l2[j] * step * step
        weighted_score_step += read_item(layout, model.column_sums, k) * step
    row_count = len(score_steps) // layout.model_count
    for i in range(row_count):
        score_step = read_item(layout, score_steps, i)
        derivative_step = read_item(layout, model.curvature, i) * score_step
        slope += derivative_step * read_item(layout, model.score_changes, i)
        curvature += derivative_step * score_step
    mean_score_step = weighted_score_step * read_item(layout, model.centering_factor, 0)
    slope -= weighted_score_step * read_item(layout, model.mean_score_change, 0)
    curvature -= weighted_score_step * mean_score_step
    step_length = minimum(maximum(-slope / maximum(curvature, _MIN_DIVISOR), 0.0), 1.0)
    _add_items(layout, step_length, cycle_steps[0], model.x)
    _add_items(layout, step_length, score_steps, model.score_changes)
    mean_score_change = read_item(layout, model.mean_score_change, 0)
    write_item(
        layout, model.mean_score_change, 0, mean_score_change + step_length * mean_score_step
    )


@inline
def _add_items(layout: Any, factor: Any, source: np.ndarray, out: np.ndarray) -> None:
    """Compute `out += factor * source`, for stacked arrays and one item `factor`."""
    for index in range(len(out) // layout.model_count):
        item = read_item(layout, out, index) + factor * read_item(layout, source, index)
        write_item(layout, out, index, item)


@inline
def _has_nonzero(layout: Any, item: Any) -> bool:
    """Return whether `item` is nonzero in any model."""
    return find_max_value(layout, maximum(item, -item)) > 0


@inline
def _compute_gradient_change(layout: Any, XT: Csr, model: QuadraticModel, j: int) -> Any:
    """Return the inner product of column `j` with `model.curvature * model.score_changes`."""
    start: Any = np.intp(XT.indptr[j])
    stop: Any = np.intp(XT.indptr[np.intp(j) + 1])
    # Independent sums hide the latency of the additions.
    first_sum = make_zero_item(layout, model.x)
    second_sum = make_zero_item(layout, model.x)
    for entry_index in range(start + 1, stop, 2):
        first_sum += _multiply_entry(layout, XT, model, entry_index - 1)
        second_sum += _multiply_entry(layout, XT, model, entry_index)
    if (stop - start) & 1:
        first_sum += _multiply_entry(layout, XT, model, stop - 1)
    return first_sum + second_sum


@inline
def _multiply_entry(layout: Any, XT: Csr, model: QuadraticModel, entry_index: int) -> Any:
    """Return the term of `_compute_gradient_change` for one stored entry."""
    i = XT.indices[np.uintp(entry_index)]
    weighted_entry = XT.data[np.uintp(entry_index)] * read_item(layout, model.curvature, i)
    return weighted_entry * read_item(layout, model.score_changes, i)


@inline
def _add_column(layout: Any, XT: Csr, j: int, coefficient: Any, out: np.ndarray) -> None:
    """Add column `j`, times the item `coefficient`, to the stacked `out`."""
    for entry_index in get_entry_range(XT, j):
        i = XT.indices[entry_index]
        write_item(layout, out, i, read_item(layout, out, i) + XT.data[entry_index] * coefficient)
