"""FTRL-Proximal (McMahan et al., 2013): the default learner for sparse rows with many columns.

After `t` rows, each coefficient minimizes a separable quadratic plus the penalties of all `t` rows:

    w = soft_threshold(z, t l1) / (sigma + t l2)

A row whose gradient in that coefficient is `g` then sets

    n += g^2;  sigma' = s (beta s + sqrt(n)) / alpha;  z += (sigma' - sigma) w - g

where `s` is the column's maximum magnitude so far, and the learning rate `alpha` is divided by the
root mean square norm of the rows scaled by `s` (Ross, Mineiro and Langford, 2013). The state holds
`sigma / s`, so an increase of `s` shrinks the column's coefficient in proportion.
"""

import numpy as np

from fastgd.data.block import Block
from fastgd.jit.dispatch import CachedKernel
from fastgd.kernels.online import ftrl as kernels
from fastgd.kernels.online.ftrl import FIELD_COUNT, SIGMA_FIELD, Z_FIELD
from fastgd.kernels.online.interpolation import ScoreInterpolation
from fastgd.kernels.online.running_sums import FIRST_CROSS_FIELD
from fastgd.objective.parameter_space import ParameterSpace
from fastgd.settings import Settings
from fastgd.solvers.online.kernel_inputs import KernelInputs
from fastgd.solvers.online.learner import Learner
from fastgd.solvers.online.penalty_table import make_penalty_table

# Up to this buffer size, the chunk's entry count is the bound on the row length, without a scan.
_MAX_UNSCANNED_SIZE = 2**16


class FtrlLearner(Learner):
    """Takes one FTRL-Proximal step for each sparse row."""

    name = "online_ftrl"
    extra_field_count = FIELD_COUNT

    def __init__(self, space: ParameterSpace, settings: Settings) -> None:
        super().__init__(space, settings, is_sparse=True, should_validate=True)
        penalty = space.penalty
        has_per_column_penalty = any(
            map(np.ndim, (penalty.l1, penalty.l2, penalty.low, penalty.high))
        )
        column_table = self.statistics.sums.column_table
        self.state = kernels.FtrlState(
            parameters=self.get_parameter_view(column_table),
            counters=np.zeros(1, kernels.FTRL_COUNTERS),
            column_table=column_table,
            target_table=self.statistics.target_table,
            penalties=make_penalty_table(
                penalty, self.column_count if has_per_column_penalty else 1
            ),
            lipschitz=space.loss.lipschitz,
            has_intercept=space.has_intercept,
            is_penalized=self.is_penalized,
        )
        self.state_arrays["counters"] = self.state.counters.view(float)
        self._row_coefficients = np.empty((self.output_count, 0))
        self._run_steps = CachedKernel(kernels.run_ftrl_steps)
        self._write_parameters = CachedKernel(kernels.write_parameters)

    def get_row_order(self, block: Block) -> np.ndarray:
        is_small_chunk = len(block.X.indices) * self.output_count <= _MAX_UNSCANNED_SIZE
        max_row_length = len(block.X.indices) if is_small_chunk else np.diff(block.X.indptr).max()
        if self._row_coefficients.shape[1] < max_row_length:
            self._row_coefficients = np.empty((self.output_count, max_row_length))
        return super().get_row_order(block)

    def process_rows(
        self, inputs: KernelInputs, row_order: np.ndarray, interpolation: ScoreInterpolation
    ) -> float:
        return self._run_steps.call(
            inputs.storage_key,
            self.state,
            inputs.samples.X,
            inputs.targets,
            row_order,
            self.packed_loss,
            self.tile,
            interpolation,
            self.weight_scale,
            self._row_coefficients,
        )

    def get_iterate(self) -> np.ndarray:
        w = np.zeros(self.space.shape)
        self._write_parameters.call(
            None, self.state, np.arange(self.column_count, dtype=np.int32), w
        )
        return w

    def gather_iterate(self, column_indices: np.ndarray) -> np.ndarray:
        w = np.empty((len(column_indices) + 1, *self.output_shape))
        self._write_parameters.call(None, self.state, column_indices, w)
        return w

    def set_column_penalties(self, column_indices: list[int], penalty_values: np.ndarray) -> None:
        super().set_column_penalties(column_indices, penalty_values)
        if self.state.penalties.shape[1] > 1:
            self.state.penalties[:, column_indices] = penalty_values[:, None]

    def shift_parameters(self, parameter_change: np.ndarray) -> None:
        parameters = self.state.parameters[-len(parameter_change) :]
        sigma = np.where(parameters[..., SIGMA_FIELD] > 0, parameters[..., SIGMA_FIELD], 1.0)
        parameters[..., Z_FIELD] += sigma * parameter_change.reshape(sigma.shape)

    def get_parameter_view(self, column_table: np.ndarray) -> np.ndarray:
        """Return the extra fields of `column_table` as a view shaped like `state.parameters`."""
        extra_fields = column_table[
            : self.column_count + 1, FIRST_CROSS_FIELD + self.output_count :
        ]
        return extra_fields.reshape(-1, self.output_count, FIELD_COUNT)
