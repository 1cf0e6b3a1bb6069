"""The fit of separated data: exact estimates if identified, and weakly penalized ones otherwise.

Each independent output is treated separately. Where separation involves most columns, an output is
fitted to all rows with the weak penalty on every column.
"""

import math
from dataclasses import replace

import numpy as np

from fastgd.data.base_levels import (
    BaseLevelTransform,
    find_reference_feature_indices,
    find_reference_indices,
)
from fastgd.data.dataset import Dataset
from fastgd.objective.problem import Problem
from fastgd.result import Result
from fastgd.settings import Settings
from fastgd.solvers.batch import separation
from fastgd.solvers.batch.separated_rows import SeparatedRows
from fastgd.solvers.batch.sequence import Subproblem, has_independent_outputs, make_output_problem
from fastgd.solvers.batch.unidentified import Basis, find_basis, fit_unidentified_parameters
from fastgd.solvers.setup import find_columns_at_bounds, find_unpenalized_features, restore_columns

_MAX_UNPENALIZED_STEPS = 6  # The step limit with `l2=0` on a problem that has no optimum.
_MAX_REDUCED_STEPS = 1000  # A reduced problem that needs more steps is treated as unbounded.
_UNPENALIZED_FACTOR = (
    1e-6  # Multiplies the weak penalty with `l2=0`, so that parameters are finite.
)
_REFERENCE_LEVEL_PENALTY_SCALE = (
    1e6  # A `penalty_scale` that fixes a reference level's coefficient at 0.
)
_ROUNDING_TOLERANCE = 1e-13  # A smaller fraction of a direction's largest entry counts as 0.


