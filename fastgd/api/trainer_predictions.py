"""Predict with a `Trainer`'s current model at a cost that is independent of the model's size.

Only the coefficients of the columns that occur in X are computed. For any other input, and for
invalid input, `restrict_model` returns None, and the caller uses the complete `Result`.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from fastgd.data.input_spec import select_columns
from fastgd.data.inputs import Inputs
from fastgd.data.loading import is_chunked
from fastgd.data.tables import convert_to_table, is_table
from fastgd.data.validation import convert_to_matrix, is_sparse
from fastgd.data.vocabulary import Vocabulary
from fastgd.losses import Loss
from fastgd.result import Result
from fastgd.solvers.online.learner import Learner
from fastgd.solvers.online.partial_model import PartialModel

# A chunk with more entries than this, and than the model has columns, uses the complete model.
_MAX_GATHERED_ENTRIES = 2**20


def make_template(loss: Loss, classes: np.ndarray | None, learner: Learner) -> Result:
    """Return a model without columns, which has `loss`, `classes` and the outputs of `learner`."""
    return Result(
        coef=np.empty((0, *learner.output_shape)),
        intercept=0.0,
        loss=loss,
        classes=classes,
        objective=np.nan,
        converged=False,
        stop_reason="",
        history=np.empty(0),
        times=np.empty(0),
    )


def restrict_model(
    template: Result, model: PartialModel, vocabulary: Vocabulary | None, X: Any, offset: Any
) -> tuple[Result, scipy.sparse.csr_array, Any] | None:
    """Return a model, a matrix and an offset whose predictions equal those for `X` and `offset`.

    The matrix has one column for each entry of `X`. `template` supplies all fields of the model
    except for its parameters, which are those of `model`.
    """
    learner = model.learner
    if not learner.is_sparse or is_chunked(X) or not (is_sparse(X) or (vocabulary and is_table(X))):
        return None
    schema = vocabulary.initial_schema if vocabulary else None
    max_entry_count = max(_MAX_GATHERED_ENTRIES, learner.column_count)
    try:
        if offset is not None or (schema and schema.offset):
            inputs = Inputs(X, offset=select_columns(offset, template.target_names))
            X, _, _, offset, *_ = inputs.resolve_columns(schema)
        matrix = _encode_sparse_matrix(X, learner, vocabulary, max_entry_count)
    except ValueError, TypeError:
        return None
    if matrix is None or not 0 < matrix.nnz <= max_entry_count:
        return None
    parameters = model.compute_parameters(matrix.indices.astype(np.int32))
    entry_indices = np.arange(matrix.nnz, dtype=matrix.indptr.dtype)
    entry_matrix = scipy.sparse.csr_array(
        (matrix.data, entry_indices, matrix.indptr), (matrix.shape[0], matrix.nnz)
    )
    return replace(template, coef=parameters[:-1], intercept=parameters[-1]), entry_matrix, offset


def _encode_sparse_matrix(
    X: Any, learner: Learner, vocabulary: Vocabulary | None, max_entry_count: int
) -> scipy.sparse.csr_array | None:
    """Return `X` as a CSR array in the columns of `learner`, or None if that is unsupported.

    A table with more than `max_entry_count` values is not encoded.
    """
    has_levels = vocabulary and vocabulary.initial_schema.has_levels
    if not (vocabulary and is_table(X)):
        return (
            None if has_levels or X.shape[1:] != (learner.column_count,) else convert_to_matrix(X)
        )
    table = convert_to_table(X)
    schema = vocabulary.initial_schema
    if not 0 < len(table) * len(schema.column_names) <= max_entry_count:
        return None
    if has_levels:
        return vocabulary.encode_known_levels(table, learner.column_count)
    matrix = schema.encode(table)
    return matrix if is_sparse(matrix) else None
