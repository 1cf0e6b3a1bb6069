"""Generate the loop of an optimizer's steps on a traced loss.

With tables, plain SGD applies L2 exactly by scaling a multiplier, as in `deferred_steps`.
"""

import functools

from fastgd.autodiff.graph import Node, Operation, Shape
from fastgd.autodiff.indexing import reduce_node
from fastgd.autodiff.kernel_writer import GeneratedKernel
from fastgd.autodiff.row_loops import CACHED_KERNEL_COUNT, generate_with_best_tiling
from fastgd.autodiff.tables import Table
from fastgd.autodiff.updates import StepOptions, UpdateMethod, UpdateWriter
from fastgd.kernels.stochastic.deferred_steps import MIN_MULTIPLIER

_ARGUMENT_NAMES = "row_indices", "state", "learning_rates", "batch_size", "sign", "buffers"


class _StepWriter(UpdateWriter):
    """Writes the kernel of `generate_step_kernel`."""

    def write_kernel(self) -> tuple[GeneratedKernel, int]:
        """Return the kernel and its estimated cost."""
        self.write_lines(
            "counters = state.counters[0]",
            "t = counters.update_count",
            "multiplier = counters.multiplier",
            "loss_sum = 0.0",
        )
        batch_size = "1" if self.options.is_single_row else "batch_size"
        with self.open_block(f"for step_index in range(-(-len(row_indices) // {batch_size}))"):
            self.write_lines(
                "learning_rate = get_clamped_element(learning_rates, step_index)",
                f"start = step_index * {batch_size}",
                "stop = start + 1"
                if self.options.is_single_row
                else "stop = min(start + batch_size, len(row_indices))",
            )
            if self.options.has_multiplier:
                self._write_multiplier_update()
            self._write_batch()
            self.write_lines("t += 1")
            self.write_updates("sign * batch_loss / (stop - start)")
            if self.options.has_multiplier:
                self.write_lines("multiplier = next_multiplier")
        self.write_lines(
            "counters.update_count = t", "counters.multiplier = multiplier", "return loss_sum"
        )
        return self.make_kernel(_ARGUMENT_NAMES), self.cost

    def _write_multiplier_update(self) -> None:
        """Write the code that applies L2 to `next_multiplier`, and prevents its underflow."""
        self.write_lines(f"decay_factor = (1 - learning_rate * state.l2) or {MIN_MULTIPLIER}")
        with self.open_block(f"if abs(multiplier * decay_factor) < {MIN_MULTIPLIER}"):
            with self.open_block("for parameter_index in range(len(w))"):
                self.write_lines("disable_loop_unrolling()", "w[parameter_index] *= multiplier")
            self.write_lines("multiplier = 1.0")
        self.write_lines(
            "next_multiplier = multiplier * decay_factor", "learning_rate /= next_multiplier"
        )

    def _write_batch(self) -> None:
        """Write the code that accumulates a batch's loss and gradient, and stops on divergence."""
        is_in_place = self.options.method is UpdateMethod.IN_PLACE
        self.write_lines(
            "seed = -sign * learning_rate" if is_in_place else "seed = sign / (stop - start)",
            "batch_loss = 0.0",
        )
        self.write_gradient_reset()
        if self.options.is_single_row:
            self.write_row_selection("start")
            self._write_values(is_in_place)
            self._write_divergence_test()
            self.write_terms()
        else:
            with self.open_row_loop("start", "stop"):
                self._write_values(is_in_place)
                self.write_terms()
            self._write_divergence_test()

    def _write_values(self, is_in_place: bool) -> None:
        """Write the code that computes the loss and the gradient's terms for a row or tile."""
        loss = reduce_node(self.mask_padding(self.output), [0], Operation.SCATTER_ADD)
        term_values = [term.values for term in self.terms]
        self.plan_buffers([loss, *term_values])
        if is_in_place:  # Every parameter must be read before any is updated.
            self.buffered_nodes.update(filter(self._reads_parameters, term_values))
        self.write_nodes([loss, *term_values])
        self.write_lines(f"batch_loss += {self.scalar_names[loss]}")

    def _reads_parameters(self, node: Node) -> bool:
        """Return whether evaluating `node` loads parameters, instead of buffers and scalars."""
        if node in self.buffered_nodes or not node.shape:
            return False
        return node.operation is Operation.PARAMETER or any(
            map(self._reads_parameters, node.inputs)
        )

    def _write_divergence_test(self) -> None:
        self.write_lines("loss_sum += batch_loss")
        with self.open_block("if not math.isfinite(loss_sum)"):
            self.write_lines("break")


@functools.lru_cache(maxsize=CACHED_KERNEL_COUNT)
def generate_step_kernel(
    loss: Node, columns: tuple[Node, ...], leaves: tuple[Shape | Table, ...], options: StepOptions
) -> GeneratedKernel:
    """Return the kernel that takes a step for each batch of `row_indices`, and sums the `loss`.

    `leaves` has the `Table` of each parameter array that is one, and the shape of each other. The
    kernel stops before a step whose loss is not finite, and does not reset its gradients then.
    """
    return generate_with_best_tiling(
        lambda tiling: _StepWriter(loss, columns, tiling, leaves, options).write_kernel(),
        options.tile_size,
    )
