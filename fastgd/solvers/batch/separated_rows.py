"""Find the rows that recession directions separate, and exclude them from a problem.

The loss of such a row tends to 0 whatever the identified parameters are, so the other rows alone
determine their maximum-likelihood values (Geyer, 2009; Correia, Guimarães and Zylkin, 2019).
Excluding rows can separate more, so the search is iterated. Under the softmax the unit is a pair of
a row and a non-target class, which is excluded through its offset.
"""

import functools
import math

import numpy as np

from fastgd.data.dataset import Dataset
from fastgd.data.matrix import uncenter_parameters
from fastgd.losses import Loss
from fastgd.objective.block_operations import BlockOperations
from fastgd.objective.problem import Problem
from fastgd.solvers.batch import separation

_MAX_DIRECTIONS = 100  # Each one adds a product with X to every pass over streamed data.
# Multiplies a direction whose scores are exactly 0 on the other rows.
_EXACT_DIRECTION_FACTOR = 2.0**200
# The minimum separation threshold, as a fraction of the largest score change.
_RELATIVE_THRESHOLD = 1e-6
_NOISE_MARGIN = 100  # The threshold is at least this multiple of the largest adverse change.
# Up to this column count, rows are excluded even if separation involves most columns.
_MAX_UNCHECKED_COLUMN_COUNT = 16
# A column with a smaller fraction of nonzero rows counts as a level of an ID column.
_MAX_ID_LEVEL_DENSITY = 0.01
_DENSITY_SUM_TOLERANCE = 1e-6  # The rounding error of a sum of column densities.
# The limits on the ID column count in `_has_estimable_fixed_effects`.
_MAX_ID_COLUMNS = 3
_MAX_PANEL_ID_COLUMNS = 4
_MIN_MEDIAN_LEVEL_ROWS = 1.5  # In a panel, most levels have repeated observations.
_MAX_TYPICAL_SIZE_RATIO = 5  # A typical level has up to this multiple of the median level's rows.
_MIN_TYPICAL_ROW_FRACTION = 2 / 3  # The fraction of the rows that a panel has in typical levels.
_MAX_COLUMNS_PER_ROW = 0.75  # Above this ratio, nearly all labelings are separable (Cover, 1965).