class SeparatedFit:
    """The state of a fit to separated data.

    Solve `get_subproblems()` until no solver finds a new direction, then call `complete_result`.
    """

    def __init__(self, problem: Problem, data: Dataset, settings: Settings) -> None:
        """Initialize the fit. `data` has all user columns, including any that `problem` omits."""
        self.problem = problem
        self.data = data
        self.settings = settings
        self.is_split = has_independent_outputs(problem)
        output_problems = [problem]
        if self.is_split:
            output_problems = [
                make_output_problem(problem, output_index)
                for output_index in range(data.output_count)
            ]
        self.outputs = [
            SeparatedRows(output_problem, settings.l2 is not None)
            for output_problem in output_problems
        ]
        self.l2, penalty_scale = separation.compute_weak_penalty(problem)
        self.scale = restore_columns(problem, penalty_scale - 1) + 1
        self.requested_reference_levels = find_reference_indices(data.schema, settings.base)
        self.reference_feature_indices = find_reference_feature_indices(
            data.schema, self.requested_reference_levels
        )
        # `full_penalty_scale` is the `penalty_scale` when the weak penalty applies to all columns.
        self.full_penalty_scale = self.scale.copy()
        self.full_penalty_scale[self.reference_feature_indices] *= _REFERENCE_LEVEL_PENALTY_SCALE
        # Column indices for warnings, set by `complete_result`.
        self.separated_column_indices = np.empty(0, np.intp)

    @property
    def majority_output_indices(self) -> list[int]:
        """The indices of the outputs in which separation involves most columns."""
        return [
            output_index
            for output_index, separated_rows in enumerate(self.outputs)
            if separated_rows.has_majority_separation
        ]

    def get_subproblems(self) -> list[Subproblem]:
        """Return the problem to solve next for each independent output."""
        return [self._get_subproblem(separated_rows) for separated_rows in self.outputs]

    def add_direction(self, direction: np.ndarray) -> bool:
        """Exclude the rows that `direction` separates. Return whether a subproblem has changed."""
        has_changed = False
        for output_index, separated_rows in enumerate(self.outputs):
            output_direction = self._select_output(direction, output_index)
            if output_direction.any() and not separated_rows.has_majority_separation:
                separated_rows.add_direction(output_direction.copy())
                has_changed = True
        return has_changed

    def complete_result(self, result: Result) -> None:
        """Convert `result`, the solution of the subproblems, in place to the model of all rows."""
        parameter_stack = np.concatenate([result.coef, [result.intercept]])[None]
        if result.path is not None:
            is_solution_last_in_path = np.array_equal(result.path[-1], parameter_stack[0])
            parameter_stack = np.concatenate([result.path, parameter_stack])
        is_separated = np.zeros(self.data.column_count, bool)
        is_reference = np.ones(self.data.column_count, bool)
        objective = 0.0
        for output_index, separated_rows in enumerate(self.outputs):
            output_parameter_stack = self._select_output(parameter_stack, output_index)
            is_separated_in_output, is_reference_in_output, output_objective = (
                self._finalize_output_parameters(separated_rows, output_parameter_stack)
            )
            is_separated |= is_separated_in_output
            is_reference &= is_reference_in_output
            objective += output_objective
            separated_rows.record_reduced_passes()
            if self.is_split:
                self.problem.cost.add_subproblem_cost(separated_rows.problem.cost)

        parameters = parameter_stack[-1]
        result.coef = parameters[:-1].copy()
        result.intercept = float(parameters[-1]) if parameters.ndim == 1 else parameters[-1].copy()
        if result.history[-1] == result.objective:
            result.history[-1] = objective
        result.objective = objective
        if result.path is not None:
            result.path = parameter_stack[:-1]
            if is_solution_last_in_path:
                result.path[-1] = parameters
        result.base = np.flatnonzero(is_reference) if is_reference.any() else None
        result.at_bounds = find_columns_at_bounds(
            self.problem, self.problem.from_user_parameters(result)
        )
        self.separated_column_indices = np.flatnonzero(is_separated)
        if not self.majority_output_indices:
            result.separated = self.separated_column_indices
            if self.data.output_count == 1:
                directions = self.outputs[0].directions
                result.separating_directions = np.stack(
                    [*map(self.problem.to_user_parameters, directions)]
                )
        if self.settings.l2 is None:
            result.l2 = self.l2
            has_majority_separation = bool(self.majority_output_indices)
            result.penalty_scale = (
                self.full_penalty_scale if has_majority_separation else self.scale * is_separated
            )

    def _select_output(self, output_values: np.ndarray, output_index: int) -> np.ndarray:
        """Return `output_values[..., output_index]`, or all values unless `is_split`."""
        return output_values[..., output_index] if self.is_split else output_values

    def _get_subproblem(self, separated_rows: SeparatedRows) -> Subproblem:
        """Return the next subproblem for the output of `separated_rows`."""
        if not separated_rows.has_majority_separation:
            return Subproblem(
                separated_rows.reduced,
                _MAX_REDUCED_STEPS if separated_rows.directions else math.inf,
            )
        if self.settings.l2 is not None:
            return Subproblem(separated_rows.problem, _MAX_UNPENALIZED_STEPS)
        l2 = self.l2 * self._select_columns(self.full_penalty_scale)[:, None] ** 2
        return Subproblem(
            replace(separated_rows.problem, penalty=replace(separated_rows.problem.penalty, l2=l2))
        )

    def _select_columns(self, column_values: np.ndarray) -> np.ndarray:
        """Return `column_values`, one entry per user column, restricted to `problem`'s columns."""
        for transform in reversed(self.problem.transforms):
            column_values = transform.apply(column_values)
        return column_values

    def _finalize_output_parameters(
        self, separated_rows: SeparatedRows, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Set the reference levels of `points` and fit the unidentified parameters, in place.

        `points` is one output's stack of user parameters, and `points[-1]` is the fitted model.
        Return a mask of the output's separated features, a mask of its reference levels, and its
        objective.
        """
        problem = separated_rows.problem
        final_parameters = points[-1]
        is_reference = np.zeros(self.data.column_count, bool)
        if separated_rows.has_majority_separation:
            if self.settings.l2 is None:
                is_reference[self.reference_feature_indices] = True
                points[:, self.reference_feature_indices] = 0
            w = problem.from_user_parameters((final_parameters[:-1], final_parameters[-1]))
            objective = self._get_subproblem(separated_rows).problem.compute_objectives(w[None])[0]
            return (
                restore_columns(problem, separated_rows.involved_column_mask) > 0,
                is_reference,
                float(objective),
            )

        directions = [
            problem.to_user_parameters(direction) for direction in separated_rows.solver_directions
        ]
        parameter_stack = np.stack([*points, *directions])
        is_reference[self._set_reference_levels(separated_rows, parameter_stack)] = True
        points[:] = parameter_stack[: len(points)]
        w, *directions = (
            problem.from_user_parameters((parameters[:-1], parameters[-1]))
            for parameters in parameter_stack[len(points) - 1 :]
        )
        basis = find_basis(separated_rows, directions, self._select_columns(is_reference))
        is_separated = basis.find_affected_columns(problem)
        l2 = self.l2 * (is_separated * self._select_columns(self.scale)) ** 2
        penalty_factor = 1 if self.settings.l2 is None else _UNPENALIZED_FACTOR
        parameter_change = fit_unidentified_parameters(
            separated_rows, w, basis, penalty_factor * l2
        )
        w = problem.project_to_bounds(w + parameter_change)
        final_parameters[-1] += problem.to_user_parameters(parameter_change)[-1]
        final_parameters[:-1] = problem.to_user_parameters(w)[:-1]
        is_separated = restore_columns(problem, is_separated) > 0
        if (is_separated & ~is_reference)[self.reference_feature_indices].any():
            is_separated, is_reference = self._set_separated_reference_levels(
                separated_rows, points, basis
            )
        objective = problem.compute_mean_losses(w[None])[0]
        if self.settings.l2 is None:
            objective += (
                self.l2 / 2 * np.sum((final_parameters[:-1].T * self.scale * is_separated) ** 2)
            )
        return is_separated, is_reference & ~is_separated, float(objective)

    def _set_reference_levels(
        self,
        separated_rows: SeparatedRows,
        points: np.ndarray,
        should_allow_separated: bool = False,
    ) -> np.ndarray:
        """Set the reference levels of `points` in place, and return their feature indices.

        If `should_allow_separated` is true, a level in `settings.base` is used even if it is
        separated, and the scores of the separated rows are also preserved.
        """
        schema = self.data.schema
        if not (schema and schema.has_levels):
            return np.empty(0, np.intp)
        is_separated = restore_columns(self.problem, separated_rows.unconstrained.any(axis=1)) > 0
        reference_indices = {
            column_name: level_index
            for (column_name, level_index), feature_index in zip(
                self.requested_reference_levels.items(), self.reference_feature_indices, strict=True
            )
            if should_allow_separated or not is_separated[feature_index]
        }
        level_frequencies = separated_rows.reduced.data.get_statistics()[0].mean
        if should_allow_separated:
            full_frequencies = self.problem.data.get_statistics()[0].mean
            level_frequencies = np.where(level_frequencies > 0, level_frequencies, full_frequencies)
        is_unpenalized = find_unpenalized_features(self.data, self.settings)
        return BaseLevelTransform(
            schema,
            points.swapaxes(0, 1),
            np.append(is_unpenalized, self.settings.intercept),
            restore_columns(self.problem, level_frequencies),
            reference_indices,
            is_separated,
        ).apply_reference_levels()

    def _set_separated_reference_levels(
        self, separated_rows: SeparatedRows, points: np.ndarray, basis: Basis
    ) -> tuple[np.ndarray, np.ndarray]:
        """Set the reference levels of `points` to `settings.base` in place, preserving scores.

        Returns:
            Masks of the separated features, which include the contrasts with a separated
            reference level, and of the reference levels.
        """
        problem = separated_rows.problem
        # A random combination of `basis` is nonzero at every feature without a finite estimate.
        random_direction = basis.matrix @ np.random.default_rng(0).uniform(1, 2, len(basis.pivots))
        parameter_stack = np.stack(
            [*points, problem.to_user_parameters(random_direction.reshape(problem.shape))]
        )
        is_reference = np.zeros(self.data.column_count, bool)
        is_reference[
            self._set_reference_levels(separated_rows, parameter_stack, should_allow_separated=True)
        ] = True
        points[:] = parameter_stack[:-1]
        coefficient_changes = (
            abs(parameter_stack[-1, :-1]).reshape(len(is_reference), -1).max(axis=1)
        )
        return coefficient_changes > _ROUNDING_TOLERANCE * coefficient_changes.max(), is_reference
