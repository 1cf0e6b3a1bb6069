"""Convert a chunk to the arguments of the online kernels."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.assembly import replace_csr_arrays
from fastgd.data.block import Block
from fastgd.kernels.online.interpolation import Targets
from fastgd.kernels.passes.tiles import Samples
from fastgd.objective.parameter_space import ParameterSpace
from fastgd.objective.problem import compute_loss_terms

# A matrix with at most this many entries is copied to the standard storage. The copy stays in the
# CPU cache, and other dtypes and layouts then need no compilation.
_MAX_CONVERTED_ENTRIES = 2**16


class KernelInputs(NamedTuple):
    """The rows of one chunk."""

    samples: Samples
    targets: Targets
    storage_key: Hashable  # Identifies the kernel signature for `samples.X`.

    @classmethod
    def from_block(cls, block: Block, space: ParameterSpace) -> KernelInputs:
        """Return the rows of `block`, for the center and the loss of `space`."""
        if block.X.size <= _MAX_CONVERTED_ENTRIES:
            block = Block(_convert_to_standard_storage(block.X), *block[1:])
        targets = Targets(block.y, block.weight, block.offset, _compute_exposures(block, space))
        return cls(block.make_samples(space.center), targets, _get_storage_key(block.X))


def _convert_to_standard_storage(X: Any) -> Any:
    """Return `X` with float64 values, in C order or with int32 indices. It may share memory."""
    if isinstance(X, np.ndarray):
        return np.ascontiguousarray(X, float)
    indices = X.indices.astype(np.int32, copy=False)
    indptr = X.indptr.astype(np.int32, copy=False)
    return replace_csr_arrays(X, X.data.astype(float, copy=False), indices, indptr)


def _compute_exposures(block: Block, space: ParameterSpace) -> np.ndarray:
    """Return `Targets.exposures` for `block`, under the loss of `space`.

    Under a log link, an offset is equivalent to a rescaling of the row's weight and target.
    """
    if not len(block.offset) or space.loss.link != "log":
        return block.weight
    offsets = block.offset[:, 0]
    with np.errstate(all="ignore"):
        _, _, curvatures = compute_loss_terms(space.loss, offsets, np.exp(offsets))
        if not len(block.weight):
            return curvatures
        return np.where(block.weight > 0, block.weight * curvatures, 0.0)


def _get_storage_key(X: Any) -> Hashable:
    """Return the properties of `X` that can change a kernel's signature between chunks."""
    if isinstance(X, np.ndarray):
        return X.dtype, X.flags.c_contiguous
    return X.data.dtype, X.indices.dtype, X.indptr.dtype
