"""A primal-dual interior-point method for piecewise losses (Mehrotra, 1992).

Each row's loss, and each L1 term, is a maximum over a dual variable `a`:

    max over low <= a <= high of  a*r - width*a^2/2,    r = its score minus its target

Each bound on `a` has a slack and a multiplier, whose product the steps reduce to 0. A step needs
the exact Hessian of `sum(h * r^2) / 2`, but a few dozen steps suffice even on degenerate data.
With many levels of categories, conjugate gradients solve for the steps.

A few terms often reach a bound at a much shorter step length than the others. The step is then
extended, and those terms are projected back into the interior (compare Chan, Golub and Mulet,
1999). That reduces the number of steps to a third.
"""

import math

import numpy as np

from fastgd.kernels.quadratic.interior_point import (
    BOUNDARY_FRACTION,
    PrimalDual,
    compute_max_step_length,
    project_step,
)
from fastgd.linalg.conjugate_gradient import has_categories
from fastgd.objective.problem import Problem
from fastgd.solvers.batch import base
from fastgd.solvers.batch.costs import MAX_HESSIAN_ORDER, Costs
from fastgd.solvers.batch.piecewise_terms import DUAL_FORCING, PRIMAL_FORCING, PiecewiseTerms
from fastgd.solvers.certificate import Certificate
from fastgd.solvers.driver import Iterates

_MAX_STEPS = 150
_MAX_CENTERING = 0.2  # The maximum ratio of the target complementarity to the current one.
# A longer step is not extended, which would only increase the dual infeasibility.
_MAX_EXTENDABLE_LENGTH = 0.5
_CLIPPED_FRACTION = 0.3  # An extended step retains this fraction of each slack and multiplier.
# An extended step's complementarity may exceed a shorter step's by this fraction of the current.
_MAX_COMPLEMENTARITY_INCREASE = 0.3
# Hinge parameters are enlarged by this fraction of `tol`, and the objective by at most twice that.
_MARGIN_TOL_FRACTION = 1 / 20
# An iterate replaces `best_u` if it exceeds `best_objective` by at most the sum of these
# fractions of the absolute tolerance and of the objective.
_TIE_TOL_FRACTION = 0.01
_OBJECTIVE_ROUNDING = 1e-15
_MAX_VANISHING_RATIO = 0.95  # A coefficient that a step shrinks less is not converging to 0.
# The solver has stalled if the complementarity is below this fraction of the absolute tolerance.
_MIN_COMPLEMENTARITY = 1e-9
_MAX_HESSIAN_PASSES = 20  # If a Hessian costs more, categorical data uses conjugate gradients.


def uses_iterative_solver(problem: Problem) -> bool:
    """Return whether `InteriorPoint` starts with conjugate gradients instead of a factorization."""
    is_hessian_expensive = Costs(problem).estimate_hessian_cost() > _MAX_HESSIAN_PASSES
    return is_hessian_expensive and has_categories(problem.data)