class SeparatedRows:
    """The separated rows found so far in `problem`, which has one output or a softmax.

    Attributes:
        reduced: `problem` restricted to the rows that are not separated.
        directions: Recession directions of `problem`. Each changes the scores of the rows that it
            separates by more than 1.
        solver_directions: The directions from `add_direction`, which combine several columns.
        unconstrained: A mask of the coefficients on which no row of `reduced` depends.
        has_majority_separation: Whether separation involves most columns, so no row is excluded.
    """

    def __init__(self, problem: Problem, is_unpenalized: bool) -> None:
        """Exclude the rows that single columns separate. `is_unpenalized` is whether `l2=0`."""
        self.problem = problem
        self.is_unpenalized = is_unpenalized
        self.reduced = problem
        self.directions: list[np.ndarray] = []
        self.solver_directions: list[np.ndarray] = []
        self.unconstrained = np.zeros((problem.data.column_count, problem.data.output_count), bool)
        self.has_majority_separation = False
        self._exclude_rows_by_columns()

    @property
    def involved_column_mask(self) -> np.ndarray:
        """A mask of the columns that are `unconstrained` or nonzero in `solver_directions`."""
        is_involved = self.unconstrained.any(axis=1)
        for direction in self.solver_directions:
            is_involved |= separation.find_involved_columns(self.problem, direction)
        return is_involved

    def add_direction(self, direction: np.ndarray) -> None:
        """Exclude the rows separated by `direction`, a recession direction of `self.reduced`."""
        reduced_problem = self.reduced
        max_changes_by_block = reduced_problem.map_reduce(
            _compute_max_score_changes, reduced_problem.loss, direction
        )
        max_favorable_change, max_adverse_change = np.max(max_changes_by_block, axis=0)
        separation_threshold = max(
            _RELATIVE_THRESHOLD * max_favorable_change, _NOISE_MARGIN * max_adverse_change
        )
        direction = uncenter_parameters(
            direction,
            reduced_problem.center - self.problem.center,
            reduced_problem.data.column_count,
        )
        self.solver_directions.append(direction)
        if separation_threshold < max_favorable_change:
            self._exclude_rows(direction / separation_threshold)
            self._exclude_rows_by_columns()
        else:
            self.has_majority_separation = True

    def record_reduced_passes(self) -> None:
        """Add the passes in `reduced.cost` to `problem.cost`."""
        self.problem.cost.add_subproblem_cost(self.reduced.cost)

    def select_separated_data(self) -> Dataset:
        """Return the data of `problem` with a weight of 0 for each row that is not separated."""
        problem = self.problem
        mask_block = functools.partial(_mask_unseparated_rows, problem.loss, self.directions)
        return problem.map_blocks(mask_block, problem.data.output_count)

    def _exclude_rows_by_columns(self) -> None:
        """Exclude the rows that individual columns separate, until no such column remains."""
        while not self.has_majority_separation:
            direction = separation.find_separating_column_direction(self.reduced)
            if direction is None:
                return
            self.unconstrained |= self.problem.get_coefficients(direction) != 0
            if self._involves_too_many_columns():
                self.has_majority_separation = True
            else:
                self._exclude_rows(_EXACT_DIRECTION_FACTOR * direction)

    def _exclude_rows(self, direction: np.ndarray) -> None:
        """Remove from `reduced` the rows whose scores `direction` changes by more than 1."""
        self.record_reduced_passes()
        self.directions.append(direction)
        problem = self.problem
        mask_block = functools.partial(_mask_separated_rows, problem.loss, direction)
        # `direction` refers to the center of `problem`.
        data = problem.with_data(self.reduced.data).map_blocks(
            mask_block, problem.data.output_count
        )
        if data.is_in_memory:
            if not problem.with_data(data).get_block().weights.any():
                self.has_majority_separation = True
                return
            data = data.drop_zero_weight_rows()
        data.cached_statistics = None
        x_statistics = data.get_statistics()[0]
        data.total_weight = x_statistics.weight
        self.reduced = problem.with_data(data).with_shifted_columns()
        self.reduced.cost.record_passes()  # `get_statistics` took one pass.
        is_originally_zero = problem.data.get_statistics()[0].compute_max_deviation(0) == 0
        self.unconstrained[(x_statistics.compute_max_deviation(0) == 0) & ~is_originally_zero] = (
            True
        )
        self.has_majority_separation = (
            not x_statistics.weight
            or len(self.directions) > _MAX_DIRECTIONS
            or bool(separation.find_constant_labels(self.reduced).any())
            or self._involves_too_many_columns()
            or self._is_underdetermined()
        )

    def _involves_too_many_columns(self) -> bool:
        """Return whether separation involves too many columns to be handled by excluding rows."""
        involved_column_count = self.unconstrained.any(axis=1).sum() + len(self.solver_directions)
        column_count = np.count_nonzero(
            self.problem.data.get_statistics()[0].compute_max_deviation(0)
        )
        if self.problem.loss.couples_outputs and self.involved_column_mask.sum() == column_count:
            return True
        if column_count <= _MAX_UNCHECKED_COLUMN_COUNT or 2 * involved_column_count <= column_count:
            return False
        return not self._has_estimable_fixed_effects()

    def _has_estimable_fixed_effects(self) -> bool:
        """Return whether any number of separated levels of the ID columns of X can be excluded.

        An ID column is a high-cardinality categorical column. A panel with a covariate qualifies.
        With long-tailed IDs the maximum-likelihood logit overfits, so they require `is_unpenalized`
        or a log link, whose fixed effects cancel in the conditional likelihood. Their limit is
        `_MAX_ID_COLUMNS` if X has a numeric column, and 1 otherwise.
        """
        x_statistics = self.problem.data.get_statistics()[0]
        is_indicator = (x_statistics.low == 0) & np.isclose(
            x_statistics.variance,
            x_statistics.mean * (x_statistics.high - x_statistics.mean),
            1e-6,
            0,
        )
        is_numeric = ~is_indicator & (x_statistics.variance > 0) & ~self.unconstrained.any(axis=1)
        has_single_sign = (x_statistics.low == 0) != (x_statistics.high == 0)
        column_densities = (
            x_statistics.mean[has_single_sign] / x_statistics.compute_rms(0)[has_single_sign]
        ) ** 2
        is_id_level = column_densities < _MAX_ID_LEVEL_DENSITY
        id_column_count = math.ceil(column_densities[is_id_level].sum() - _DENSITY_SUM_TOLERANCE)
        loss = self.problem.loss
        if loss.couples_outputs:
            return False
        max_id_column_count = _MAX_ID_COLUMNS if is_numeric.any() else 1
        if (loss.link == "log" or self.is_unpenalized) and id_column_count <= max_id_column_count:
            return True
        return (
            bool(is_numeric.any() or not is_id_level.all())
            and 0 < id_column_count <= _MAX_PANEL_ID_COLUMNS
            and _is_panel(column_densities, separation.count_effective_rows(self.problem))
        )

    def _is_underdetermined(self) -> bool:
        """Return whether `reduced` has too few rows for its number of non-constant columns."""
        data = self.reduced.data
        column_count = np.count_nonzero(data.get_statistics()[0].variance)
        if column_count <= _MAX_UNCHECKED_COLUMN_COUNT:
            return False
        max_columns_per_row = 1 if self._has_estimable_fixed_effects() else _MAX_COLUMNS_PER_ROW
        return bool(
            column_count > max_columns_per_row * separation.count_effective_rows(self.reduced)
        )


