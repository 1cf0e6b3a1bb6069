"""An optimizer as a pointer to its compiled update, for kernels that all optimizers share."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numba.extending import overload

from fastgd.jit import inline
from fastgd.jit.dispatch import INLINE_OPTIONS, get_formula_attribute
from fastgd.jit.indirect import get_function_pointer
from fastgd.kernels.stochastic.state import KernelState

# With smaller batches, the call would add noticeably to the cost of a step.
MIN_INDIRECT_BATCH_SIZE = 8


class IndirectOptimizer(NamedTuple):
    """The `optimizer` of a `KernelState` from `make_indirect_state`. See `jit/indirect.py`."""

    address: int
    settings: np.ndarray


class _SharedTraits:
    """The traits that kernels read from an `IndirectOptimizer`."""

    is_elementwise = True
    has_evaluation_point = False
    uses_loss = False
    global_state: ClassVar[dict[str, float]] = {}


IndirectOptimizer.formula_class = _SharedTraits  # type: ignore[attr-defined]
_NULL_OPTIMIZER = IndirectOptimizer(0, np.empty(0))


def make_indirect_state(
    state: KernelState, update_function: Callable[..., float], example_args: tuple[Any, ...]
) -> KernelState:
    """Return `state` with a pointer to `update_function`, if its optimizer has the shared traits.

    `update_function` takes the optimizer's reference, the returned state, and arguments with the
    types of `example_args`.
    """
    formula_class = state.optimizer.formula_class
    if not formula_class.is_elementwise or formula_class.has_evaluation_point:
        return state
    arguments = state._replace(optimizer=_NULL_OPTIMIZER), *example_args
    pointer = get_function_pointer(update_function, state.optimizer, arguments, state.w.ndim)
    return state._replace(optimizer=IndirectOptimizer(*pointer))


def dispatch_update(
    indirect_update: Callable[..., None],
    elementwise_update: Callable[..., None],
    global_update: Callable[..., None],
) -> Any:
    """Return a function for compiled callers that is the update for its `KernelState` argument."""

    def call_update(state: KernelState, *args: Any) -> None:
        raise NotImplementedError

    @overload(call_update, jit_options=INLINE_OPTIONS, strict=False)
    def select_update(state: Any, *args: Any) -> Any:
        if state[0].instance_class is IndirectOptimizer:
            return indirect_update
        is_elementwise = get_formula_attribute(state, "is_elementwise")
        return elementwise_update if is_elementwise else global_update

    return call_update


@inline
def restore_optimizer(reference: Any, state: KernelState) -> KernelState:
    """Return the indirect `state` with the packed optimizer `reference.formula`."""
    return KernelState(*((reference.formula, *state[1:])))
