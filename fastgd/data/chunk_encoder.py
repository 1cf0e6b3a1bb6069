"""Encode the chunks of one out-of-core dataset as blocks with consistent columns and classes."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from fastgd.data.block import Block
from fastgd.data.dataset import count_outputs
from fastgd.data.input_spec import InputSpec
from fastgd.data.inputs import CHANGED_CHUNKS_MESSAGE, Inputs, make_block
from fastgd.data.schema import Schema, convert_to_features
from fastgd.data.tables import is_table
from fastgd.data.targets import ClassWeight
from fastgd.data.unseen_levels import ignore_unseen_levels, report_unseen_levels
from fastgd.data.validation import check_finite
from fastgd.losses import Loss


@dataclass(frozen=True)
class ChunkEncoder:
    """A picklable function from the `Inputs` of one chunk to its `Block`."""

    loss: Loss
    classes: np.ndarray | None
    class_weight: ClassWeight
    schema: Schema | None
    column_count: int
    target_count: int
    is_sparse: bool
    is_coded: bool  # Whether tables are encoded as a `CodedArray`.
    is_row_major: bool  # Whether a `CodedArray` is stored in row-major order.
    should_check_values: bool = (
        True  # Whether to check the values of X, as the first pass requires.
    )
    spec: InputSpec | None = None  # Determines the order of named target columns.
    # The new index of each column of a sparse X, or -1 if it is dropped. None retains all columns.
    column_map: np.ndarray | None = None

    @property
    def output_count(self) -> int:
        """The number of scores per row."""
        return count_outputs(self.classes, self.target_count)

    def __call__(self, inputs: Inputs) -> Block:
        """Validate the `inputs` of one chunk, and return them encoded as a `Block`."""
        inputs = inputs._replace(spec=inputs.spec or self.spec).resolve_columns(self.schema)
        row_weights = inputs.validate_weights()
        if self.is_coded and self.schema:
            X = self.schema.encode_codes(
                inputs.X, self.is_row_major, self.should_check_values, row_weights
            )
        else:
            has_nonzero_weight = not len(row_weights) or row_weights.any()
            unseen_level_handler = (
                report_unseen_levels if has_nonzero_weight else ignore_unseen_levels
            )
            X = convert_to_features(
                inputs.X, self.schema, self.should_check_values, unseen_level_handler
            )
        if self.should_check_values and not is_table(inputs.X):
            check_finite(X, "X")
        if self.is_sparse and isinstance(X, np.ndarray):
            X = scipy.sparse.csr_array(X)
        inputs = inputs._replace(X=X, sample_weight=row_weights if len(row_weights) else None)
        block, _ = make_block(
            inputs, self.loss, self.classes, self.class_weight, allow_zero_weight=True
        )
        if (X.shape[1], block.y.shape[1]) != (self.column_count, self.target_count):
            raise ValueError(CHANGED_CHUNKS_MESSAGE)  # Kernels do not check bounds.
        if self.column_map is None:
            return block
        return block._replace(X=_remap_columns(X, self.column_map))

    def select_columns(self, column_indices: np.ndarray) -> ChunkEncoder:
        """Return an encoder restricted to `column_indices`, which must cover all stored entries."""
        column_map = np.full(self.column_count, -1, np.int32)
        column_map[column_indices] = np.arange(len(column_indices))
        return replace(self, column_map=column_map)


def _remap_columns(X: scipy.sparse.csr_array, column_map: np.ndarray) -> scipy.sparse.csr_array:
    """Return `X` with each column index `j` replaced by `column_map[j]`, which must not be -1."""
    indices = column_map[X.indices]
    if indices.min(initial=0) < 0:
        raise ValueError(CHANGED_CHUNKS_MESSAGE)
    return scipy.sparse.csr_array((X.data, indices, X.indptr), (X.shape[0], column_map.max() + 1))
