"""The Array API namespace of an array, and operations that some libraries do in fewer kernels."""

import sys
from typing import Any

import numpy as np
lazy import array_api_compat

type Array = Any  # An array of any Array API library, including NumPy.

_NAMESPACES_BY_TYPE: dict[type, Any] = {}


def get_namespace(array: Array) -> Any:
    """Return the Array API namespace of `array`: NumPy for its own arrays and for scalars."""
    if isinstance(array, np.ndarray | np.generic | float | int):
        return np
    array_type = type(array)
    if array_type not in _NAMESPACES_BY_TYPE:
        _NAMESPACES_BY_TYPE[array_type] = array_api_compat.array_namespace(array)
    return _NAMESPACES_BY_TYPE[array_type]


def is_torch_tensor(array: object) -> bool:
    """Return whether `array` is a PyTorch tensor, without importing PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def compute_log_softmax(z: Array) -> Array:
    """Return the logarithm of the softmax of each row of the matrix `z`."""
    if is_torch_tensor(z):
        return z.log_softmax(1)
    xp = get_namespace(z)
    shifted_scores = z - xp.max(z, axis=1, keepdims=True)
    return shifted_scores - xp.log(xp.sum(xp.exp(shifted_scores), axis=1, keepdims=True))


def compute_sigmoid(z: Array) -> Array:
    """Return `1 / (1 + exp(-z))`, without overflow."""
    if is_torch_tensor(z):
        return z.sigmoid()
    xp = get_namespace(z)
    exp_terms = xp.exp(-abs(z))
    return xp.where(z > 0, 1.0, exp_terms) / (1 + exp_terms)


def take_rows(array: Array, row_selector: slice | Array) -> Array:
    """Return the rows of `array` at `row_selector`: a slice, or non-negative indices."""
    if isinstance(row_selector, slice):
        return array[row_selector, ...]
    if isinstance(array, np.ndarray):
        return array[row_selector]
    if is_torch_tensor(array):
        return array.index_select(0, row_selector)
    return get_namespace(array).take(array, row_selector, axis=0)


def subtract_one_hot(matrix: Array, column_indices: Array) -> Array:
    """Return `matrix` minus 1 at `column_indices`, shaped (rows, 1). May overwrite `matrix`."""
    if is_torch_tensor(matrix):
        return matrix.scatter_(1, column_indices, -1.0, reduce="add")
    xp = get_namespace(matrix)
    all_indices = xp.arange(matrix.shape[1], device=matrix.device)
    return xp.where(column_indices == all_indices, matrix - 1, matrix)