def _is_panel(column_densities: np.ndarray, row_count: float) -> bool:
    """Return whether one ID column has most of its `row_count` rows in levels of a typical size.

    Under Zipf's law, most rows are instead in levels that are far larger than the median level.
    `column_densities` has each column's fraction of nonzero rows. So that the result is the same
    for every storage, an ID column is any range of columns whose densities sum to 1.
    """
    median_density = np.median(column_densities[column_densities < _MAX_ID_LEVEL_DENSITY])
    if median_density * row_count < _MIN_MEDIAN_LEVEL_ROWS:
        return False
    is_typical = column_densities <= _MAX_TYPICAL_SIZE_RATIO * median_density
    density_sums = np.cumulative_sum(column_densities, include_initial=True)
    typical_sums = np.cumulative_sum(column_densities * is_typical, include_initial=True)
    range_end_sums = np.interp(density_sums + 1, density_sums, typical_sums)
    return bool((range_end_sums - typical_sums).max() >= _MIN_TYPICAL_ROW_FRACTION)


def _compute_score_changes(block: BlockOperations, loss: Loss, direction: np.ndarray) -> np.ndarray:
    """Return the change in each score of `block` along `direction`.

    If `loss` is the softmax, each change is relative to the score of the row's target class.
    """
    score_changes = block.matvec(direction).reshape(block.row_count, -1)
    if loss.couples_outputs:
        score_changes -= np.take_along_axis(score_changes, block.targets.astype(np.intp), axis=1)
    return score_changes


def _compute_max_score_changes(
    block: BlockOperations, loss: Loss, direction: np.ndarray
) -> list[tuple[float, float]]:
    """Return the maximum favorable and adverse score changes of `block` along `direction`.

    A change is favorable (loss-decreasing) if it has the sign from `get_recession_signs`, and
    adverse otherwise.
    """
    score_changes = _compute_score_changes(block, loss, direction)
    score_changes *= separation.find_active_scores(block, score_changes.shape[1])
    favorable_changes = score_changes * separation.get_recession_signs(
        block, loss, score_changes.shape[1]
    )
    max_adverse_change = abs(score_changes).max(where=favorable_changes <= 0, initial=0)
    return [(float(favorable_changes.max(initial=0)), float(max_adverse_change))]


def _mask_separated_rows(
    loss: Loss, direction: np.ndarray, block: BlockOperations
) -> BlockOperations:
    """Return `block` with a weight of 0 for each row that `direction` separates."""
    is_separated = abs(_compute_score_changes(block, loss, direction)) > 1
    if not loss.couples_outputs:
        return _apply_row_mask(block, ~is_separated[:, 0])
    block = separation.saturate_scores(block, -1.0 * is_separated)
    active_class_counts = separation.find_active_scores(block, is_separated.shape[1]).sum(axis=1)
    return _apply_row_mask(block, active_class_counts > 1)


def _mask_unseparated_rows(
    loss: Loss, directions: list[np.ndarray], block: BlockOperations
) -> BlockOperations:
    """Return `block` with a weight of 0 for each row that none of `directions` separates."""
    is_separated = np.zeros(block.row_count, bool)
    for direction in directions:
        is_separated |= (abs(_compute_score_changes(block, loss, direction)) > 1).any(1)
    return _apply_row_mask(block, is_separated)


def _apply_row_mask(block: BlockOperations, row_mask: np.ndarray) -> BlockOperations:
    """Return `block` with a weight of 0 for each row at which `row_mask` is false."""
    return block.with_weights(block.weights * row_mask)