class InteriorPoint(base.BatchSolver):
    """Mehrotra's predictor-corrector method, on the scaled parameters `u = w / problem.scale`."""

    name = "interior-point"

    @staticmethod
    def get_unsupported_reason(problem: Problem) -> str | None:
        """Return the first requirement of this solver that `problem` fails, or None."""
        return base.find_failed_requirement(
            base.require_piecewise_loss(problem),
            base.require_elastic_net(problem),
            base.require_in_memory(problem),
            (not problem.penalty.bounded, "coefficients without bounds"),
            (
                problem.data.column_count < MAX_HESSIAN_ORDER or has_categories(problem.data),
                f"fewer than {MAX_HESSIAN_ORDER:,} columns, or categorical ones",
            ),
        )

    def __init__(self, problem: Problem, initial_w: np.ndarray, certificate: Certificate) -> None:
        super().__init__(problem, initial_w, certificate)
        terms = PiecewiseTerms(problem, uses_iterative_solver(problem))
        self.terms = terms
        u = np.divide(initial_w, problem.scale, np.zeros(len(initial_w)), where=problem.scale > 0)
        self.best_objective = terms.compute_objective(u)
        self.best_u = u
        self.step_count = 0
        self.iterate = terms.make_centered_iterate(u)
        self.previous_iterate = self.iterate
        self.complementarity = self._apply_step(self.iterate, 0.0, 0.0)[0]
        self.initial_objective = self.best_objective
        self.forcing_term = PRIMAL_FORCING
        # `margin_factor` moves support vectors outside the margin, so that rounding adds no loss.
        is_hinge = terms.loss.margin and problem.loss.kinked and not np.any(terms.offset)
        self.margin_factor = 1 + is_hinge * certificate.tol * _MARGIN_TOL_FRACTION

    def step(self) -> Iterates:
        """Take a predictor-corrector step, unless the duality gap is within `certificate.tol`.

        The gap is computed only if `complementarity` is within the absolute tolerance.
        """
        terms = self.terms
        iterate = self.iterate
        certificate = self.certificate
        self.step_count += 1
        terms.update_linear_solver()
        upper_ratio = iterate.upper_multiplier / iterate.upper_slack
        lower_ratio = iterate.lower_multiplier / iterate.lower_slack
        curvature = 1 / (terms.smoothing_widths + upper_ratio + lower_ratio)
        absolute_tol = certificate.get_absolute_tol(self.best_objective)
        gap = certificate.to_relative_gap(math.inf, self.best_objective)
        if self.complementarity <= absolute_tol and gap > certificate.tol:
            row_duals = terms.sum_by_row(self._compute_feasible_dual(curvature))
            best_w = self.problem.scale * self.best_u
            gap = certificate.compute_dual_point_gap(best_w, self.best_objective, row_duals)
            # If `gap` is too large, the cause is dual infeasibility from inexact steps, or rounding
            # error in the residuals from long steps. Correct both.
            self.forcing_term = DUAL_FORCING
            iterate.residual[:] = terms.compute_scores(iterate.u) - terms.term_targets
        if gap > certificate.tol:
            step = self._compute_corrected_step(curvature, upper_ratio, lower_ratio)
            self.complementarity, self.iterate = self._search_step_length(step)
            self.previous_iterate = iterate
            self._update_best_point(absolute_tol)
        can_progress = _MIN_COMPLEMENTARITY * absolute_tol < self.complementarity < math.inf
        is_stalled = self.step_count >= _MAX_STEPS or not can_progress
        best_w = self.problem.scale * self.best_u
        return base.make_iterates(best_w, self.best_objective, gap, is_stalled)

    def _update_best_point(self, absolute_tol: float) -> None:
        """Replace `best_u` by the iterate's parameters, if they do not increase the objective.

        An increase of up to `_TIE_TOL_FRACTION * absolute_tol` counts as a tie, and is accepted.
        """
        u = self._zero_vanishing_coefficients() * self.margin_factor
        objective = self.terms.compute_objective(u)
        tie_margin = _TIE_TOL_FRACTION * absolute_tol
        if objective <= self.best_objective * (1 + _OBJECTIVE_ROUNDING) + tie_margin:
            self.best_objective = objective
            self.best_u = u

    def _compute_corrected_step(
        self, curvature: np.ndarray, upper_ratio: np.ndarray, lower_ratio: np.ndarray
    ) -> PrimalDual:
        """Compute the affine-scaling predictor step, and return the centering corrector step.

        `upper_ratio` and `lower_ratio` are the multipliers divided by their slacks.
        """
        terms = self.terms
        iterate = self.iterate
        dual_variables = terms.compute_dual(iterate)
        solve_system = terms.make_linear_solver(curvature, self.forcing_term)
        multiplier_difference = iterate.residual - terms.smoothing_widths * dual_variables

        def compute_direction(
            upper_target: np.ndarray | float, lower_target: np.ndarray | float
        ) -> PrimalDual:
            """Return the Newton step toward `upper_target` and `lower_target`.

            Each is a target product of slack and multiplier, divided by the slack.
            """
            infeasibility = multiplier_difference - upper_target + lower_target
            u_step = terms.compute_parameter_step(
                solve_system, iterate.u, dual_variables + curvature * infeasibility
            )
            score_step = terms.compute_scores(u_step)
            dual_step = curvature * (score_step + infeasibility)
            upper_step = upper_target + upper_ratio * dual_step - iterate.upper_multiplier
            lower_step = lower_target - lower_ratio * dual_step - iterate.lower_multiplier
            return PrimalDual(u_step, score_step, -dual_step, dual_step, upper_step, lower_step)

        affine_step = compute_direction(0.0, 0.0)
        affine_length = min(compute_max_step_length(iterate, affine_step), 1.0)
        affine_complementarity, _ = self._apply_step(affine_step, affine_length, 0.0)
        centering_parameter = min(
            (affine_complementarity / self.complementarity) ** 3, _MAX_CENTERING
        )
        target_product = (
            centering_parameter
            * self.complementarity
            / (2 * len(terms.term_weights) * terms.term_weights)
        )
        return compute_direction(
            (target_product - affine_step.upper_slack * affine_step.upper_multiplier)
            / iterate.upper_slack,
            (target_product - affine_step.lower_slack * affine_step.lower_multiplier)
            / iterate.lower_slack,
        )

    def _search_step_length(self, step: PrimalDual) -> tuple[float, PrimalDual]:
        """Return the complementarity and the iterate after `step`, at the selected step length.

        The maximum step length that preserves strict feasibility is doubled while the
        complementarity is at most `min_complementarity + max_increase`.
        """
        step_length = min(BOUNDARY_FRACTION * compute_max_step_length(self.iterate, step), 1.0)
        complementarity, iterate = self._apply_step(step, step_length, 0.0)
        min_complementarity = complementarity
        max_step_length = 1.0 if step_length < _MAX_EXTENDABLE_LENGTH else step_length
        max_increase = _MAX_COMPLEMENTARITY_INCREASE * self.complementarity
        while 0 < step_length < max_step_length:
            step_length = min(2 * step_length, 1.0)
            trial_complementarity, trial_iterate = self._apply_step(
                step, step_length, _CLIPPED_FRACTION
            )
            if not trial_complementarity <= min_complementarity + max_increase:
                break
            complementarity = trial_complementarity
            iterate = trial_iterate
            min_complementarity = min(min_complementarity, complementarity)
        return complementarity, iterate

    def _apply_step(
        self, step: PrimalDual, step_length: float, min_retained_fraction: float
    ) -> tuple[float, PrimalDual]:
        """Return the complementarity and the iterate at `iterate + step_length * step`.

        Each slack and multiplier retains at least `min_retained_fraction` of its current value.
        """
        new_iterate = PrimalDual(*map(np.empty_like, self.iterate))
        complementarity = project_step(
            self.iterate,
            step,
            step_length,
            min_retained_fraction,
            self.terms.term_weights,
            new_iterate,
        )
        return np.float64(complementarity), new_iterate

    def _compute_feasible_dual(self, curvature: np.ndarray) -> np.ndarray:
        """Return the dual variables, corrected so that the gradient of the Lagrangian is 0."""
        terms = self.terms
        u = self.iterate.u
        dual_variables = terms.compute_dual(self.iterate)
        for solve_system, step_curvature in terms.generate_correction_solvers(curvature):
            u_step = terms.compute_parameter_step(solve_system, u, dual_variables)
            u = u + u_step
            dual_variables = dual_variables + step_curvature * terms.compute_scores(u_step)
        return dual_variables

    def _zero_vanishing_coefficients(self) -> np.ndarray:
        """Return a copy of `iterate.u`, with 0 for the coefficients that converge to 0.

        A coefficient converges to 0 if both its magnitude and the multiplier-to-slack ratio of its
        L1 term have decreased since `previous_iterate`.
        """
        terms = self.terms
        u = self.iterate.u.copy()
        if not len(terms.l1_indices):
            return u
        l1_term_slice = slice(terms.row_term_count, None)
        previous_ratio, current_ratio = (
            np.maximum(
                iterate.upper_multiplier[l1_term_slice], iterate.lower_multiplier[l1_term_slice]
            )
            / np.minimum(iterate.upper_slack[l1_term_slice], iterate.lower_slack[l1_term_slice])
            for iterate in (self.previous_iterate, self.iterate)
        )
        is_shrinking = abs(u) < _MAX_VANISHING_RATIO * abs(self.previous_iterate.u)
        is_vanishing = is_shrinking[terms.l1_indices] & (current_ratio < previous_ratio)
        u[terms.l1_indices[is_vanishing]] = 0
        return u
