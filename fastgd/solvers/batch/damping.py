"""Adaptive damping of a Newton method's Hessian (Levenberg, 1944; Marquardt, 1963).

The strength increases tenfold after a step that the line search shortened to under
`MIN_STEP_LENGTH`, and decreases tenfold after a full step, until it is set to 0.
"""

import math

import numpy as np

from fastgd.objective.constant_model import compute_target_scale
from fastgd.objective.hessian import Damping
from fastgd.objective.problem import Problem
from fastgd.solvers.certificate import Certificate

MIN_STEP_LENGTH = 0.1  # After a shorter step, the quadratic model is considered to have failed.
_INITIAL_RELATIVE_STRENGTH = 1e-2  # The initial strength, as a fraction of the objective.
_MIN_RELATIVE_STRENGTH = 1e-12  # A strength below this fraction of the objective is set to 0.
_STRENGTH_FACTOR = 10
# At residual 0, damping adds the curvature of a piecewise loss's quadratic segment divided by this.
_BREAKPOINT_CURVATURE_DIVISOR = 10


class DampingSchedule:
    """Adapts `current_damping`, the damping of the next Hessian."""

    def __init__(self, problem: Problem, certificate: Certificate) -> None:
        self.problem = problem
        self.certificate = certificate
        self.reset_damping()

    def reset_damping(self) -> None:
        """Restore the initial state: no damping, and no limit on its initial strength."""
        self.current_damping = Damping()
        self.max_initial_strength = math.inf

    def increase_damping(self, objective: float, max_initial_fraction: float = math.inf) -> None:
        """Increase the damping strength, initially to at most `max_initial_fraction * objective`.

        A quadratic loss is never damped.
        """
        if self.problem.loss.quadratic:
            return
        initial_fraction = min(max_initial_fraction, _INITIAL_RELATIVE_STRENGTH)
        initial_strength = min(
            initial_fraction * self.certificate.get_gap_scale(objective), self.max_initial_strength
        )
        self._set_damping_strength(
            max(_STRENGTH_FACTOR * self.current_damping.strength, initial_strength)
        )

    def decrease_damping(self, objective: float) -> None:
        """Divide the damping strength by `_STRENGTH_FACTOR`.

        A result of at most `_MIN_RELATIVE_STRENGTH * objective` is set to 0.
        """
        strength = self.current_damping.strength / _STRENGTH_FACTOR
        min_strength = _MIN_RELATIVE_STRENGTH * self.certificate.get_gap_scale(objective)
        self._set_damping_strength(strength if strength > min_strength else 0.0)

    def disable_damping(self) -> None:
        """Set the strength to 0 after damped steps converge, and lower `max_initial_strength`."""
        self.max_initial_strength = (
            self.current_damping.strength / _STRENGTH_FACTOR or self.max_initial_strength
        )
        self.current_damping = Damping()

    def _set_damping_strength(self, strength: float) -> None:
        self.current_damping = (
            Damping(strength, self._compute_damping_scale(strength)) if strength else Damping()
        )

    def _compute_damping_scale(self, strength: float) -> float:
        """Return `Damping.scale` for `strength`.

        Under a piecewise loss, this scale makes the damping term equal the curvature of a barrier
        function at the breakpoint.
        """
        loss = self.problem.loss
        if piecewise_loss := loss.convert_to_piecewise():
            return math.sqrt(_BREAKPOINT_CURVATURE_DIVISOR * strength * piecewise_loss.width)
        if loss.classifies or loss.link != "identity":
            return 1.0
        return float(np.mean(compute_target_scale(self.problem))) or 1.0
